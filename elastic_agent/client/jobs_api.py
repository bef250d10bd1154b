"""Reaches jobs through a cluster's Jobs API, by way of the relay jobs that relay.py describes."""

from __future__ import annotations

import asyncio
import base64
import contextlib
import io
import json
import logging
import math
import os
import shlex
import tempfile
import time
import uuid
import zipfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import aiohttp
import requests
from ray.exceptions import AuthenticationError
from ray.job_submission import JobDetails, JobSubmissionClient

from elastic_agent.client import bundle
from elastic_agent.client.relay_terms import ANSWER_PREFIX, NAME_KEY, REACHED_KEY, REFUSAL_KEY, STATUS_KEY, TASK_KEY
from elastic_agent.jobstore import lease, runs, stored_code
from elastic_agent.protocol.errors import ElasticError
from elastic_agent.protocol.spec import CANCEL_DEADLINE, Submission
from elastic_agent.protocol.status import JobStatus, LogEntry
from elastic_agent.storage import job_storage
from elastic_agent.storage.environment import SUBMISSION_VARIABLE

_POLL = 0.2
_BATCH_GAP, _LONGEST_BATCH = 0.1, 1.0
_RECONNECT_FOR = 60.0
_LARGEST_UPLOAD = 100 * 2**20  # The dashboard's limit.
# Ray sends nothing while a log is quiet, so a dead connection looks the same and is made anew after this long.
_SILENCE = 120.0
# The `python` on the PATH may not be Ray's. The raylet, which is this shell's grandparent, names the right one.
_FIND_PYTHON = (
    r"raylet=$(sed -n 's/^PPid:\s*//p' /proc/$PPID/status); "
    r"python=$(tr '\0' '\n' </proc/$raylet/cmdline | sed -n 's/^--python_worker_command=\([^ ]*\).*/\1/p'); "
    "python=${python:-python}"
)
# Runs before anything of ours is imported, since this package's syntax needs a new Python.
_CHECK_PYTHON = (
    "import sys; sys.version_info >= (3, 11) or "
    "sys.exit('The cluster has Python %s, and elastic-train needs 3.11 or newer.' % sys.version.split()[0])"
)

# Merges or filters log entries before they are printed.
Shape = Callable[[Iterable[LogEntry]], Iterable[LogEntry]]


class Client:
    def __init__(self, url: str, token: str | None = None) -> None:
        """With no token, Ray looks for one itself. An empty one keeps it from that, for a cluster that takes none."""
        self.url = url
        self._last: dict[str, JobStatus] = {}  # By relay.
        headers = None if token is None else {"Authorization": token and f"Bearer {token}"}
        for chatty in ("ray", "ray.dashboard.modules.dashboard_sdk", "ray.dashboard.modules.job.sdk"):
            logging.getLogger(chatty).setLevel(logging.ERROR)
        # Ray lets RAY_ADDRESS win over the argument, and this win over RAY_ADDRESS.
        os.environ["RAY_API_SERVER_ADDRESS"] = url
        try:
            with self._errors():
                if url.startswith("http"):
                    requests.get(f"{url}/api/version", timeout=10)  # Ray's own requests have no time limit.
                self._jobs = JobSubmissionClient(url, headers=headers)
        finally:
            del os.environ["RAY_API_SERVER_ADDRESS"]

    def submit(self, submission: Submission, working_dir: Path, env: dict[str, str]) -> str:
        """Returns the relay's id. `env` is for the actors themselves."""
        if (size := working_dir.stat().st_size) >= _LARGEST_UPLOAD:
            raise ElasticError(
                f"The working folder is {size / 2**20:.0f} MB when compressed, and Ray takes less than "
                f"{_LARGEST_UPLOAD // 2**20} MB. List data in .gitignore, or give a smaller --working-dir."
            )
        return self._start_relay("start", submission, {"working_dir": str(working_dir), "env_vars": env})

    def wait_until_accepted(self, relay: str, on_delay: Callable[[str], None] = lambda reason: None) -> JobStatus:
        explain_at = time.monotonic() + 15
        while not (status := self._status_of(details := self._details(relay))):
            if time.monotonic() > explain_at:
                explain_at = math.inf
                on_delay(_starting(details))
            time.sleep(_POLL)
        return status

    def find(self, name: str) -> str | None:
        """Returns the relay of the newest job of that name. A job that has lost its relay gets a new one."""
        if not (relays := self._relays(name)):
            return None
        # A relay that has no status may be a duplicate that was refused, or is about to be.
        newest = max(relays, key=lambda r: (not r.status.is_terminal(), _had_driver(r), r.start_time or 0))
        last = _published(newest)
        if newest.status.is_terminal() and _had_driver(newest) and not (last and last.ended):
            relay = self._start_relay("attach", _submission_of(newest, storage=last.storage if last else None), {})
            self.wait_until_accepted(relay)
            return relay
        return newest.submission_id

    def status(self, relay: str) -> JobStatus:
        if (last := self._last.get(relay)) and last.ended:
            return last
        details = self._details(relay)
        name = _metadata(details)[NAME_KEY]
        return self._status_of(details) or JobStatus(name=name, state="starting", reason=_starting(details))

    def cancel(self, relay: str) -> None:
        with self._errors():
            self._jobs.stop_job(relay)

    def log(self, name: str, storage: str | None) -> Iterator[LogEntry]:
        """Yields the log so far, over all of the job's runs on this cluster."""
        for relay in self._relays(name):
            if (status := _published(relay)) and status.storage == storage:
                yield from _entries(self._output(str(relay.submission_id)))

    def follow(self, relay: str, shape: Shape = iter) -> Iterator[LogEntry]:
        """Yields the log until the relay ends. After a broken connection it starts over, so entries may repeat.

        Entries that come together go through `shape` together.
        """
        while True:
            with contextlib.suppress(RuntimeError, OSError, aiohttp.ClientError):
                for lines in self._tail(relay):
                    yield from shape(_entries(lines))
            try:
                if self._details_after_outage(relay).status.is_terminal():
                    yield from shape(_entries(self._output(relay)))  # The tail may have closed before the last lines.
                    return
            except ElasticError:
                if not (ended := self.stored_end(relay)):
                    raise
                storage = job_storage(ended.storage or "", ended.name)
                yield from shape(runs.read_log(storage, max(lease.runs(storage))))
                return
            time.sleep(1)

    def stored_end(self, relay: str) -> JobStatus | None:
        """The job's outcome from S3, if it has one. Its cluster may have ended while this machine slept."""
        if (last := self._last.get(relay)) and last.storage and last.storage.startswith("s3://"):
            with contextlib.suppress(ElasticError):
                if (stored := runs.read_status(job_storage(last.storage, last.name))) and stored.ended:
                    self._last[relay] = stored.model_copy(update={"storage": last.storage})
                    return self._last[relay]
        return None

    def _details_after_outage(self, relay: str) -> JobDetails:
        deadline = time.monotonic() + _RECONNECT_FOR
        while True:
            try:
                return self._details(relay)
            except ElasticError as error:
                if time.monotonic() > deadline:
                    raise ElasticError(f"{error} The job may still be running.") from error
            time.sleep(1)

    def download(self, relay: str, storage: str, folder: Path, checkpoint: bool) -> None:
        """Downloads through the cluster, for storage that this machine cannot read."""
        archive = self._run_task("checkpoint" if checkpoint else "outputs", relay, storage)
        stored_code.extract(zipfile.ZipFile(io.BytesIO(archive)), folder)

    def scale(self, relay: str, storage: str | None, fewest: int, most: int | None, sizes: tuple[int, ...]) -> None:
        self._run_task("scale", relay, storage, min_workers=fewest, max_workers=most, world_sizes=sizes)

    def stacks(self, relay: str, storage: str | None) -> str:
        return str(json.loads(self._run_task("stacks", relay, storage)))

    def delete(self, relay: str, name: str, storage: str | None) -> None:
        """Deletes the job from storage, and its relays from the cluster's list of jobs."""
        if storage:
            self._run_task("delete", relay, storage)
        for each in self._relays(name):
            if each.status.is_terminal() and (not (status := _published(each)) or status.storage in (storage, None)):
                with self._errors():
                    self._jobs.delete_job(str(each.submission_id))

    def names(self) -> set[str]:
        with self._errors():
            return {_metadata(each)[NAME_KEY] for each in self._jobs.list_jobs() if STATUS_KEY in _metadata(each)}

    def _run_task(self, task: str, relay: str, storage: str | None, **settings: object) -> bytes:
        """Runs a short-lived relay for the job that `relay` follows, and returns its answer."""
        started = self._start_relay(task, _submission_of(self._details(relay), storage=storage, **settings), {})
        while not (details := self._details(started)).status.is_terminal():
            time.sleep(_POLL)
        answer = [line.removeprefix(ANSWER_PREFIX) for line in self._output(started) if line.startswith(ANSWER_PREFIX)]
        with self._errors():
            self._jobs.delete_job(started)
        if details.status != "SUCCEEDED":
            raise _failure_of(details)
        return b"".join(map(base64.b64decode, answer))

    def _output(self, relay: str) -> list[str]:
        with self._errors():
            return self._jobs.get_job_logs(relay).splitlines()

    def _start_relay(self, task: str, submission: Submission, runtime_env: dict[str, Any]) -> str:
        name = submission.spec.name
        relay = f"elastic-train-{name}-{uuid.uuid4().hex[:8]}"
        env = {
            SUBMISSION_VARIABLE: base64.b64encode(submission.to_json()).decode(),
            "RAY_JOB_STOP_WAIT_TIME_S": str(int(2 * CANCEL_DEADLINE)),
        }
        check = shlex.join(["-c", _CHECK_PYTHON])
        command = shlex.join(["-m", "elastic_agent.client.relay", task, relay])
        with tempfile.TemporaryDirectory() as scratch, self._errors():
            modules = bundle.packages(Path(scratch), submission.spec)
            return self._jobs.submit_job(
                entrypoint=f'{_FIND_PYTHON}; "$python" {check} && exec "$python" {command}',
                submission_id=relay,
                runtime_env=runtime_env
                | {"py_modules": list(map(str, modules)), "env_vars": runtime_env.get("env_vars", {}) | env},
                metadata={NAME_KEY: name, TASK_KEY: task},
            )

    def _relays(self, name: str) -> list[JobDetails]:
        """The relays that started or followed a job of that name, oldest first."""
        with self._errors():
            listed = self._jobs.list_jobs()
        relays = [
            relay
            for relay in listed
            if (metadata := _metadata(relay)).get(NAME_KEY) == name
            and (STATUS_KEY in metadata or metadata[TASK_KEY] == "start")
        ]
        return sorted(relays, key=lambda relay: relay.start_time or 0)

    def _details(self, relay: str) -> JobDetails:
        with self._errors():
            return self._jobs.get_job_info(relay)

    def _status_of(self, details: JobDetails) -> JobStatus | None:
        if status := _published(details):
            self._last[str(details.submission_id)] = status
            return status
        if details.status == "STOPPED":
            return JobStatus(name=_metadata(details)[NAME_KEY], state="cancelled")
        if details.status.is_terminal():
            raise _failure_of(details)
        return None

    def _tail(self, relay: str) -> Iterator[list[str]]:
        chunks, unfinished = self._jobs.tail_job_logs(relay), ""
        coming: asyncio.Future[str | None] | None = None

        async def next_batch() -> str:
            """Joins Ray's chunks of ten lines. Returns nothing once the log has ended or fallen silent."""
            nonlocal coming
            coming = coming or asyncio.ensure_future(anext(chunks, None))
            await asyncio.wait([coming], timeout=_SILENCE)
            batch, deadline = [], time.monotonic() + _LONGEST_BATCH
            while coming.done() and (chunk := coming.result()) is not None:
                batch.append(chunk)
                coming = asyncio.ensure_future(anext(chunks, None))
                if time.monotonic() < deadline or not chunk:
                    await asyncio.wait([coming], timeout=_BATCH_GAP if any(batch) else _SILENCE)
            return "".join(batch)

        with asyncio.Runner() as runner:
            while batch := runner.run(next_batch()):
                *lines, unfinished = (unfinished + batch).split("\n")
                yield lines

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except AuthenticationError as error:
            raise ElasticError(
                f"The cluster at {self.url} needs its token. Set RAY_AUTH_MODE=token, and RAY_AUTH_TOKEN to what "
                "`ray get-auth-token` prints on its head."
            ) from error
        except (requests.RequestException, ConnectionError) as error:
            raise ElasticError(
                f"No Ray dashboard answers at {self.url}. Check that the cluster is up, and that this is the "
                "dashboard's address (port 8265 by default)."
            ) from error
        except RuntimeError as error:
            raise ElasticError(f"The cluster at {self.url} refused the request: {str(error)[:1000]}") from error


def _metadata(details: JobDetails) -> dict[str, str]:
    return details.metadata or {}


def _published(details: JobDetails) -> JobStatus | None:
    stored = _metadata(details).get(STATUS_KEY)
    return JobStatus.from_json(stored) if stored else None


def _had_driver(details: JobDetails) -> bool:
    """Whether the relay reached a driver. One that died before it could say is taken to have done so."""
    keys = _metadata(details)
    return STATUS_KEY in keys or (REACHED_KEY in keys and REFUSAL_KEY not in keys and details.status.is_terminal())


def _starting(details: JobDetails) -> str:
    if details.status == "PENDING":
        return "Waiting for Ray to unpack the job."
    return "Waiting for the driver to check the storage, and that no other cluster runs this job."


def _submission_of(details: JobDetails, **settings: object) -> Submission:
    sent = Submission.from_json(base64.b64decode((details.runtime_env or {})["env_vars"][SUBMISSION_VARIABLE]))
    return sent.with_settings(**settings)


def _failure_of(details: JobDetails) -> ElasticError:
    if refusal := _metadata(details).get(REFUSAL_KEY):
        return ElasticError(refusal)
    lines = [line for line in (details.message or "").strip().splitlines() if not line.startswith("Running entrypoint")]
    return ElasticError("\n".join(["The cluster could not start the job:", *lines[-15:]]))


def _entries(lines: Iterable[str]) -> Iterator[LogEntry]:
    for line in lines:
        with contextlib.suppress(ValueError):  # Ray writes to the same log.
            yield LogEntry.from_json(line)
