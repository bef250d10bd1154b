"""What the loader needs of a job's data, whether that is indexed or streamed."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from elastic_agent.protocol.batches import BatchPlan, DataDigest
from elastic_agent.protocol.errors import UsageError

Collate = Callable[[list[Any]], Any]


class Outline(NamedTuple):
    epoch: int
    micro_batches: list[range]  # Positions that `Feed.keys` understands.


@dataclass(frozen=True)
class Unusable:
    """Handed back and not raised, since `DataLoader` would bury the message in a traceback."""

    keys: list[Any]
    cause: str


class Feed(ABC):
    """Everything goes by the step's index, so a step that is done again gets the same samples."""

    plan: BatchPlan
    total: int | None  # None if only the end of the data will tell.
    dataset: Any = None  # The script's own, if it is map-style.
    start_method: str | None = None  # Of the loading processes.

    @abstractmethod
    def over(self, step: int) -> bool:
        """Whether the job ends before this step."""

    @abstractmethod
    def outline(self, step: int) -> Outline: ...

    @abstractmethod
    def keys(self, step: int, positions: range) -> list[Any]:
        """Cheap stand-ins for samples, which can be sent to a loading process."""

    @abstractmethod
    def fetch(self, keys: list[Any], collate: Collate) -> Any:
        """A micro-batch, or `Unusable`. This is the costly part, and may run in a loading process."""

    @abstractmethod
    def digest(self) -> DataDigest | None:
        """For the driver to compare. None if the samples are not even the same when read twice."""

    @abstractmethod
    def state(self, step: int) -> dict[str, Any]:
        """What another process needs in order to go on with this step."""

    @abstractmethod
    def load(self, state: dict[str, Any], step: int) -> None: ...

    def survey(self) -> None:  # noqa: B027
        """Compares many more samples than `digest` with the loaded state, if any, and adds them to the state."""

    def mark(self, step: int) -> float:
        """Nearly equal on ranks that are about to take the same samples."""
        return 0.0

    def explain(self, unusable: Unusable) -> UsageError:
        return UsageError(unusable.cause)

    def forget_before(self, step: int) -> None:  # noqa: B027
        """Earlier steps will not be asked for again."""

    def close(self) -> None:  # noqa: B027
        """Ends any process of its own."""


def marks_match(one: float, other: float) -> bool:
    return abs(one - other) < 1e-4


def check_marks(marks: list[float], step: int) -> None:
    if odd := [rank for rank, mark in enumerate(marks) if not marks_match(mark, marks[0])]:
        raise UsageError(
            f"Ranks 0 and {odd[0]} read different rows for step {step}. Every worker must be given the whole "
            "stream, in the same order: job.steps() divides it among them. Remove any split by rank or node, such as "
            "split_dataset_by_node(), and give a WebDataset nodesplitter=None."
        )
