"""The interface through which the loader gets a job's data, whether the data is indexed or streamed."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from elastic_agent.protocol.batches import BatchPlan, DataDigest
from elastic_agent.protocol.errors import UsageError

Collate = Callable[[list[Any]], Any]


class Outline(NamedTuple):
    """The epoch of one step, and how its samples are divided into micro-batches."""

    epoch: int
    micro_batches: list[range]  # The positions of each one's samples, to pass to `Feed.keys`.


@dataclass(frozen=True)
class Unusable:
    """Names samples that could not be loaded. It is returned, since `DataLoader` buries an exception in a traceback."""

    keys: list[Any]
    cause: str


class Feed(ABC):
    """A job's data, addressed by the step's index, so that a step that is redone gets the same samples."""

    plan: BatchPlan
    total: int | None  # The job's steps at the loop's end, or None if only the end of the data will tell.
    dataset: Any = None  # The script's dataset, if it is map-style.
    start_method: Any = None  # The multiprocessing start method or context that the loading processes need.

    @abstractmethod
    def ends_before(self, step: int) -> bool:
        """Whether the loop ends before this step."""

    @abstractmethod
    def begins_epoch(self, step: int) -> bool:
        """Whether this step, if it were taken, would be the first of an epoch."""

    @abstractmethod
    def outline(self, step: int) -> Outline: ...

    @abstractmethod
    def keys(self, step: int, positions: range) -> list[Any]:
        """Returns cheap stand-ins for the samples at these positions, which can be sent to a loading process."""

    @abstractmethod
    def fetch(self, keys: list[Any], collate: Collate) -> Any:
        """Loads a micro-batch, or returns `Unusable`. This is the costly part, and may run in a loading process."""

    @abstractmethod
    def digest(self) -> DataDigest | None:
        """Summarizes the data, for the driver to compare between workers. None if two reads give different samples."""

    @abstractmethod
    def state(self, step: int) -> dict[str, Any]:
        """Returns what another process must pass to `load` in order to continue from this step."""

    @abstractmethod
    def load(self, state: dict[str, Any], step: int) -> None: ...

    def epochs_drawn(self, step: int) -> dict[int, int]:
        """Maps the checksum of a sampler's first order to the epochs of it that the job has begun before this step."""
        return {}

    def begin_at(self, step: int) -> None:  # noqa: B027
        """Takes the place of `load` if the earlier steps had other data. A feed that can seek has nothing to do."""

    def compare_samples(self) -> None:  # noqa: B027
        """Reads many more samples than `digest`, raises if they differ from the loaded state's, and records them."""

    def mark(self, step: int) -> float:
        """Returns a number that is nearly equal on ranks that are about to take the same samples in this step."""
        return 0.0

    def explain(self, unusable: Unusable) -> UsageError:
        """Returns the error that tells the user which samples are unusable, and why."""
        return UsageError(unusable.cause)

    def forget_before(self, step: int) -> None:  # noqa: B027
        """Frees what is cached for earlier steps, which will not be asked for again."""

    def close(self) -> None:  # noqa: B027
        """Ends any process that the feed has started."""


def marks_match(one: float, other: float) -> bool:
    return abs(one - other) < 1e-4


def check_marks(marks: list[float], step: int) -> None:
    if odd := [rank for rank, mark in enumerate(marks) if not marks_match(mark, marks[0])]:
        raise UsageError(
            f"Ranks 0 and {odd[0]} read different rows for step {step}. Every worker must be given the whole "
            "stream or sampler, in the same order: job.steps() divides it among them. Remove any split by rank or "
            "node, such as split_dataset_by_node(), and give a WebDataset nodesplitter=None."
        )
