"""Reads a job's past, over all of its runs. It needs no cluster, and the job may still be running."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from elastic_agent.jobstore import lease
from elastic_agent.jobstore.history import series
from elastic_agent.jobstore.history.series import Series
from elastic_agent.jobstore.runs import read_log, read_run_status
from elastic_agent.protocol.history import NodeSpan, Page, WorldSize
from elastic_agent.protocol.manifest import CheckpointId
from elastic_agent.protocol.status import JobStatus, LogEntry, TimeSpent
from elastic_agent.storage import Storage

Warn = Callable[[str], None]


@dataclass(frozen=True)
class Timeline:
    """Each list is oldest first. Where a run has no end, its last sign of life stands in for it."""

    runs: dict[int, JobStatus]  # The last status of each run.
    events: list[LogEntry]
    world_sizes: list[WorldSize]
    nodes: list[NodeSpan]

    @property
    def preemptions(self) -> list[NodeSpan]:
        return [span for span in self.nodes if span.ending in ("preempted", "lost")]

    @property
    def time_spent(self) -> TimeSpent:
        known = [status.time_spent for status in self.runs.values() if status.time_spent]
        return TimeSpent(**{name: sum(getattr(each, name) for each in known) for name in TimeSpent.model_fields})


def read_metrics(storage: Storage, warn: Warn, end: CheckpointId | None = None) -> dict[str, Series]:
    """Returns the metrics by name, of the job's line or of the one that ends at `end`. Undone steps are left out."""
    metrics: dict[str, Series] = {}
    for key, data in _objects(storage, series.keys(storage, end)):
        try:
            series.extend(metrics, data)
        except ValueError:
            warn(_damaged(storage, key))
    return {name: found for name, found in metrics.items() if found.steps}


def read_timeline(storage: Storage, warn: Warn) -> Timeline:
    """Runs of releases that kept no timeline have only their events."""
    pages: dict[int, list[Page]] = {run: [] for run in lease.runs(storage)}
    keys = [key for key in storage.keys("timeline") if re.fullmatch(r"timeline/\d+-\d+\.json", key)]
    for key, data in _objects(storage, keys):
        try:
            page = Page.from_json(data)
            pages.setdefault(page.run, []).append(page)
        except ValueError:
            warn(_damaged(storage, key))
    timeline = Timeline({}, [], [], [])
    for run, own in pages.items():
        if status := read_run_status(storage, run):
            timeline.runs[run] = status
        if own:
            _add_run(timeline, own, status)
        else:
            timeline.events.extend(entry for entry in read_log(storage, run) if entry.is_event)
    return timeline


def _add_run(timeline: Timeline, pages: list[Page], status: JobStatus | None) -> None:
    events = {entry.number: entry for page in pages for entry in page.events}
    sizes = list(dict.fromkeys(size for page in pages for size in page.world_sizes))
    spans = {(span.node, span.start): span for page in pages for span in page.nodes}
    times = [*(size.time for size in sizes), *(span.start for span in spans.values())]
    seen = max([*times, status.updated if status else 0])
    if sizes and sizes[-1].size:
        sizes.append(WorldSize(time=seen, step=status.step if status else sizes[-1].step, size=0))
    timeline.events.extend(events.values())
    timeline.world_sizes.extend(sizes)
    timeline.nodes.extend(span.model_copy(update={"end": span.end or seen}) for span in spans.values())


def _objects(storage: Storage, keys: list[str]) -> Iterator[tuple[str, bytes]]:
    with ThreadPoolExecutor(8) as pool:
        yield from zip(keys, pool.map(storage.get, keys), strict=True)


def _damaged(storage: Storage, key: str) -> str:
    return f"{storage.url}/{key} is damaged, and is left out."
