"""`python -m elastic_agent.client.relay TASK`: the Ray job that stands between a client and a driver.

Clients have only the Jobs API. So the tasks `start` and `attach` print the job's log, keep its status in the relay's
metadata, and turn `stop` into a cancel. The other tasks do one thing and print an answer. The driver needs no relay.
"""

from __future__ import annotations

import base64
import contextlib
import json
import logging
import os
import shlex
import shutil
import signal
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import ray

from autoscaler import ray_private
from elastic_agent.client.relay_terms import ANSWER_PREFIX, MOST_RELAYED_BYTES, REACHED_KEY, REFUSAL_KEY, STATUS_KEY
from elastic_agent.driver import lookup
from elastic_agent.jobstore import deletion, download, runs
from elastic_agent.protocol.errors import ElasticError, StorageError
from elastic_agent.protocol.spec import JobSpec, Submission
from elastic_agent.protocol.status import JobStatus, LogEntry
from elastic_agent.storage import job_storage
from elastic_agent.storage.environment import NAMESPACE, SUBMISSION_VARIABLE, adopt_aws_settings

_POLL = 0.2
_LINE_BYTES = 2**18


def main(task: str, relay_id: str) -> int:
    stopping = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stopping.set())
    ray.init(address="auto", namespace=NAMESPACE, log_to_driver=False, logging_level=logging.ERROR)
    signal.signal(signal.SIGTERM, lambda *_: stopping.set())  # ray.init installs a handler of its own.
    submission = Submission.from_json(base64.b64decode(os.environ[SUBMISSION_VARIABLE]))
    spec = submission.spec
    adopt_aws_settings(submission.env)
    try:
        if task not in ("start", "attach"):
            answer = _run_task(task, spec)
            for start in range(0, len(answer), _LINE_BYTES):
                print(ANSWER_PREFIX + base64.b64encode(answer[start : start + _LINE_BYTES]).decode(), flush=True)
            return 0
        ray_private.set_job_metadata(relay_id, REACHED_KEY, "yes")
        actor = lookup.start(submission, {}, lifetime="detached") if task == "start" else lookup.find(spec.name)
        return _follow(actor, spec, relay_id, stopping)
    except ElasticError as error:
        ray_private.set_job_metadata(relay_id, REFUSAL_KEY, str(error))
        return 1


def _follow(actor: Any, spec: JobSpec, relay_id: str, stopping: threading.Event) -> int:
    status, seen = JobStatus(name=spec.name, state="starting", storage=spec.storage), 0
    while not status.ended:
        if actor and stopping.is_set():
            actor.cancel.remote()
        status, entries = _poll(actor, status, seen)
        for entry in entries:
            print(entry.to_json().decode())
            seen = entry.number
        sys.stdout.flush()
        ray_private.set_job_metadata(relay_id, STATUS_KEY, status.to_json().decode())
        time.sleep(_POLL * (not status.ended))
    if actor:
        lookup.end(actor)
    return int(status.state != "succeeded")


def _poll(actor: Any, last: JobStatus, seen: int) -> tuple[JobStatus, list[LogEntry]]:
    if actor:
        with contextlib.suppress(ray.exceptions.RayActorError):
            return ray.get(actor.poll.remote(seen)) or (last, [])
    if last.storage:  # The job may have ended while no relay was there.
        with contextlib.suppress(StorageError):
            last = runs.read_status(job_storage(last.storage, last.name)) or last
    if last.ended:
        return last, []
    reason = f"The driver is gone. Submit again with --name {last.name} to resume from the newest checkpoint."
    return last.model_copy(update={"state": "failed", "workers": (), "world_size": 0, "reason": reason}), []


def _run_task(task: str, spec: JobSpec) -> bytes:
    if task in ("scale", "stacks"):
        if not (actor := lookup.find(spec.name)):
            raise ElasticError(f"Job {spec.name} is not running.")
        if task == "stacks":
            return json.dumps(ray.get(actor.stacks.remote())).encode()
        ray.get(actor.scale.remote(spec.min_workers, spec.max_workers, spec.world_sizes))
        return b""
    assert spec.storage
    storage = job_storage(spec.storage, spec.name)
    if task == "delete":
        deletion.delete_job(storage, spec.name)
        return b""
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, "files")).mkdir()
        download.fetch(storage, folder, task == "checkpoint", print)
        if sum(path.stat().st_size for path in folder.rglob("*")) > MOST_RELAYED_BYTES:
            raise ElasticError(
                f"At most {MOST_RELAYED_BYTES // 2**20} MB can be downloaded through the cluster. "
                f"Run `elastic-train download {spec.name} --local --storage "
                f"{shlex.quote(spec.storage)}` where that can be read."
            )
        return Path(shutil.make_archive(str(folder), "zip", folder)).read_bytes()


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
