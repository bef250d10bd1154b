"""The job's record in storage: its runs, with the status, log and output index of each.

A run writes only under its own number, so one that fails early leaves earlier ones as they were.
"""

from __future__ import annotations

import re
import time
import uuid
from collections.abc import Iterator

from elastic_agent.protocol.errors import ElasticError, KeyExists, MissingKey, StorageError
from elastic_agent.protocol.frozen import Stored
from elastic_agent.protocol.spec import JobSpec, Run
from elastic_agent.protocol.status import JobStatus, LogEntry
from elastic_agent.storage import Storage

# A live driver rewrites its status this often.
STATUS_PERIOD = 4.0


class OutputIndex(Stored):
    keys: dict[str, str]


def already_running(name: str) -> ElasticError:
    return ElasticError(
        f"A job named {name} is already running. Follow it with `elastic-train logs {name} --follow`, "
        f"end it with `elastic-train cancel {name}`, or choose another --name."
    )


def claim_run(storage: Storage, spec: JobSpec, location: str) -> Run:
    if _has_live_driver(storage):
        raise already_running(spec.name)
    run = Run(spec=spec, storage=location, number=max(_runs(storage), default=0) + 1, id=uuid.uuid4().hex)
    try:
        storage.put(_key(run.number, "run.json"), run.to_json(), replace=False)
    except KeyExists:
        raise already_running(spec.name) from None
    write_status(storage, run, JobStatus(name=spec.name, state="starting", updated=time.time()))
    return run


def check_access(storage: Storage, run: Run) -> None:
    """From a worker: everything that it will need to do, and that it sees what the driver wrote."""
    probe = _key(run.number, f"probe-{uuid.uuid4().hex}")
    storage.put(probe, b"")
    storage.delete([probe])
    storage.keys("checkpoints")
    try:
        storage.get(_key(run.number, "run.json"))
    except MissingKey:
        raise StorageError(f"does not see what the driver wrote to {storage.url}") from None


def write_status(storage: Storage, run: Run, status: JobStatus) -> None:
    storage.put(_key(run.number, "status.json"), status.to_json())


def read_status(storage: Storage) -> JobStatus | None:
    for number in reversed(_runs(storage)):
        try:
            return JobStatus.from_json(storage.get(_key(number, "status.json")))
        except MissingKey:
            continue
    return None


def write_log(storage: Storage, entries: list[LogEntry]) -> None:
    key = f"logs/{entries[0].run:06d}-{entries[0].number:012d}.jsonl"
    storage.put(key, b"".join(entry.to_json() + b"\n" for entry in entries))


def read_log(storage: Storage) -> Iterator[LogEntry]:
    for key in storage.keys("logs"):
        if key.endswith(".jsonl"):
            yield from map(LogEntry.from_json, storage.get(key).splitlines())


def write_outputs(storage: Storage, run: Run, keys: dict[str, str]) -> None:
    storage.put(_key(run.number, "outputs.json"), OutputIndex(keys=keys).to_json())


def read_outputs(storage: Storage) -> dict[str, str]:
    """The storage key of each output file's newest version."""
    keys: dict[str, str] = {}
    for key in storage.keys("runs"):
        if key.endswith("/outputs.json"):
            keys |= OutputIndex.from_json(storage.get(key)).keys
    return keys


def _has_live_driver(storage: Storage) -> bool:
    """Watches for a change and compares no clocks, since the other driver may be on another machine."""
    first = read_status(storage)
    if first is None or first.ended:
        return False
    deadline = time.monotonic() + 3 * STATUS_PERIOD
    while time.monotonic() < deadline:
        time.sleep(0.5)
        if (status := read_status(storage)) != first:
            return status is not None and not status.ended
    return False


def _runs(storage: Storage) -> list[int]:
    return [int(match[1]) for key in storage.keys("runs") if (match := re.fullmatch(r"runs/(\d+)/run\.json", key))]


def _key(run: int, file: str) -> str:
    return f"runs/{run:06d}/{file}"
