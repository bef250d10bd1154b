"""Computes stalls and goodput from the steps that a run's nodes logged. The same code judges every system."""

from __future__ import annotations

import itertools
import math
import statistics
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

# A resize may slow _NEAR steps on either side of it. The _NORMAL steps beyond those give the normal step time.
_NEAR, _NORMAL = 2, 8
SETTLED_STEPS = 1 + _NEAR + _NORMAL


class Step(NamedTuple):
    """One step, as one node logged it. `samples` counts those of all ranks."""

    ended: float
    index: int
    world_size: int
    samples: int


@dataclass
class Life:
    """The lifetime of one node. It is `ready` from when its script could take a step."""

    started: float
    ready: float = math.inf
    lost: float = math.inf
    steps: list[Step] = field(default_factory=list)


class Stall(NamedTuple):
    seconds: float
    redone: int
    normal_step: float
    until_settled: float  # Like `seconds`, but the longest of all gaps since the event.


class Goodput(NamedTuple):
    of_ready_time: float
    of_paid_time: float
    samples_a_second: float


def stall(survivor: Life, event: float) -> Stall:
    """Measures the longest gap near the resizes since `event`, less the slower of a normal step before and after."""
    pairs = list(itertools.pairwise(survivor.steps))
    gaps = [later.ended - earlier.ended for earlier, later in pairs]
    breaks = [at for at, (earlier, later) in enumerate(pairs) if later.ended > event and not _follows(earlier, later)]
    first, last = breaks[0] - _NEAR, breaks[-1] + _NEAR + 1
    normal = max(statistics.median(gaps[max(0, first - _NORMAL) : first]), statistics.median(gaps[last:][:_NORMAL]))
    redone = sum(max(0, earlier.index + 1 - later.index) for earlier, later in pairs[first:last])
    longest = max(gap for gap, (_, later) in zip(gaps, pairs, strict=True) if later.ended > event)
    return Stall(max(0.0, max(gaps[first:last]) - normal), redone, normal, max(0.0, longest - normal))


def has_settled(life: Life, world_size: int, since: float) -> bool:
    latest = life.steps[-SETTLED_STEPS:]
    if len(latest) < SETTLED_STEPS or latest[0].ended < since or latest[0].world_size != world_size:
        return False
    return all(itertools.starmap(_follows, itertools.pairwise(latest)))


def time_to_first_step(life: Life) -> float:
    return life.steps[0].ended - life.started


def goodput(lives: list[Life], start: float, end: float) -> Goodput:
    """Measures the samples that ended up in the model, as a share of what the nodes could have trained.

    Both are counted in node time, at the run's median step for each world size. So an idle node counts in full even
    where nodes share cores, and more of them train no faster. The run must go on past `end`, to show what was kept.
    """
    steps = sorted(step for life in lives for step in life.steps)
    last_tries = {step.index: step for step in steps}.values()
    kept = [step for step in last_tries if step.index <= steps[-1].index and start < step.ended <= end]
    gaps = defaultdict(list)
    for life in lives:
        for earlier, later in itertools.pairwise(life.steps):
            if _follows(earlier, later):
                gaps[later.world_size].append(later.ended - earlier.ended)
    normal = {world_size: statistics.median(each) for world_size, each in gaps.items()}
    # A world size that lasted one step has no normal step, and counts as the quickest.
    used = sum(step.world_size * normal.get(step.world_size, min(normal.values())) for step in kept)
    ready = sum(max(0.0, min(life.lost, end) - max(life.ready, start)) for life in lives)
    paid = sum(max(0.0, min(life.lost, end) - max(life.started, start)) for life in lives)
    return Goodput(used / ready if ready else 0.0, used / paid, sum(step.samples for step in kept) / (end - start))


def _follows(earlier: Step, later: Step) -> bool:
    return later.index == earlier.index + 1 and later.world_size == earlier.world_size
