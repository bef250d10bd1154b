"""How a job cuts its data into steps and micro-batches."""

from __future__ import annotations

import math

from elastic_agent.protocol.base import Frozen


class BatchPlan(Frozen):
    """Everything that decides which samples a step trains on. It never changes during a job."""

    samples: int  # 0 for a stream, whose length is not known.
    global_batch: int
    micro_batch: int
    shuffle: bool
    seed: int
    stream: str = ""  # The stream's kind, and the options that decide its order.

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.samples / self.global_batch)

    @property
    def most_micro_batches(self) -> int:
        return math.ceil(min(self.global_batch, self.samples or self.global_batch) / self.micro_batch)

    def micro_batches(self, step: int) -> list[range]:
        """The step's micro-batches, as positions in the epoch's order."""
        start = step % self.steps_per_epoch * self.global_batch
        end = min(start + self.global_batch, self.samples)
        return [range(at, min(at + self.micro_batch, end)) for at in range(start, end, self.micro_batch)]

    def difference(self, other: BatchPlan) -> str | None:
        if self.stream != other.stream:
            return f"the data is {self.stream or 'a map-style dataset'}, not {other.stream or 'a map-style dataset'}"
        names = {"samples": "the dataset's length"}
        for field, mine in self:
            if mine != (theirs := getattr(other, field)):
                return f"{names.get(field, field)} is {mine}, not {theirs}"
        return None


def share(count: int, rank: int, world_size: int) -> range:
    """A rank's part of `count` items. Parts are consecutive, so rank order is item order."""
    size, larger = divmod(count, world_size)
    start = rank * size + min(rank, larger)
    return range(start, start + size + (rank < larger))


class DataDigest(Frozen):
    """A summary of a few samples, to tell whether two nodes have the same data.

    Floats are compared loosely, since processors round differently.
    """

    exact: str
    sums: tuple[float, ...]

    def matches(self, other: DataDigest) -> bool:
        return (
            self.exact == other.exact
            and len(self.sums) == len(other.sums)
            and all(math.isclose(a, b, rel_tol=1e-4, abs_tol=1e-6) for a, b in zip(self.sums, other.sums, strict=True))
        )
