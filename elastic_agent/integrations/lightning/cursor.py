"""How far an epoch has got, and how to go on from there at any world size."""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Iterator
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from elastic_agent.protocol.batches import BatchPlan
from elastic_agent.protocol.frozen import Frozen

# What Lightning splits any other sampler with.
_WRAPPER = "DistributedSamplerWrapper"


class Position(Frozen):
    """A place inside an epoch, between two steps."""

    steps: int
    # At the exact level.
    plan: BatchPlan | None = None
    # At the unchanged level. Batches are one rank's, and samples are all ranks'.
    batches: int = 0
    epoch_batches: int | None = None
    world_size: int = 1
    samples: int | None = None
    loader_states: list[Any] = []  # noqa: RUF012


class _Remainder:
    """Stands in for a sampler for the rest of one epoch."""

    def __init__(self, sampler: Any, indices: list[int]) -> None:
        self.sampler, self._indices = sampler, indices

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[int]:
        return iter(self._indices)


class Cursor:
    """At the unchanged level, for one epoch.

    A resumed epoch has at least one batch, and its batches are numbered so that it ends where Lightning expects.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._loaders = trainer.fit_loop._combined_loader
        self._batcher = _shared_batcher(self._loaders.flattened)
        self._first_batch = self._first_sample = self._skip = 0
        length = trainer.num_training_batches
        self._length: int | None = None if math.isinf(length) else length

    def position(self, steps: int) -> Position:
        batches, world_size = self._trainer.fit_loop.batch_idx + 1, self._trainer.world_size
        taken = (batches - self._first_batch) * world_size
        return Position(
            steps=steps,
            batches=batches,
            epoch_batches=self._length,
            world_size=world_size,
            samples=self._first_sample + taken * self._batcher.batch_size if self._batcher else None,
            loader_states=self._loaders._state_dicts(),
        )

    def seek(self, position: Position) -> int:
        """Before the loaders are iterated. Gives the number of the next batch."""
        if self._length and position.epoch_batches:
            batch = min(position.batches * self._length // position.epoch_batches, self._length - 1)
        else:
            batch = position.batches * position.world_size // self._trainer.world_size
        if position.loader_states:
            self._loaders._load_state_dicts(position.loader_states)
        elif self._batcher and position.samples is not None:
            batch = self._share_the_rest(position.samples, batch)
        else:
            self._skip = batch
        self._first_batch = batch
        return batch

    def catch_up(self, fetcher: Any) -> None:
        """Once they are iterated. Data with no order to index into is read again and thrown away."""
        for _ in range(self._skip):
            batch = next(fetcher)
            if fetcher.done:
                fetcher.batches.append(batch)
                fetcher.done = False
                break

    def close(self) -> None:
        if self._batcher and isinstance(self._batcher.sampler, _Remainder):
            self._batcher.sampler = self._batcher.sampler.sampler

    def _share_the_rest(self, done: int, batch: int) -> int:
        batcher, length = self._batcher, self._length
        assert length
        sampler, size = batcher.sampler, batcher.batch_size
        # Ranks take turns through one order, so whole steps have used a prefix of it.
        alone = copy.copy(sampler)
        alone.rank, alone.num_replicas = 0, 1
        alone.num_samples = alone.total_size = len(sampler.dataset)
        order = list(alone)
        each = math.ceil(max(len(order) - done, 0) / sampler.num_replicas)
        if length == len(batcher):  # Not cut short by limit_train_batches.
            left = each // size if batcher.drop_last else math.ceil(each / size)
            batch = length - min(max(left, 1), length)
        each = max(each, (length - batch - 1) * size + (size if batcher.drop_last else 1))
        # Padded from the start of the order, as DistributedSampler does.
        mine = itertools.islice(itertools.cycle(order), done + sampler.rank, None, sampler.num_replicas)
        batcher.sampler = _Remainder(sampler, list(itertools.islice(mine, each)))
        self._first_sample = done
        return batch


def _shared_batcher(loaders: list[Any]) -> Any:
    """The batch sampler of a lone DataLoader whose ranks share one order, if that is what the script has."""
    if len(loaders) != 1 or not isinstance(loaders[0], DataLoader):
        return None
    batcher = loaders[0].batch_sampler
    if type(batcher) is not BatchSampler:
        return None
    kind = type(batcher.sampler)
    return batcher if kind.__iter__ is DistributedSampler.__iter__ or kind.__name__ == _WRAPPER else None
