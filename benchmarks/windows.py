"""Turns a window of a capacity trace into the times at which nodes are added, warned and killed."""

from __future__ import annotations

import itertools
import random
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from autoscaler.trace import BadTrace, Trace, read_trace

SPEED = 10
NOTICE = 120 / SPEED
# Time with no nodes counts for nothing, so it is cut to what the slowest system needs to see that they are gone.
LONGEST_EMPTY = 30.0


class Change(NamedTuple):
    at: float
    verb: Literal["add", "warn", "kill"]
    node: int
    notice: float = 0.0


@dataclass(frozen=True)
class Window:
    name: str
    changes: tuple[Change, ...]
    seconds: float


def read_window(text: str, most_nodes: int) -> Window:
    """Reads the window `FILE:FIRST-LAST`, which includes both of those ticks."""
    if not (found := re.fullmatch(r"(.+):\s*(\d{1,9})\s*[-\u2013]\s*(\d{1,9})\s*", text)):
        raise BadTrace(f"{text!r} is not a trace window. Give FILE:FIRST-LAST, such as trace.json:1949-1972.")
    file, first, last = Path(found[1]).expanduser(), int(found[2]), int(found[3])
    trace = read_trace(file)
    if not first <= last < len(trace.nodes):
        raise BadTrace(f"The trace {file} has ticks 0-{len(trace.nodes) - 1}. Give a range within them, lowest first.")
    nodes = trace.nodes[first : last + 1]
    if not 0 < max(nodes) <= most_nodes:
        raise BadTrace(f"{text} peaks at {max(nodes)} nodes. Give a window that peaks at 1 to {most_nodes}.")
    return plan(f"{file.stem}:{first}-{last}", Trace(trace.gap, nodes))


def plan(name: str, trace: Trace) -> Window:
    """Schedules a trace's changes. The seed is fixed, so that every system loses the same nodes."""
    chance, numbers = random.Random(0), itertools.count()
    changes: list[Change] = []
    added: dict[int, float] = {}
    now = 0.0
    for count, ticks in itertools.groupby(trace.nodes):
        while len(added) < count:
            added[node := next(numbers)] = now
            changes.append(Change(now, "add", node))
        for node in chance.sample(list(added), len(added) - count):
            warned = max(added.pop(node), now - NOTICE)
            changes += [Change(warned, "warn", node, now - warned), Change(now, "kill", node)]
        lasts = len(list(ticks)) * trace.gap / SPEED
        now += lasts if count else min(lasts, LONGEST_EMPTY)
    return Window(name, tuple(sorted(changes, key=lambda change: change.at)), now)
