"""The job's record in storage: its runs, with the status and log of each.

A run writes only under its own number, so one that fails early leaves earlier ones as they were.
"""

from __future__ import annotations

import bisect
import contextlib
import re
import time
import uuid
from collections.abc import Iterator

from elastic_agent.checkpoint import catalog
from elastic_agent.filesync import catalog as versions
from elastic_agent.jobstore import branching, gc, lease
from elastic_agent.jobstore.lease import run_key
from elastic_agent.protocol.errors import ElasticError, MissingKey, StorageError
from elastic_agent.protocol.manifest import CheckpointId
from elastic_agent.protocol.spec import JobSpec, Run
from elastic_agent.protocol.status import JobStatus, LogEntry, Spending
from elastic_agent.storage import Storage, output_index
from elastic_agent.storage.fence import Takeover, read_fence, write_fence

# A live driver rewrites its status and renews its lease this often.
STATUS_PERIOD = 4.0
_PERIODS_TO_TAKE_OVER = 4
_CUT_OFF = "cut-off"


def already_running(name: str) -> ElasticError:
    return ElasticError(
        f"A job named {name} is already running. Follow it with `elastic-train logs {name} --follow`, "
        f"end it with `elastic-train cancel {name}`, or choose another --name."
    )


def is_alive(storage: Storage, run: int) -> bool:
    """If the run has stored no result, this watches its lease for as long as a takeover would."""
    term = _PERIODS_TO_TAKE_OVER * STATUS_PERIOD
    return bool(run) and not _has_ended(storage, run) and lease.is_renewed(storage, run, term)


def plan_start(storage: Storage, spec: JobSpec, location: str) -> branching.Branch:
    """Raises if --from or --step names a checkpoint that cannot be used. It changes nothing."""
    last = max(lease.runs(storage), default=0)
    return branching.plan(storage, spec, location, read_run(storage, last), trained=_steps_through(storage, last) > 0)


def claim_run(storage: Storage, spec: JobSpec, location: str) -> Run:
    """Starts the job's next run, once the one before has ended or its driver has gone silent."""
    last = max(lease.runs(storage), default=0)
    ended = not last or _has_ended(storage, last)
    term = _PERIODS_TO_TAKE_OVER * STATUS_PERIOD
    if not ended and lease.is_renewed(storage, last, term):
        ended = _has_ended(storage, last)  # The write that was seen may have been the run's result.
        if not ended:
            raise already_running(spec.name)
    before, status = read_run(storage, last), read_run_status(storage, last)
    branch = plan_start(storage, spec, location)
    lease.require_conditional_writes(storage)
    skipped = before.skipped if before and spec.skip_data != () else ()
    pin = status.pin if status else before.pin if before else None
    run = Run(
        spec=spec,
        storage=location,
        number=last + 1,
        id=uuid.uuid4().hex,
        first_id=before.lasting_id if before else None,
        steps_before=_steps_through(storage, last),
        spent_before=_spent_through(storage, last),
        pin=pin if pin and catalog.committed(storage) else None,
        origin=branch.origin,
        skipped=tuple(sorted({*skipped, *(spec.skip_data or ())})),
    )
    leased = lease.LeasedStorage(storage, run.number)
    try:
        storage.put(run_key(run.number, "run.json"), run.to_json(), replace=False)
    except StorageError:  # Not only KeyExists: the winner may have swept this write away.
        if run.number not in lease.runs(storage):
            raise
        raise already_running(spec.name) from None
    first = JobStatus(name=spec.name, state="starting", updated=time.time(), run_id=run.lasting_id, budget=spec.budget)
    spent = run.spent_before.figures() if run.spent_before else {}
    write_status(leased, run, first.model_copy(update={**spent, "pin": run.pin}))
    _fence_off(leased, run.number, not ended or run_key(last, _CUT_OFF) in storage.keys("runs"), branch.go_back_to)
    if branch.go_back_to:
        branching.list_files_of(leased, run.number, branch.go_back_to)
    if branch.discards_copy:
        branching.discard_copy(leased)
    if branch.copy:
        branching.copy(*branch.copy, leased)
    if last:
        with contextlib.suppress(StorageError):  # The sweep at the run's end reports it.
            sweep(leased, run.number)
    return run


def _fence_off(storage: Storage, run: int, taking_over: bool, go_back_to: CheckpointId | None) -> None:
    if not (taking_over or go_back_to):
        return
    fence = read_fence(storage)
    if taking_over:
        checkpoints, stored = catalog.whole(catalog.attempts(storage), fence), versions.committed(storage)
        takeover = Takeover(run=run, checkpoint=next(iter(checkpoints), None), version=next(iter(stored), None))
        update = {"takeovers": (*fence.takeovers, takeover), "outputs": output_index.read(storage)}
        fence = fence.model_copy(update=update)
    if go_back_to:
        going_back = branching.going_back(storage, run, go_back_to)
        fence = fence.model_copy(update={"goings_back": (*fence.goings_back, going_back)})
    write_fence(storage, run, fence)


def sweep(storage: Storage, run: int, seen_before: gc.Orphans | None = None) -> gc.Orphans:
    if seen_before is None:  # No worker is running.
        versions.Catalog(storage, run).prune()
    return gc.sweep(storage, seen_before)


def announce_cut_off(storage: lease.LeasedStorage, run: int) -> None:
    """Call it before cut-off workers commit. They may outlive their run, so the next run must write a fence."""
    storage.put(run_key(run, _CUT_OFF), b"")
    storage.confirm()  # The next run either exists by now, or will find the key.


def check_access(storage: Storage, run: Run) -> None:
    """Checks that an agent's node can write, delete and list, and that it sees what the driver wrote."""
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
            status = JobStatus.from_json(storage.get(run_key(number, "status.json")))
        except MissingKey:
            continue
        cut_off = not status.ended and run_key(number, _CUT_OFF) in storage.keys("runs")
        if cut_off and (saved := catalog.committed(storage)) and (step := saved[0].step) != status.checkpoint_step:
            # The driver never heard of the last checkpoint.
            return status.model_copy(update={"step": step, "checkpoint_step": step, "checkpoint_age": None})
        return status
    return None


def read_run_status(storage: Storage, run: int) -> JobStatus | None:
    try:
        return JobStatus.from_json(storage.get(run_key(run, "status.json")))
    except (MissingKey, ValueError):
        return None


def write_log(storage: Storage, entries: list[LogEntry]) -> int:
    """Returns the number of bytes stored."""
    key = _log_key(entries[0].run, entries[0].number)
    storage.put(key, data := b"".join(entry.to_json() + b"\n" for entry in entries))
    return len(data)


def read_log(storage: Storage, run: int | None = None, after: tuple[int, int] = (0, 0)) -> Iterator[LogEntry]:
    """Yields the entries after the one whose run and number are `after`."""
    last, wanted = after, re.compile(rf"logs/{'[0-9]+' if run is None else f'{run:06d}'}-\d+\.jsonl")
    keys = list(filter(wanted.fullmatch, storage.keys("logs")))
    for key in keys[max(0, bisect.bisect(keys, _log_key(*after)) - 1) :]:
        for entry in map(LogEntry.from_json, storage.get(key).splitlines()):
            if (entry.run, entry.number) > last:  # A restarted driver may store some again.
                last = entry.run, entry.number
                yield entry


def _log_key(run: int, first: int) -> str:
    return f"logs/{run:06d}-{first:012d}.jsonl"


def read_run(storage: Storage, run: int) -> Run | None:
    try:
        return Run.from_json(storage.get(run_key(run, "run.json")))
    except (MissingKey, ValueError):
        return None


def _steps_through(storage: Storage, run: int) -> int:
    record, status = read_run(storage, run), read_run_status(storage, run)
    return max(record.steps_before if record else 0, status.step if status else 0)


def _spent_through(storage: Storage, run: int) -> Spending | None:
    """What runs up to this one spent, from the newest that has a status. A run may die before it stores one."""
    statuses = (read_run_status(storage, number) for number in range(run, 0, -1))
    return next((status.spending for status in statuses if status), None)


def _has_ended(storage: Storage, run: int) -> bool:
    return bool((status := read_run_status(storage, run)) and status.ended)
