"""How a job cuts its data into steps and micro-batches."""

from __future__ import annotations

import math

from elastic_agent.protocol.base import Frozen


class BatchPlan(Frozen):
    """Everything that decides which samples a step trains on. It never changes during a loop."""

    samples: int  # 0 for a stream, whose length is not known.
    global_batch: int  # The largest one, if it `varies`.
    micro_batch: int
    shuffle: bool
    seed: int
    stream: str = ""  # The stream's kind, and the options that decide its order.
    drop_last: bool = False
    sampler: str = ""  # The name of its class.
    varies: bool = False  # The global batch is a function of the step's index.
    loop: int = 0  # How many loops the script has before this one,
    first_step: int = 0  # and how many steps they took.

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.samples / self.global_batch)

    @property
    def most_micro_batches(self) -> int:
        # A sampler may draw more samples than the dataset has.
        most = self.samples if self.samples and not self.sampler else self.global_batch
        return math.ceil(min(self.global_batch, most) / self.micro_batch)

    def micro_batches(self, step: int) -> list[range]:
        """The step's micro-batches, as positions in the epoch's order, if all steps but an epoch's last are full."""
        start = step % self.steps_per_epoch * self.global_batch
        return self.divide(range(start, min(start + self.global_batch, self.samples)))

    def divide(self, positions: range) -> list[range]:
        return [positions[at : at + self.micro_batch] for at in range(0, len(positions), self.micro_batch)]

    def difference(self, other: BatchPlan) -> str | None:
        if self.stream != other.stream:
            return f"the data is {self.stream or 'a map-style dataset'}, not {other.stream or 'a map-style dataset'}"
        names = {"samples": "the dataset's length"}
        if self.sampler != other.sampler:
            return f"the sampler is {self.sampler or 'none'}, not {other.sampler or 'none'}"
        if self.varies != other.varies:
            kinds = ["a number", "a function"]
            return f"global_batch is {kinds[self.varies]}, not {kinds[other.varies]}"
        for field, mine in self:
            # A longer job may reach a larger batch.
            if mine != (theirs := getattr(other, field)) and not (self.varies and field == "global_batch"):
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
