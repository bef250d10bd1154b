"""A virtual clock, which runs scheduled actions in the order of their times."""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Callable


class Clock:
    def __init__(self) -> None:
        self.now = 0.0
        self._due: list[tuple[float, int, Callable[[], object]]] = []
        self._order = itertools.count()

    @property
    def next(self) -> float:
        return self._due[0][0] if self._due else math.inf

    def at(self, time: float, action: Callable[[], object]) -> None:
        heapq.heappush(self._due, (time, next(self._order), action))

    def after(self, seconds: float, action: Callable[[], object]) -> None:
        self.at(self.now + seconds, action)

    def run_due(self) -> None:
        while self.next <= self.now:
            heapq.heappop(self._due)[2]()
