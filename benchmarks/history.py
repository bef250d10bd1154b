"""Computes what events cost, and what a run trained, from the steps that its nodes logged. It judges every system."""

from __future__ import annotations

import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

_FEWEST_CALM_STEPS, _FEWEST_STEADY_STEPS = 2, 4
_STEPS_A_BLOCK = 30


class Step(NamedTuple):
    """One step, as one node logged it. `samples` counts those of all ranks."""

    ended: float
    index: int
    world_size: int
    samples: int


@dataclass
class Life:
    """The lifetime of one node, from the end of its boot. It is `ready` once its script has built the model."""

    started: float
    ready: float = math.inf
    lost: float = math.inf
    steps: list[Step] = field(default_factory=list)
    passing_memory: float = 0.0  # The bytes that its script held at some time after `ready`, and gave back to train.


class Steady(NamedTuple):
    """Consecutive steps that no event disturbed. `step` is their mean time."""

    began: float
    ended: float
    world_size: int
    step: float
    deviation: float

    @property
    def middle(self) -> float:
        return (self.began + self.ended) / 2


class Cost(NamedTuple):
    seconds: float
    redone: int
    noise: float  # The standard deviation that `seconds` would have with no event, from the steady steps' scatter.


class Stretch(NamedTuple):
    """A part of a schedule, which ran from `began` to `ended`. Its `skipped` rest counts at the rate of `like`."""

    began: float
    ended: float
    skipped: float = 0.0
    like: Steady | None = None  # None means that no node was up.


class Trained(NamedTuple):
    samples: float
    goodput: float


def find_steady(life: Life, world_size: int, since: float, calm: float, seconds: float) -> Steady | None:
    """Returns the latest `seconds` of steps, if `calm` seconds of unbroken steps lie between `since` and them."""
    ends: list[float] = []
    for later, earlier in itertools.pairwise(reversed(life.steps)):
        if earlier.ended < since or later.world_size != world_size or not _follows(earlier, later):
            break
        ends[:1] = earlier.ended, later.ended
    firsts = range(_FEWEST_CALM_STEPS, len(ends) - _FEWEST_STEADY_STEPS)
    first = max((at for at in firsts if ends[0] + calm <= ends[at] <= ends[-1] - seconds), default=None)
    if first is None:
        return None
    gaps = [later - earlier for earlier, later in itertools.pairwise(ends[first:])]
    return Steady(ends[first], ends[-1], world_size, statistics.mean(gaps), statistics.stdev(gaps))


def median_step(life: Life, steady: Steady) -> float:
    """Unlike the mean, it leaves out the saves of a system that pauses for them."""
    ends = [step.ended for step in life.steps if steady.began <= step.ended <= steady.ended]
    return statistics.median(later - earlier for earlier, later in itertools.pairwise(ends))


def cost(survivor: Life, began: float, ended: float, steadies: Sequence[Steady]) -> Cost:
    """Measures the time that the steps which end in a span took, less what their progress takes in a steady job.

    Going back to a checkpoint is negative progress. Nothing is rounded up to zero, since that would bias the median.
    """
    pairs = [pair for pair in itertools.pairwise(survivor.steps) if began < pair[1].ended <= ended]
    seconds = sum(
        later.ended - earlier.ended - (later.index - earlier.index) * _steady_step(later, steadies)
        for earlier, later in pairs
    )
    redone = sum(max(0, earlier.index + 1 - later.index) for earlier, later in pairs)
    near = min(steadies, key=lambda steady: abs(steady.ended - began))
    # The span's own steps scatter, and the error of the steady mean is paid once for each of them.
    variance = len(pairs) + len(pairs) ** 2 * near.step / (near.ended - near.began)
    return Cost(seconds, redone, near.deviation * math.sqrt(variance))


def _steady_step(step: Step, steadies: Sequence[Steady]) -> float:
    """Interpolates between the steady steps before and after at the same world size, since the machine drifts."""
    size = min((steady.world_size for steady in steadies), key=lambda each: abs(each - step.world_size))
    alike = [steady for steady in steadies if steady.world_size == size]
    before = next((steady for steady in reversed(alike) if steady.middle <= step.ended), alike[0])
    after = next((steady for steady in alike if steady.middle > step.ended), alike[-1])
    if before is after:
        return before.step
    return before.step + (after.step - before.step) * (step.ended - before.middle) / (after.middle - before.middle)


def trained(lives: Sequence[Life], stretches: Sequence[Stretch]) -> Trained:
    """Counts the samples that ended up in the model. The run must go on past the stretches, to show what was kept.

    Goodput values them in node time, at the run's median step for each world size, over the ready nodes' time. So an
    idle node counts in full even where nodes share cores, and more of them train no faster.
    """
    start, end = stretches[0].began, stretches[-1].ended
    steps = sorted(step for life in lives for step in life.steps)
    first_tries = {step.index: step for step in reversed(steps)}.values()
    kept = [step for step in first_tries if step.index <= steps[-1].index and start < step.ended <= end]
    counts: dict[int, float] = defaultdict(float)
    for step in kept:
        counts[step.world_size] += 1
    ready = sum(max(0.0, min(life.lost, end) - max(life.ready, start)) for life in lives)
    for stretch in stretches:
        if stretch.like:
            counts[stretch.like.world_size] += stretch.skipped / stretch.like.step
            ready += stretch.skipped * stretch.like.world_size
    normal = {size: statistics.median(itertools.chain(*runs)) for size, runs in _unbroken_gaps(lives).items()}
    # A world size that lasted one step has no normal step, and counts as the quickest.
    used = sum(count * size * normal.get(size, min(normal.values())) for size, count in counts.items())
    return Trained(sum(counts.values()) * steps[-1].samples, used / ready if ready else 0.0)


def speed_quartiles(lives: Sequence[Life]) -> tuple[float, float]:
    """Says how the machine's speed varied: the quartiles over blocks of steps, as shares of their world size's."""
    speeds = []
    for runs in _unbroken_gaps(lives).values():
        starts = ((gaps, at) for gaps in runs for at in range(0, len(gaps) - _STEPS_A_BLOCK + 1, _STEPS_A_BLOCK))
        blocks = [statistics.median(gaps[at : at + _STEPS_A_BLOCK]) for gaps, at in starts]
        speeds += [statistics.median(blocks) / block for block in blocks]
    low, _, high = statistics.quantiles(speeds, method="inclusive") if len(speeds) > 1 else (1.0, 1.0, 1.0)
    return min(low, 1.0), max(high, 1.0)


def _unbroken_gaps(lives: Sequence[Life]) -> dict[int, list[list[float]]]:
    """Returns the step times of each run of consecutive steps, by world size."""
    runs = defaultdict(list)
    for life in lives:
        pairs = itertools.pairwise(life.steps)
        for size, run in itertools.groupby(pairs, lambda pair: _follows(*pair) and pair[1].world_size):
            if size:
                runs[size].append([later.ended - earlier.ended for earlier, later in run])
    return runs


def _follows(earlier: Step, later: Step) -> bool:
    return later.index == earlier.index + 1 and later.world_size == earlier.world_size
