"""Turns a window of a capacity trace into the times at which nodes are added, warned and killed."""

from __future__ import annotations

import math
import random
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from autoscaler.trace import BadTrace, Trace, read_trace

SPEED = 10
NOTICE = 120 / SPEED
# The seconds from a node's request to its start. The trace's speed does not shorten them, and they are paid for.
BOOT = 60.0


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
    paid: float  # In node-seconds.

    @property
    def ends(self) -> list[float]:
        """The time until which each change is the latest."""
        return [*(change.at for change in self.changes[1:]), self.seconds]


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
    if not (window := plan(f"{file.stem}:{first}-{last}", Trace(trace.gap, nodes))).changes:
        raise BadTrace(
            f"No node of {text} outlasts its boot of {BOOT:g} s at {SPEED} times the speed. Give more ticks."
        )
    return window


def plan(name: str, trace: Trace) -> Window:
    """Schedules a trace's changes. The seed is fixed, so that every system loses the same nodes."""
    chance, tick = random.Random(0), trace.gap / SPEED
    booted: list[float] = []  # When each node that is paid for has booted, or will have.
    lives: list[tuple[float, float]] = []
    for at, count in enumerate(trace.nodes):
        booted += [at * tick + BOOT] * (count - len(booted))
        while len(booted) > count:
            # Boots are long beside these ticks, so a choice among all nodes would rarely disturb the job.
            booted.remove(start := chance.choice([each for each in booted if each < at * tick] or booted))
            lives.append((start, at * tick))
    lives += [(start, math.inf) for start in booted]
    seconds, changes = len(trace.nodes) * tick, []
    for node, (start, end) in enumerate(sorted(life for life in lives if life[0] < min(life[1], seconds))):
        changes.append(Change(start, "add", node))
        if end < seconds:
            warned = max(start, end - NOTICE)
            changes += [Change(warned, "warn", node, end - warned), Change(end, "kill", node)]
    return Window(name, tuple(sorted(changes, key=lambda change: change.at)), seconds, sum(trace.nodes) * tick)
