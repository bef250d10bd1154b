"""Jobs, logs and metrics as tables and as JSON lines."""

from __future__ import annotations

import heapq
import itertools
import json
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from operator import itemgetter

from elastic_agent.cli.render.display import LogPrinter, complain, say
from elastic_agent.jobstore.history.series import Series
from elastic_agent.protocol.status import JobStatus, LogEntry

_LINES_AT_ONCE = 1000


class JsonPrinter(LogPrinter):
    def _show_new(self, entry: LogEntry) -> None:
        say(entry.to_json().decode())

    def show_result(self, status: JobStatus) -> None:
        if status.state == "failed":
            complain(f"Job {status.name} failed. {status.reason}")


@dataclass
class OfRank:
    rank: int
    found: bool = False

    def __call__(self, entries: Iterable[LogEntry]) -> Iterator[LogEntry]:
        for entry in entries:
            if entry.rank == self.rank:
                self.found = True
                yield entry


def jobs(statuses: list[JobStatus]) -> str:
    rows = [
        (
            job.name,
            job.state,
            f"{job.step}/{job.total_steps}" if job.total_steps else str(job.step),
            str(job.world_size),
            time.strftime("%Y-%m-%d %H:%M", time.localtime(job.updated)) if job.updated else "",
            job.storage or "",
        )
        for job in statuses
    ]
    header = "NAME", "STATE", "STEP", "WORKERS", "UPDATED", "STORAGE"
    return _table([header, *rows]) if rows else "There are no jobs here. For others, give their --address or --storage."


def metrics(found: dict[str, Series]) -> str:
    rows = []
    for name, series in found.items():
        finite = list(filter(math.isfinite, series.values)) or [math.nan]
        figures = (f"{value:.5g}" for value in (series.values[-1], min(finite), max(finite)))
        rows.append((name, str(len(series.steps)), str(series.steps[-1]), *figures))
    header = "METRIC", "VALUES", "LAST STEP", "LAST", "LOWEST", "HIGHEST"
    return _table([header, *rows]) if rows else "The job has logged no numbers. Call job.log() or elastic_agent.log()."


def metric_lines(found: dict[str, Series]) -> Iterator[str]:
    """Many lines at a time."""
    columns = (zip(each.steps, itertools.repeat(name), each.values) for name, each in found.items())
    lines = (
        json.dumps({"step": step, "values": {name: None if math.isnan(value) else value for _, name, value in row}})
        for step, row in itertools.groupby(heapq.merge(*columns), itemgetter(0))
    )
    while text := "\n".join(itertools.islice(lines, _LINES_AT_ONCE)):
        yield text


def _table(rows: Sequence[Sequence[str]]) -> str:
    cells = [[" ".join(cell.split()) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
