"""Formats jobs, logs and metrics as tables and as JSON lines."""

from __future__ import annotations

import heapq
import io
import itertools
import json
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from operator import itemgetter

from rich import filesize
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from elastic_agent.cli.render import phrases
from elastic_agent.cli.render.display import LogPrinter, as_text, complain, say
from elastic_agent.jobstore.history.series import Series
from elastic_agent.jobstore.listing import CheckpointSummary
from elastic_agent.protocol.status import JobStatus, LogEntry

_LINES_AT_ONCE = 1000
_MOST_METRICS = 6
_ANY_WIDTH = 10**9


class JsonPrinter(LogPrinter):
    def _show_new(self, entry: LogEntry) -> None:
        say(entry.to_json().decode())

    def show_result(self, status: JobStatus) -> None:
        if status.state == "failed":
            complain(f"Job {status.name} failed. {status.reason}")


@dataclass
class OfRank:
    """Passes on only one rank's log entries, and notes whether there were any."""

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
            phrases.moment(job.updated, "%Y-%m-%d %H:%M") if job.updated else "",
            job.storage or "",
        )
        for job in statuses
    ]
    header = "NAME", "STATE", "STEP", "WORKERS", "UPDATED", "STORAGE"
    return table(header, rows) if rows else "There are no jobs here. For others, give their --address or --storage."


def checkpoints(found: list[CheckpointSummary]) -> str:
    rows = []
    for each in found:
        values = [f"{name} {phrases.number(value)}" for name, value in each.metrics.items()]
        shown = values[:_MOST_METRICS] + ["..."] * (len(values) > _MOST_METRICS)
        why = [
            *(each.kept or ["until the next save"]),
            *[f"abandoned ({each.step}-run{each.run})"] * each.abandoned,
            *["damaged"] * each.damaged,
        ]
        age = phrases.span(max(0, time.time() - each.time)) if each.time else "unknown"
        rows.append((str(each.step), age, filesize.decimal(each.size), ", ".join(shown), ", ".join(why)))
    none = "The job has no checkpoint. It has not saved yet, or its script saves for itself."
    return table(("STEP", "AGE", "SIZE", "METRICS", "KEPT"), rows) if rows else none


def metrics(found: dict[str, Series]) -> str:
    rows = []
    for name, series in found.items():
        finite = list(filter(math.isfinite, series.values)) or [math.nan]
        figures = (f"{value:.5g}" for value in (series.values[-1], min(finite), max(finite)))
        rows.append((name, str(len(series.steps)), str(series.steps[-1]), *figures))
    header = "METRIC", "VALUES", "LAST STEP", "LAST", "LOWEST", "HIGHEST"
    return table(header, rows) if rows else "The job has logged no numbers. Call job.log() or elastic_agent.log()."


def metric_lines(found: dict[str, Series]) -> Iterator[str]:
    """Yields a line of JSON for each step. The lines are joined in batches, since each print is flushed."""
    columns = (zip(each.steps, itertools.repeat(name), each.values) for name, each in found.items())
    lines = (
        json.dumps({"step": step, "values": {name: None if math.isnan(value) else value for _, name, value in row}})
        for step, row in itertools.groupby(heapq.merge(*columns), itemgetter(0))
    )
    while text := "\n".join(itertools.islice(lines, _LINES_AT_ONCE)):
        yield text


def table(header: Sequence[str], rows: Iterable[Sequence[str]], figures_right: bool = False) -> str:
    """Plain text with one whole line for each row, however narrow the terminal, so that grep and awk can read it."""
    columns = (Column(title, justify="right" if figures_right and at else "left") for at, title in enumerate(header))
    drawn = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        drawn.add_row(*(Text(as_text(" ".join(cell.split()))) for cell in row))  # Rich reads markup in a plain string.
    Console(file=(output := io.StringIO()), width=_ANY_WIDTH, force_terminal=False, color_system=None).print(drawn)
    return "\n".join(line.rstrip() for line in output.getvalue().splitlines())
