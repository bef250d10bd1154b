"""Describes a job's checkpoints, for `elastic-train checkpoints`."""

from __future__ import annotations

import contextlib
import functools
import math
from bisect import bisect_right
from collections.abc import Callable

from elastic_agent.checkpoint import catalog, keeping
from elastic_agent.jobstore import lease, runs
from elastic_agent.jobstore.history import reader, series
from elastic_agent.protocol.base import Frozen
from elastic_agent.protocol.errors import DamagedCheckpoint
from elastic_agent.protocol.manifest import KEPT, CheckpointId
from elastic_agent.storage import Storage
from elastic_agent.storage.fence import read_fence


class CheckpointSummary(Frozen):
    step: int
    run: int
    time: float | None  # Earlier releases did not record it.
    size: int  # Of the shards and the frozen weights, which it may share with others, in bytes.
    metrics: dict[str, float | None]  # Each metric's last value up to the step.
    kept: tuple[str, ...]  # Why it stays. With no reason, it goes after the next save.
    abandoned: bool  # The job has gone back from it.
    damaged: bool


def summaries(storage: Storage, warn: Callable[[str], None]) -> list[CheckpointSummary]:
    """Oldest first."""
    run = runs.read_run(storage, max(lease.runs(storage), default=0))
    attempts, fence = catalog.attempts(storage), read_fence(storage)
    reasons, whole = keeping.reasons(storage, run.spec.keep if run else KEPT), catalog.whole(attempts, fence)
    history = functools.cache(functools.partial(reader.read_metrics, storage, warn))
    found = []
    for each in reversed(whole):
        abandoned, time, size, why = fence.abandons(each), None, 0, reasons.get(each, [])
        with contextlib.suppress(DamagedCheckpoint):
            manifest = catalog.read_manifest(storage, each)
            time, size = manifest.marks.time, sum(shard.size for shard in manifest.files)
            best = manifest.marks.best
            why = [f"best {best.metric}" if best and reason == "best" else reason for reason in why]
        end = next(last for last in whole if last.run == each.run) if abandoned else None
        summary = CheckpointSummary(
            step=each.step,
            run=each.run,
            time=time,
            size=size,
            metrics=_metrics_at(history(end), each),
            kept=tuple(why),
            abandoned=abandoned,
            damaged=not catalog.looks_sound(storage, each, attempts),
        )
        found.append(summary)
    return found


def _metrics_at(history: dict[str, series.Series], checkpoint: CheckpointId) -> dict[str, float | None]:
    last = {
        name: each.values[count - 1]
        for name, each in history.items()
        if (count := bisect_right(each.steps, checkpoint.step))
    }
    return {name: None if math.isnan(value) else value for name, value in last.items()}
