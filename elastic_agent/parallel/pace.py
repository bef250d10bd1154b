"""Measures the workers' speeds. Times ride in each step's ballot, so all ranks of a group see the same ones."""

from __future__ import annotations

import weakref
from collections.abc import Callable

import torch

from elastic_agent.comm.process_group import Group
from elastic_agent.data.load_balance import Portion, Split
from elastic_agent.parallel.stopwatch import Stopwatch


class Pace:
    """Unless `adapts`, the split stays even."""

    def __init__(self, count: int, stopwatch: Stopwatch, remark: Callable[[str], None], adapts: bool = True) -> None:
        self._count, self._remark, self._adapts = count, remark, adapts
        self.stopwatch = stopwatch
        self._group: Callable[[], Group | None] = lambda: None

    def begin(self, group: Group) -> Portion:
        if self._group() is not group:
            # Starting afresh is what a newcomer, which has seen no step, can agree with.
            self._group, self._rank, self._split = weakref.ref(group), group.rank(), Split(self._count, group.size())
        self.stopwatch.start()
        return self._split.portion(self._rank)

    def ballot(self) -> torch.Tensor:
        seconds = torch.zeros(len(self._split.counts), dtype=torch.float64, device="cpu")
        seconds[self._rank] = self.stopwatch.seconds()
        return seconds

    def observe(self, sizes: list[int], tally: torch.Tensor) -> None:
        """A tally that was taken from a survivor is of the old group too, whose split is about to be dropped."""
        before = self._split.counts
        if self._adapts:
            self._split.observe(sizes, tally.tolist())
        if self._rank == 0 and self._split.counts != before:
            counts = ", ".join(map(str, self._split.counts))
            self._remark(f"To suit their speeds, the workers now take {counts} of a step's micro-batches.")
