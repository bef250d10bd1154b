"""The cluster that `submit --local` runs, and the file in ~/.elastic-train through which other commands find it."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from autoscaler.local import Autoscaling, LocalCluster, RayStartFailed, loopback_bypasses_proxy
from autoscaler.local_provider import LocalCloud
from elastic_agent.client.jobs_api import Client
from elastic_agent.jobstore import runs
from elastic_agent.protocol.base import Stored
from elastic_agent.protocol.errors import ElasticError
from elastic_agent.protocol.spec import JobSpec
from elastic_agent.storage.environment import home

_MOST_NODES = 32


class LocalJob(Stored):
    """Where a job that was submitted on this machine is stored and, while it runs, its cluster."""

    storage: str
    url: str | None = None
    token: str | None = None

    def client(self) -> Client | None:
        return _client(self.url, self.token) if self.url else None


@dataclass(frozen=True)
class EmbeddedCluster:
    client: Client
    cloud: LocalCloud


def autoscaling(spec: JobSpec) -> Autoscaling:
    """Gives each worker a node of its own, so that each can be lost alone."""
    gpus = local_gpus() if spec.gpus_per_worker else []
    cpus = spec.cpus_per_worker or (max(1, (os.cpu_count() or 1) // len(gpus)) if gpus else 1)
    return Autoscaling(cpus, gpus, len(gpus) or _MOST_NODES)


def actor_environment() -> dict[str, str]:
    """The embedded head has a home folder of its own, but the driver needs the user's for ~/.aws."""
    return {"HOME": os.path.expanduser("~")}


def fit_to_machine(spec: JobSpec) -> JobSpec:
    if sys.platform != "linux":
        raise ElasticError(
            "Running a job on this machine needs Linux. Submit it to a cluster, which `elastic-train init` sets up, "
            "or use a Linux container."
        )
    gpus = len(local_gpus())
    per_worker = int(gpus > 0) if spec.gpus_per_worker is None else spec.gpus_per_worker
    room = gpus if per_worker else _MOST_NODES
    if spec.min_workers > room:
        limit = f"this machine has {gpus} GPUs" if per_worker else f"the embedded cluster has at most {room} nodes"
        raise ElasticError(
            f"The job needs {spec.min_workers} workers, and {limit}. Lower --workers or --gpus-per-worker."
        )
    wanted = spec.max_workers or (gpus if per_worker else max(2, spec.min_workers))
    # --gpu chooses among a cluster's types, and this machine is the only type here.
    return spec.model_copy(update={"gpus_per_worker": per_worker, "max_workers": min(wanted, room), "gpu_types": ()})


def local_gpus() -> list[str]:
    """The GPUs, as entries for CUDA_VISIBLE_DEVICES. This asks nvidia-smi, since importing torch would take seconds."""
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
    listing = subprocess.run(query, capture_output=True, text=True)
    present = listing.stdout.split() if listing.returncode == 0 else []
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return present
    return [
        gpu for gpu in visible.replace(" ", "").split(",") if present and (gpu in present or gpu[:3] in ("GPU", "MIG"))
    ]


@contextlib.contextmanager
def start(spec: JobSpec) -> Iterator[EmbeddedCluster]:
    assert spec.storage
    note = _note_path(spec.name)
    note.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    with note.with_suffix(".lock").open("w") as lock:
        if not any(_try_lock(lock, fcntl.LOCK_EX, pause) for pause in (0, 0.2)):  # A reader holds it for an instant.
            raise runs.already_running(spec.name)
        _write_note(note, LocalJob(storage=spec.storage))
        with contextlib.closing(LocalCluster(autoscaling=autoscaling(spec))) as cluster:
            try:
                cluster.head.wait_until_up()
                embedded = EmbeddedCluster(_client(cluster.url, cluster.token), LocalCloud(cluster.folder))
                _write_note(note, LocalJob(storage=spec.storage, url=cluster.url, token=cluster.token))
                yield embedded
            except RayStartFailed as error:
                raise ElasticError(str(error)) from error
            finally:
                _write_note(note, LocalJob(storage=spec.storage))


def find_local_job(name: str) -> tuple[LocalJob, bool] | None:
    """Returns the job's record on this machine, and whether the `submit` that wrote it is still running."""
    note = _note_path(name)
    if not note.exists():
        return None
    with note.with_suffix(".lock").open("w") as lock:
        running = not _try_lock(lock, fcntl.LOCK_SH, 0)
    job = LocalJob.from_json(note.read_bytes())
    return job if running else LocalJob(storage=job.storage), running


def local_names() -> list[str]:
    return [note.stem for note in (home() / "local").glob("*.json")]


def forget(name: str, storage: str) -> None:
    if find_local_job(name) == (LocalJob(storage=storage), False):
        _note_path(name).unlink(missing_ok=True)


def _try_lock(lock: IO[str], kind: int, pause: float) -> bool:
    time.sleep(pause)
    try:
        fcntl.flock(lock, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _note_path(name: str) -> Path:
    return home() / "local" / f"{name}.json"


def _write_note(path: Path, job: LocalJob) -> None:
    (partial := path.with_suffix(".partial")).write_bytes(job.to_json())
    partial.replace(path)


def _client(url: str, token: str | None) -> Client:
    os.environ.update(loopback_bypasses_proxy(os.environ))
    return Client(url, token)
