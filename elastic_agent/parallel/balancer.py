"""Balances micro-batches by speed. Timings travel in each step's all-reduce, so all ranks see the same ones."""

from __future__ import annotations

import weakref
from collections.abc import Callable

import torch

from elastic_agent.comm.process_group import Group
from elastic_agent.data.load_balance import Portion, Split
from elastic_agent.parallel.stopwatch import Stopwatch


class LoadBalancer:
    """Times each step and chooses this rank's portion of the next one. If `adapts` is false, the split stays even."""

    def __init__(self, count: int, stopwatch: Stopwatch, warn: Callable[[str], None], adapts: bool = True) -> None:
        self._count, self._warn, self._adapts = count, warn, adapts
        self.stopwatch = stopwatch
        self._group: Callable[[], Group | None] = lambda: None

    def begin(self, group: Group, given: Portion | None = None) -> Portion:
        """A step whose portion is `given` says nothing about the ranks' speeds."""
        if self._group() is not group:
            # A new group starts from the even split, which a worker that has seen no step can compute too.
            self._group, self._rank, self._split = weakref.ref(group), group.rank(), Split(self._count, group.size())
        self.stopwatch.start()
        self._timed = given is None
        return given or self._split.portion(self._rank)

    def allreduce_input(self) -> torch.Tensor:
        seconds = torch.zeros(len(self._split.counts), dtype=torch.float64, device="cpu")
        seconds[self._rank] = self.stopwatch.seconds() if self._timed else 0
        return seconds

    def observe(self, sizes: list[int], seconds: torch.Tensor) -> None:
        """Records the ranks' times. After a loss they are the old group's, whose split `begin` will discard."""
        before = self._split.counts
        if self._adapts:
            self._split.observe(sizes, seconds.tolist())
        if self._rank == 0 and self._split.counts != before:
            counts = ", ".join(map(str, self._split.counts))
            self._warn(f"To suit their speeds, the workers now take {counts} of a step's micro-batches.")
