"""The part of a long series that the driver holds in memory."""

from __future__ import annotations

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

T = TypeVar("T")


class RingBuffer(Generic[T]):
    """The newest items of a series that is numbered from 1: up to `most` of them, and a total weight of `room`."""

    def __init__(
        self, items: Iterable[T], count: int, most: int, weigh: Callable[[T], int] = lambda _: 1, room: float = math.inf
    ) -> None:
        self._items, self._most, self.weigh, self._room = deque[T](), most, weigh, room
        self.count = 0
        self.add(*items)
        self.count = self.published = count

    def add(self, *items: T) -> int:
        self._items += items
        self.count += len(items)
        self._room -= sum(map(self.weigh, items))
        while len(self._items) > self._most or self._room < 0:
            self._drop()
        return self.count

    def between(self, after: int, last: int) -> list[T]:
        return list(itertools.islice(reversed(self._items), self.count - last, max(0, self.count - after)))[::-1]

    def forget(self, last: int) -> None:
        while len(self._items) > self.count - last:
            self._drop()

    def _drop(self) -> None:
        self._room += self.weigh(self._items.popleft())
