"""Keeps a job alive through an outage of the storage that holds its stream."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from elastic_agent import retries, waits
from elastic_agent.protocol.errors import StorageError

T = TypeVar("T")


@dataclass(frozen=True)
class OutagePolicy:
    """Retries reads that raise StorageError for up to `seconds`, and calls `warn` at the first failure."""

    warn: Callable[[str], None]
    seconds: float

    def persist(self, action: Callable[[], T]) -> T:
        deadline = None

        def failed(error: StorageError) -> None:
            nonlocal deadline
            if deadline is None:
                deadline = time.monotonic() + self.seconds
                self.warn(f"Reading the data failed, and will be retried: {error}.")
            if time.monotonic() > deadline:
                raise StorageError(f"Reading the data has been failing for {self.seconds:g} s: {error}.") from error

        return retries.retry(action, StorageError, failed, sleep=waits.declared("waiting")(time.sleep))
