"""A job's part in ending a `ray up` cluster: what keeps the head up for it, and its --down.

The watcher in aws/autostop.py ends the cluster, and must hold a file's lock alone to do so. Each driver shares that
lock for as long as it lives, so no job starts on a cluster that is ending.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import os
import pwd
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from autoscaler.node_types import CONFIG_VARIABLE
from elastic_agent.protocol.base import Frozen
from elastic_agent.protocol.errors import ElasticError
from elastic_agent.protocol.spec import Submission
from elastic_agent.storage.environment import SUBMISSION_VARIABLE
from elastic_agent.storage.locations import on_own_disk
from elastic_agent.telemetry.job_log import JobLog

WATCHER = "elastic_agent.aws.autostop"
DOWN_AFTER = 30.0  # In this time, whoever follows the job reads its outcome.
_DAY = 24 * 3600.0
_LOCK_WAIT, _WATCHER_WAIT = 10.0, 120.0
_NOT_OURS = "--down ends only a cluster that `ray up` started on AWS, and this is not one. Submit without it."


class HeadNote(Frozen):
    """Says why the head must stay. It counts while its folder exists and its time has not passed."""

    reason: str
    folder: str = "/"
    until: float = sys.float_info.max


def cluster_config() -> Path:
    return _home() / "ray_bootstrap_config.yaml"


def folder() -> Path:
    (path := _home() / ".elastic-train/autostop").mkdir(parents=True, exist_ok=True)
    return path


def own_addresses() -> set[str]:
    return {"localhost"} | {each.address for interface in psutil.net_if_addrs().values() for each in interface}


def reasons_to_stay() -> list[str]:
    notes = [HeadNote.from_json(file.read_bytes()) for file in folder().glob("*.json")]
    return [note.reason for note in notes if os.path.exists(note.folder) and time.time() < note.until]


@contextlib.contextmanager
def vacant() -> Iterator[bool]:
    """Gives whether the head has no driver. If so, none starts until the block ends."""
    with (folder() / "lock").open("a") as lock:
        yield _try_lock(lock.fileno(), fcntl.LOCK_EX)


class Tenancy:
    def __init__(self, submission: Submission, ray_address: str) -> None:
        """Make it before the job's AWS settings are adopted, since the watcher must use the head's own role."""
        self._name, self._down = submission.spec.name, submission.down
        self._env = {name: value for name, value in os.environ.items() if name != SUBMISSION_VARIABLE}
        self._env["RAY_ADDRESS"] = ray_address
        self._on_head, self._ending = os.path.isfile(cluster_config()), False
        if self._on_head:
            with contextlib.suppress(OSError):  # The watcher also learns of this driver from Ray.
                self._lock, deadline = (folder() / "lock").open("a"), time.monotonic() + _LOCK_WAIT
                while not (self._ending or _try_lock(self._lock.fileno(), fcntl.LOCK_SH)):
                    time.sleep(0.05)
                    self._ending = time.monotonic() > deadline

    def check(self, location: str) -> None:
        """Raises ElasticError if the job must not start."""
        if self._ending:
            raise ElasticError("The cluster is ending, for --down or --autostop. Run `ray up`, and submit again.")
        if not self._down:
            return
        if not self._on_head:
            raise ElasticError(_NOT_OURS)
        if not location.startswith("s3://") or _is_on_head(location):
            raise ElasticError(f"--down would put {location} out of reach with the cluster. Give a --storage on S3.")
        self._run_watcher("check")

    def begin(self, location: str) -> None:
        if self._on_head and _is_on_head(location):
            place = "/" if location.startswith("s3://") else os.path.join(location, self._name, "runs")
            self._note(
                location, HeadNote(reason=f"Job {self._name} is stored on the head, in {location}.", folder=place)
            )
        elif self._on_head:
            self._note(location, None)
        if self._down:
            self._run_watcher("down")

    def announce(self, job_log: JobLog) -> None:
        """Tells the job's log what --down will do, at the job's start and at its end."""
        if self._down and (reasons := " ".join(reasons_to_stay())):
            job_log.add("warning", f"--down leaves the cluster up for now, and `ray down` ends it. {reasons}")
        elif self._down:
            others = "If other jobs are running then, it does so once they have ended too."
            job_log.add("info", f"--down ends the cluster {DOWN_AFTER:g} s after this job is stored. {others}")

    def keep_for_log(self, location: str, job_log: JobLog) -> None:
        """The head has the only record of why the job ended, which is worth more than a day of the head's price."""
        if self._on_head and not _is_on_head(location):
            reason = f"The end of job {self._name} could not be stored, so the head keeps its log for a day."
            with contextlib.suppress(OSError):
                self._note(location, HeadNote(reason=reason, until=time.time() + _DAY))
            self.announce(job_log)

    def _note(self, location: str, note: HeadNote | None) -> None:
        file = folder() / f"{hashlib.sha256(os.fsencode(f'{location}/{self._name}')).hexdigest()[:16]}.json"
        if note:
            (partial := file.with_suffix(".partial")).write_bytes(note.to_json())
            partial.replace(file)
        else:
            file.unlink(missing_ok=True)

    def _run_watcher(self, task: str) -> None:
        command = [sys.executable, "-m", WATCHER, task]
        try:
            subprocess.run(command, env=self._env, capture_output=True, text=True, timeout=_WATCHER_WAIT, check=True)
        except subprocess.TimeoutExpired:
            raise ElasticError("--down cannot end this cluster, since its head gets no answer. Try again.") from None
        except subprocess.CalledProcessError as error:
            problem = error.stderr.strip().rpartition("\n")[2]
            raise ElasticError(f"--down cannot end this cluster. {problem} Or submit without --down.") from None


def _home() -> Path:
    """An embedded cluster has a home and a cluster file of its own, yet may be running on a real cluster's head."""
    with contextlib.suppress(KeyError):  # A container's user may have no entry.
        if CONFIG_VARIABLE in os.environ:
            return Path(pwd.getpwuid(os.getuid()).pw_dir)
    return Path.home()


def _is_on_head(location: str) -> bool:
    if not location.startswith("s3://"):
        return on_own_disk(Path(location))
    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL") or ""
    return urlsplit(endpoint).hostname in own_addresses()


def _try_lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
