"""Lays out the live view: a few rows however large the job is, the most urgent first."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator

from rich.console import Console, RenderableType
from rich.progress_bar import ProgressBar
from rich.segment import Segment
from rich.table import Table
from rich.text import Text

from elastic_agent.cli.render import phrases
from elastic_agent.cli.render.display import as_text
from elastic_agent.protocol.messages import Progress
from elastic_agent.protocol.status import JobStatus, WorkerStatus

_MOST_NOTICES, _MOST_GROUPS = 3, 4
_LABEL_WIDTH = 12
_SLOW_STEP = 10.0
_COLOURS = {"running": "green", "succeeded": "green", "failed": "red"}


def lines(console: Console, status: JobStatus, silence: float | None, width: int) -> Iterator[list[Segment]]:
    """`silence` is the status's age, if that is worrying."""
    options = console.options.update_width(width)
    for row, most_lines in _rows(status, silence):
        yield from console.render_lines(row, options, pad=False)[:most_lines]


def _rows(status: JobStatus, silence: float | None) -> Iterator[tuple[RenderableType, int]]:
    state = f"{status.state}, world size {status.world_size}" if status.world_size else status.state
    yield Text("  ").join([_text(status.name, "bold"), _text(state, _COLOURS.get(status.state, "yellow"))]), 2
    if silence is not None:
        yield _text(f"No news for {phrases.span(silence)}: these figures may be out of date.", "red"), 2
    if status.reason:
        yield _text(status.reason, "yellow"), 5
    if status.step or status.total_steps:
        yield _progress(status), 1
    for number, notice in enumerate(_notices(status)):
        yield _labelled("notices" * (not number), notice, "yellow"), 2
    facts = {
        "metrics": _metrics(status),
        "last step": phrases.last_step(status) if (status.seconds_since_step or 0) >= _SLOW_STEP else "",
        "speed": phrases.speed(status),
        "checkpoint": phrases.checkpoint(status),
        "spend": phrases.spend(status),
    }
    for label, fact in facts.items():
        if fact:
            yield _labelled(label, fact), 2
    for number, group in enumerate(_workers(status)):
        yield _labelled("workers" * (not number), group), 2


def _progress(status: JobStatus) -> RenderableType:
    steps, left = Progress(step=status.step).describe(status.total_steps), phrases.time_left(status)
    if not status.total_steps:
        return _labelled("progress", ", ".join(filter(None, [steps, left])))
    percent = f"{100 * status.step // status.total_steps}%"
    row = Table.grid(padding=(0, 1))
    row.add_column(max_width=40)
    row.add_column(no_wrap=True)
    bar = ProgressBar(status.total_steps, status.step, complete_style="cyan", finished_style="green")
    row.add_row(bar, _text(", ".join(filter(None, [percent, steps, left]))))
    return row


def _metrics(status: JobStatus) -> str:
    ordered = sorted(status.metrics.items(), key=lambda metric: "loss" not in metric[0].lower())
    shown = [f"{name[:24]}{'...' * (len(name) > 24)} {phrases.number(value)}" for name, value in ordered]
    return ", ".join(_at_most(5, shown, "metric"))


def _notices(status: JobStatus) -> list[str]:
    def urgency(worker: WorkerStatus) -> tuple[float, bool]:
        return math.inf if worker.seconds_left is None else worker.seconds_left, not worker.at_risk

    nodes = _grouped(sorted(filter(phrases.notices, status.workers), key=urgency), lambda worker: worker.node)
    told = [f"{first.address} {', '.join(phrases.notices(first))}" for first, *_ in nodes.values()]
    return _at_most(_MOST_NOTICES, told, "node")


def _workers(status: JobStatus) -> list[str]:
    """Groups the workers by node while there are few nodes, and otherwise by instance type."""
    nodes = _grouped(status.workers, lambda worker: worker.node).values()
    if len(nodes) <= _MOST_GROUPS:
        return [f"{group[0].address} {phrases.machine(group[0])}".strip() + f": {_states(group)}" for group in nodes]
    kinds = sorted(_grouped(status.workers, phrases.machine).items(), key=lambda kind: -len(kind[1]))
    told = [
        f"{phrases.count(len({worker.node for worker in group}), 'node')}{kind and ' of '}{kind}: {_states(group)}"
        for kind, group in kinds
    ]
    return _at_most(_MOST_GROUPS, told, "instance type")


def _states(workers: list[WorkerStatus]) -> str:
    return ", ".join(f"{number} {state}" for state, number in Counter(each.state for each in workers).most_common())


def _grouped(workers: Iterable[WorkerStatus], key: Callable[[WorkerStatus], str]) -> dict[str, list[WorkerStatus]]:
    groups = defaultdict(list)
    for worker in workers:
        groups[key(worker)].append(worker)
    return groups


def _at_most(most: int, items: list[str], noun: str) -> list[str]:
    if len(items) <= most:
        return items
    return [*items[: most - 1], f"and {len(items) - most + 1} more {noun}s"]


def _labelled(label: str, value: str, style: str = "") -> Table:
    row = Table.grid()
    row.add_column(width=_LABEL_WIDTH, no_wrap=True)
    row.add_column(overflow="fold")
    row.add_row(Text(label, "dim"), _text(value, style))
    return row


def _text(text: str, style: str = "") -> Text:
    return Text(" ".join(as_text(text[:1000]).split()), style)
