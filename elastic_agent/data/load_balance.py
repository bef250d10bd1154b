"""Divides a step's micro-batches among the ranks by speed. All ranks see the same timings, so they decide alike."""

from __future__ import annotations

import heapq
import itertools
import math
import statistics
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

# Changing the split wastes prefetched data. Each pair is a number of steps and the fraction of a step's time that a
# change must save over them, so a large gain is taken soon, and a small one only when it cannot be noise.
_EVIDENCE = ((4, 0.25), (12, 0.12), (32, 0.04))
_LEAST_GAIN = 0.01  # Seconds.
# How many steps pass before a rank that was left with no micro-batch gets one again. The wait doubles each time.
FIRST_RETRY, _LAST_RETRY = 50, 1600


def apportion(count: int, costs: Sequence[float], everyone: bool = False) -> list[int]:
    """Divides `count` items among the ranks so that the last rank finishes soonest. Ties go to the lower rank."""
    counts = [int(everyone and count >= len(costs))] * len(costs)
    finishes = sorted(((counts[rank] + 1) * cost, rank) for rank, cost in enumerate(costs))
    for _ in range(count - sum(counts)):
        rank = finishes[0][1]
        counts[rank] += 1
        heapq.heapreplace(finishes, ((counts[rank] + 1) * costs[rank], rank))
    return counts


@dataclass(frozen=True)
class Portion:
    """Says which micro-batches one rank takes in any step. Prefetched data stays valid until the portion changes."""

    rank: int
    costs: tuple[float, ...]  # The time that one micro-batch takes on each rank.
    everyone: bool = False  # Whether even the slowest rank gets a micro-batch.

    @classmethod
    def even(cls, rank: int, world_size: int) -> Portion:
        return cls(rank, (1.0,) * world_size)

    @classmethod
    def sparing(cls, rank: int, world_size: int, working: Sequence[int], everyone: bool) -> Portion:
        """Splits a step evenly among the `working` ranks. The others get one micro-batch if `everyone`, or none."""
        if rank in working and not everyone:  # This is equal to its earlier portion, so its prefetched data is kept.
            return cls.even(working.index(rank), len(working))
        return cls(rank, tuple(1.0 if each in working else math.inf for each in range(world_size)), everyone)

    def numbers(self, count: int) -> range:
        """Returns this rank's numbers among a step's `count` micro-batches. Ranks take consecutive runs, in order."""
        counts = apportion(count, self.costs, self.everyone)
        start = sum(counts[: self.rank])
        return range(start, start + counts[self.rank])

    def spares_a_rank(self, count: int) -> bool:
        return 0 in apportion(count, self.costs, self.everyone)


class Padded(Portion):
    """Gives all ranks equally many micro-batches, as FSDP needs. A rank that has too few repeats a neighbour's."""

    def numbers(self, count: int) -> range:
        most = max(apportion(count, self.costs))
        start = min(super().numbers(count).start, count - most)
        return range(start, start + most)


class Split:
    """How one process group divides a full step's `count` micro-batches. It starts even, and adapts to timings."""

    def __init__(self, count: int, world_size: int) -> None:
        self._count, self._even = count, (1.0,) * world_size
        self._retry = FIRST_RETRY
        self._adopt(self._even)

    def portion(self, rank: int) -> Portion:
        return Portion(rank, self._costs, self._everyone)

    def observe(self, sizes: Sequence[int], seconds: Sequence[float]) -> None:
        """Records a step's micro-batch sizes and each rank's working time (0 if unknown), and may change the split."""
        if not 1 < len(self.counts) <= self._count == len(sizes):
            return
        if any(count and not spent for count, spent in zip(self.counts, seconds, strict=True)):
            return
        self._steps += 1
        self._history.append(self._bounds(sizes, seconds))
        # Most steps could not have been shorter with any split, and after those no change is considered.
        rate = sum(1 / least for least, _ in self._history[-1])
        evidence = _EVIDENCE if max(seconds) - self._count / rate > _LEAST_GAIN else ()
        if better := next(filter(None, itertools.starmap(self._better, evidence)), None):
            self._adopt(better)
        elif 0 in self.counts and self._steps >= self._retry:
            self._retry = min(2 * self._retry, _LAST_RETRY)
            self._adopt(self._costs, everyone=True)

    def _adopt(self, costs: tuple[float, ...], everyone: bool = False) -> None:
        self._costs, self._everyone, self._steps = costs, everyone, 0
        self.counts = apportion(self._count, costs, everyone)
        # Timings from before the change would argue for undoing it.
        self._history: deque[list[tuple[float, float]]] = deque(maxlen=_EVIDENCE[-1][0])

    def _bounds(self, sizes: Sequence[int], seconds: Sequence[float]) -> list[tuple[float, float]]:
        """Bounds each rank's time for a full micro-batch, given that a short micro-batch may or may not be quicker."""
        bounds, start = [], 0
        for count, spent, known in zip(self.counts, seconds, self._costs, strict=True):
            full = sum(sizes[start : start + count]) / sizes[0]
            bounds.append((spent / count, spent / full) if count else (known, known))
            start += count
        return bounds

    def _better(self, steps: int, gain: float) -> tuple[float, ...] | None:
        """Returns costs whose split on a slow step beats the current split on a fast step by `gain`, or else None."""
        if len(self._history) < steps:
            return None
        lows, typical, highs, quarter = [], [], [], (steps - 1) // 4
        for bounds in zip(*list(self._history)[-steps:], strict=True):
            least, most = map(sorted, zip(*bounds, strict=True))
            lows.append(least[quarter])
            typical.append(statistics.median(most))
            highs.append(most[-1 - quarter])
        best, even = (apportion(self._count, costs) for costs in (typical, self._even))
        costs = tuple(typical)
        if _duration(even, typical) <= (1 + _EVIDENCE[-1][1]) * _duration(best, typical):
            best, costs = even, self._even
        now = _duration(self.counts, lows)
        return costs if now - _duration(best, highs) > max(gain * now, _LEAST_GAIN) else None


def _duration(counts: Sequence[int], costs: Sequence[float]) -> float:
    return max(count * cost for count, cost in zip(counts, costs, strict=True))
