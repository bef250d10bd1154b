"""The job's record in storage: its runs, with the status, log and output index of each.

A run writes only under its own number, so one that fails early leaves earlier ones as they were.
"""

from __future__ import annotations

import contextlib
import re
import time
import uuid
from collections.abc import Iterator

from elastic_agent.checkpoint import catalog
from elastic_agent.cluster import debris, lease
from elastic_agent.cluster.lease import run_key
from elastic_agent.protocol.errors import ElasticError, MissingKey, StorageError
from elastic_agent.protocol.frozen import Stored
from elastic_agent.protocol.spec import JobSpec, Run
from elastic_agent.protocol.status import JobStatus, LogEntry
from elastic_agent.storage import Storage
from elastic_agent.storage.fence import Takeover, read_fence, write_fence
from elastic_agent.sync import catalog as versions

# A live driver rewrites its status and renews its lease this often.
STATUS_PERIOD = 4.0
_PERIODS_TO_TAKE_OVER = 4


class OutputIndex(Stored):
    keys: dict[str, str]


def already_running(name: str) -> ElasticError:
    return ElasticError(
        f"A job named {name} is already running. Follow it with `elastic-train logs {name} --follow`, "
        f"end it with `elastic-train cancel {name}`, or choose another --name."
    )


def claim_run(storage: Storage, spec: JobSpec, location: str) -> Run:
    """Starts the job's next run, once the one before has ended or its driver has gone silent."""
    lease.require_conditional_writes(storage)
    last = max(lease.runs(storage), default=0)
    ended = not last or _has_ended(storage, last)
    term = _PERIODS_TO_TAKE_OVER * STATUS_PERIOD
    if not ended and lease.is_renewed(storage, last, term):
        ended = _has_ended(storage, last)  # Its last write may have been its result.
        if not ended:
            raise already_running(spec.name)
    run = Run(spec=spec, storage=location, number=last + 1, id=uuid.uuid4().hex)
    leased = lease.LeasedStorage(storage, run.number)
    try:
        storage.put(run_key(run.number, "run.json"), run.to_json(), replace=False)
    except StorageError:  # Not only KeyExists: the winner may have swept this write away.
        if run.number not in lease.runs(storage):
            raise
        raise already_running(spec.name) from None
    write_status(leased, run, JobStatus(name=spec.name, state="starting", updated=time.time()))
    if not ended:
        checkpoint, version = next(iter(catalog.committed(leased)), None), next(iter(versions.committed(leased)), None)
        write_fence(leased, Takeover(run=run.number, checkpoint=checkpoint, version=version), read_outputs(leased))
    if last:
        with contextlib.suppress(StorageError):  # The sweep at the run's end reports it.
            sweep(leased)
    return run


def sweep(storage: Storage, seen_before: debris.Debris | None = None) -> debris.Debris:
    return debris.sweep(storage, read_outputs(storage).values(), seen_before)


def check_access(storage: Storage, run: Run) -> None:
    """From a worker: everything that it will need to do, and that it sees what the driver wrote."""
    probe = run_key(run.number, f"probe-{uuid.uuid4().hex}")
    storage.put(probe, b"")
    storage.delete([probe])
    storage.keys("checkpoints")
    try:
        storage.get(run_key(run.number, "run.json"))
    except MissingKey:
        raise StorageError(f"does not see what the driver wrote to {storage.url}") from None


def write_status(storage: Storage, run: Run, status: JobStatus) -> None:
    storage.put(run_key(run.number, "status.json"), status.to_json())


def read_status(storage: Storage) -> JobStatus | None:
    for number in reversed(lease.runs(storage)):
        try:
            return JobStatus.from_json(storage.get(run_key(number, "status.json")))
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
    storage.put(run_key(run.number, "outputs.json"), OutputIndex(keys=keys).to_json())


def read_outputs(storage: Storage) -> dict[str, str]:
    """The storage key of each output file's newest version."""
    fence = read_fence(storage)
    keys = dict(fence.outputs)
    for key in storage.keys("runs"):
        if (match := re.fullmatch(r"runs/(\d+)/outputs\.json", key)) and not fence.voids_outputs(int(match[1])):
            try:
                keys |= OutputIndex.from_json(storage.get(key)).keys
            except ValueError as error:
                raise StorageError(f"cannot read {storage.url}/{key} (it is damaged: restore or remove it)") from error
    return keys


def _has_ended(storage: Storage, run: int) -> bool:
    try:
        return JobStatus.from_json(storage.get(run_key(run, "status.json"))).ended
    except (MissingKey, ValueError):
        return False
