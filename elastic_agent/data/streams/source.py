"""The interface of a stream's source. It is read in windows: runs of rows that fit in memory and can be reread."""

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
    """The arguments of `elastic_agent.stream()`. Nothing is read until `job.steps()`."""

    source: Any
    sample: Callable[[Any], Any] | None = None
    substitute: Any = None
    columns: Sequence[str] | None = None
    buffer_bytes: int | None = None
    buffer_rows: int | None = None


class Cursor(NamedTuple):
    """Where a window begins. `number` rises through an epoch, and `state` is what the source needs to seek there."""

    epoch: int
    number: int = 0
    state: Any = None


class Rows(Protocol):
    """A sequence of rows that have been read and not yet parsed. Each row can be sent to another process."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


class Window:
    """The rows that are held in memory and shuffled together. `following` is where the next window begins."""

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
        """Names the format and the options that affect the order of the rows, which must not change on a resume."""

    @abstractmethod
    def read(self, cursor: Cursor) -> Window:
        """Reads the window at `cursor`, which may be empty. Raises StorageError if another try may help."""

    @abstractmethod
    def parse(self, row: Any) -> Any:
        """Returns the row's value, or raises ValueError if the row is malformed."""

    @abstractmethod
    def locate(self, row: Any) -> str:
        """Says where the row is, for an error message. This may be slow."""

    @abstractmethod
    def identity(self) -> str:
        """Returns a string that identifies the data, which is saved in the job's state."""

    @abstractmethod
    def difference(self, identity: str) -> str | None:
        """Says how this data differs from the data that had `identity`, or returns None if they are the same."""

    def digest(self) -> DataDigest:
        """Summarizes the data for the driver, which rejects a worker whose digest differs. By default none does."""
        return DataDigest(exact="", sums=())
