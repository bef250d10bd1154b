"""Keeps the first generation's global batch at any world size.

Lightning's loop always runs the batches that it ran at first, so its counters, limits and hooks never notice a resize.
What changes is how many pieces of each global batch a rank works through.
"""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, get_worker_info

from elastic_agent.data import generators, seeds
from elastic_agent.integrations import batches


@dataclass
class Terms:
    """The settings of the job's first generation, which later ones keep. Lists have an entry for each loader."""

    workers: int
    accumulation: int
    batch_sizes: list[int] = field(default_factory=list)
    lengths: list[int | None] = field(default_factory=list)  # The number of samples, if the loader is dealt.
    digests: list[str | None] = field(default_factory=list)
    shared: bool = False  # All workers read the same batches.
    gathers: bool = False  # A step looks at the other workers' batches.
    updates: bool = False  # `training_step` itself changes parameters, such as those of a momentum encoder.
    mean: bool = True  # Every loss that was looked at was a mean over samples.
    # Checksums of the set-up's schedules, and the world size that it saw. See `FitSettings.suited_size`.
    schedules: dict[str, int] = field(default_factory=dict)


class BatchPart(NamedTuple):
    """One piece of a global batch. Its loss is multiplied by `weight` before DDP averages, and padding has 0."""

    batch: Any
    weight: float
    seed: int | None = None


class Place(NamedTuple):
    rank: int
    world_size: int


# The places that this process has had. A sampler that was made for one of them is meant to follow the rank.
places: set[Place] = set()


class _Indices(list[int]):
    """A batch's indices. They seed the loader's process that reads them, so augmentation depends only on position."""

    seed = 0

    def __iter__(self) -> Iterator[int]:
        if get_worker_info():
            seeds.seed_host(self.seed)
        return super().__iter__()


class Dealer:
    """A batch sampler that cuts each global batch into `pieces`, and gives `slots` of them to each rank."""

    slots: int

    def __init__(self, batcher: Any, samples: int, global_batch: int) -> None:
        self.sampler, self.batch_size, self.drop_last = batcher.sampler, batcher.batch_size, batcher.drop_last
        self._samples, self._global_batch = samples, global_batch
        self.first = self.epoch = 0

    def move(self, place: Place, pieces: int) -> None:
        (self._rank, self._world_size), self._pieces = place, pieces
        self.slots = math.ceil(pieces / place.world_size)

    def __len__(self) -> int:
        return (math.floor if self.drop_last else math.ceil)(self._samples / self._global_batch)

    def __iter__(self) -> Iterator[list[int]]:
        order, first, self.first = self._order(), self.first, 0
        for number, slot in itertools.product(range(first, len(self)), range(self.slots)):
            # A rank with nothing left runs the first piece again, since every rank must join the same collectives.
            positions = self._positions(number, slot) or self._cut(number, 0)
            indices = _Indices(order[at % len(order)] for at in positions)
            indices.seed = seeds.derive(getattr(self.sampler, "seed", 0), "samples", self.epoch, positions.start)
            yield indices

    def piece(self, batch: Any, number: int, slot: int) -> BatchPart:
        return BatchPart(batch, len(self._positions(number, slot)) * self._world_size / len(self._batch(number)))

    def _positions(self, number: int, slot: int) -> range:
        piece = slot * self._world_size + self._rank
        return self._cut(number, piece) if piece < self._pieces else range(0)

    def _batch(self, number: int) -> range:
        return range(self._samples)[number * self._global_batch : (number + 1) * self._global_batch]

    def _cut(self, number: int, piece: int) -> range:
        """Returns a piece's positions. The pieces are interleaved, as the ranks of a DistributedSampler are."""
        return self._batch(number)[piece :: self._pieces]

    def _order(self) -> Any:
        alone = copy.copy(self.sampler)
        alone.rank, alone.num_replicas = 0, 1
        alone.num_samples = alone.total_size = len(alone.dataset)
        return list(alone)


def can_deal(loader: Any, world_size: int) -> bool:
    """Returns whether all ranks share one order of samples, which can then be cut anew."""
    if not isinstance(loader, DataLoader) or type(loader).__iter__ is not DataLoader.__iter__ or not loader.in_order:
        return False
    sampler: Any = loader.batch_sampler.sampler if type(loader.batch_sampler) is BatchSampler else None
    kind = type(sampler)
    plain = getattr(kind, "__iter__", None) is DistributedSampler.__iter__
    return (plain or kind.__name__ == "DistributedSamplerWrapper") and (
        sampler.num_replicas == world_size or (sampler.rank, sampler.num_replicas) in places
    )


def move_sampler(sampler: Any, place: Place) -> None:
    """Makes a DistributedSampler what it would be if it had been made at this place."""
    sampler.rank, sampler.num_replicas = place
    sampler.num_samples = (math.floor if sampler.drop_last else math.ceil)(len(sampler.dataset) / place.world_size)
    sampler.total_size = sampler.num_samples * place.world_size


def with_batches(loader: Any, batch_sampler: Any) -> Any:
    """Returns a copy of the loader, since making one needs no knowledge of a subclass's arguments."""
    loader = copy.copy(loader)
    vars(loader).update(batch_sampler=batch_sampler, _iterator=None)
    return loader


def dealers(loaders: list[Any], workers: int, batch_sizes: list[int]) -> list[Dealer]:
    made = []
    for loader, size in zip(loaders, batch_sizes, strict=True):
        sampler = loader.batch_sampler.sampler
        each = (math.floor if sampler.drop_last else math.ceil)(len(sampler.dataset) / workers)
        made.append(Dealer(loader.batch_sampler, each * workers, size * workers))
    return made


def batch_size(loader: Any) -> int:
    return getattr(getattr(loader, "batch_sampler", None), "batch_size", None) or getattr(loader, "batch_size", 1) or 1


class Rounds:
    """Stands between Lightning's fetcher and the training loaders.

    A round is this rank's pieces of one global batch. The fetcher gets the first piece, and the strategy runs the rest.
    With no `dealers`, the loaders split their data themselves, and a round is one batch.
    """

    def __init__(self, trainer: Any, loaders: Any, dealers: list[Dealer], workers: int, least: float) -> None:
        self._trainer, self._loaders, self.dealers, self._workers = trainer, loaders, dealers, workers
        # A global batch is cut into at least this many pieces, or they would exceed the script's batch size.
        self.least = least
        self.move(Place(trainer.global_rank, trainer.world_size))
        # Maps a round's number to its pieces and the loaders' states after it. The fetcher may read one round ahead.
        self.read: dict[int, tuple[list[BatchPart], list[Any]]] = {}
        self.mark = ""  # A summary of the first batch, which shows whether all ranks read the same samples.
        self._resumed: tuple[int, list[Any], Any, Any] = (0, [], None, None)

    def move(self, place: Place) -> None:
        """Deals the next iteration, in the first generation's batches unless those are too few or too large."""
        self.place, size = place, place.world_size
        if batches.wanted:
            pieces = int(self.least)
        elif not self._trainer.lightning_module.automatic_optimization:
            pieces = size  # A module that optimizes by hand takes its step within one call.
        elif self.least > self._workers or size > self._workers:
            pieces = size * math.ceil(self.least / size)
        else:
            pieces = self._workers
        for dealer in self.dealers:
            dealer.move(place, pieces)

    def seek(self, number: int, states: list[Any], random_at_start: Any, random_now: Any) -> None:
        """Makes the next iteration begin at the round of this number."""
        self._resumed = number, states, random_at_start, random_now

    def __len__(self) -> int:
        return len(self._loaders)

    def reset(self) -> None:
        self._loaders.reset()

    def __iter__(self) -> Iterator[Any]:
        (first, states, at_start, now), self._resumed = self._resumed, (0, [], None, None)
        for dealer in self.dealers:
            dealer.first, dealer.epoch = first % max(len(dealer), 1), self._trainer.current_epoch
        self._loaders._load_state_dicts(states)
        # A loader may draw its order from the global generators.
        generators.set_state(at_start)
        self.random_at_start = generators.get_state()
        loaders = iter(self._loaders)
        source = (next_batch[0] for next_batch in iter(lambda: next(loaders, None), None))
        rest = batches.replayed(source, 0 if self.dealers or states else first)
        generators.set_state(now)
        self._iterator = self._rounds(rest, first)
        return self

    def __next__(self) -> Any:
        return next(self._iterator)

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the generator, which cannot be pickled. A loader's processes may get a copy of the Trainer."""
        return vars(self) | {"_iterator": None, "read": {}}

    def _rounds(self, source: Iterator[Any], first: int) -> Iterator[Any]:
        longest = max(self.dealers, key=len, default=None)
        for number in itertools.count(first):
            if not (loaded := list(itertools.islice(source, longest.slots if longest else 1))):
                return
            if not (self.mark or longest):
                self.mark = repr(apply_to_collection(loaded[0], torch.Tensor, lambda each: each.double().sum().item()))
            pieces = [
                BatchPart(batch, 1) if longest is None else longest.piece(batch, number, slot)
                for slot, batch in enumerate(loaded)
            ]
            self.read = {at: each for at, each in self.read.items() if at == number - 1}
            self.read[number] = pieces, copy.deepcopy(self._loaders._state_dicts())
            yield loaded[0], number, 0
