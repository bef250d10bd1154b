"""A stream is read in windows: runs of rows that fit in memory, each of which can be found again."""

from __future__ import annotations

import bisect
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from elastic_agent.protocol.batches import DataDigest


@dataclass(frozen=True)
class Stream:
    """What `elastic_agent.stream()` was given. Nothing is read until `job.steps()`."""

    source: Any
    sample: Callable[[Any], Any] | None = None
    substitute: Any = None
    columns: Sequence[str] | None = None
    buffer_bytes: int | None = None
    buffer_rows: int | None = None


class Cursor(NamedTuple):
    """Where a window begins. `number` rises through an epoch, and `state` is the source's own."""

    epoch: int
    number: int = 0
    state: Any = None


class Rows(Protocol):
    """Rows as they were read: not yet parsed, and each fit to be sent to another process."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


class Window:
    def __init__(self, parts: list[Rows], following: Cursor) -> None:
        self.following, self._parts = following, parts
        self._starts = [0, *itertools.accumulate(map(len, parts))]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Any:
        part = bisect.bisect(self._starts, index) - 1
        return self._parts[part][index - self._starts[part]]


class Source(ABC):
    @property
    @abstractmethod
    def description(self) -> str:
        """All that decides the order of the rows, besides the data and the rest of the plan."""

    @abstractmethod
    def read(self, cursor: Cursor) -> Window:
        """It may be empty. Raises StorageError if another try may help."""

    @abstractmethod
    def parse(self, row: Any) -> Any:
        """Raises ValueError if the row is malformed."""

    @abstractmethod
    def locate(self, row: Any) -> str:
        """For a message. It may take long."""

    @abstractmethod
    def identity(self) -> str:
        """Kept in the job's state."""

    @abstractmethod
    def difference(self, identity: str) -> str | None:
        """From the data that has this identity."""

    def digest(self) -> DataDigest:
        """For the driver, which keeps out a worker whose digest differs but cannot say how."""
        return DataDigest(exact="", sums=())
