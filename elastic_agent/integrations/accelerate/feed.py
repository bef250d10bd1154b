"""Deals a training loader's samples to the ranks, so that a step holds the same ones at any world size."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, RandomSampler, SequentialSampler

from elastic_agent.integrations import batches
from elastic_agent.integrations.accelerate import seeding
from elastic_agent.protocol.batches import BatchPlan
from elastic_agent.protocol.errors import UsageError
from elastic_agent.protocol.frozen import Frozen
from elastic_agent.training import seeds

_LOADER_OPTIONS = (
    "num_workers",
    "prefetch_factor",
    "persistent_workers",
    "multiprocessing_context",
    "worker_init_fn",
    "timeout",
)


class Terms(Frozen):
    """What the first generation trained with, which later ones hold on to.

    A position in an epoch counts rounds. A round is one batch on each of these `workers`, or a step at the exact level.
    """

    workers: int
    accumulation: int
    batch_size: int | None
    seed: int
    samples: int | None
    global_batch: int | None


@dataclass(frozen=True)
class Part:
    """A rank's micro-batch, but for its samples."""

    weight: float  # Its share of the step's samples, and 0 for padding.
    last: bool  # Of its step.
    rounds: int  # In its step.


def obstacle(loader: Any) -> str | None:
    """Why the loader's samples cannot be dealt, as a whole error message."""
    if loader.batch_sampler is None:
        return "The training loader has batch_size=None, so it cannot be shared out. Give it a batch size."
    for sampler in (loader.sampler, loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None)):
        if hasattr(sampler, "num_replicas") or hasattr(sampler, "dp_size"):
            return f"{type(sampler).__name__} depends on the world size. Use a sampler over the whole dataset."
    if not batches.wanted:
        return None
    if isinstance(loader.dataset, IterableDataset):
        return "An IterableDataset cannot be exact. Use a map-style dataset, or remove elastic_agent.exact()."
    sampler = loader.sampler if loader.batch_size else loader.batch_sampler
    plain = type(sampler) in (SequentialSampler, RandomSampler) and not getattr(sampler, "replacement", False)
    if not plain or len(sampler) != len(loader.dataset):
        return (
            f"The order of this {type(sampler).__name__} cannot be exact. "
            "Use a batch size with plain shuffling or none, or remove elastic_agent.exact()."
        )
    return None


def settle(loader: Any, accelerator: Any, accumulation: int, held: dict[str, Any] | None) -> Terms:
    """The terms from a save, else this generation's."""
    exact, sized = batches.wanted, hasattr(loader.dataset, "__len__")
    terms = Terms(
        workers=1 if exact else accelerator.num_processes,
        accumulation=1 if exact else accumulation,
        batch_size=loader.batch_size,
        seed=exact.seed if exact else _seed(loader, accelerator),
        samples=len(loader.dataset) if sized else None,
        global_batch=exact.global_batch if exact else None,
    )
    for name in ("samples", "global_batch", *(["seed"] if exact else [])):
        if held and held[name] != getattr(terms, name):
            raise UsageError(
                f"The job was saved with {name}={held[name]}, and now has {getattr(terms, name)}. "
                "Change that back, or submit under a new --name."
            )
    return Terms(**held) if held else terms


def _seed(loader: Any, accelerator: Any) -> int:
    chosen, generator = accelerator.dataloader_config.data_seed, getattr(loader.sampler, "generator", None)
    return int((generator or torch.default_generator).initial_seed() if chosen is None else chosen) % 2**62


def in_order(loader: Any) -> bool:
    return bool(loader.batch_size) and type(loader.sampler) is SequentialSampler


class Feed:
    """With `whole`, each step is one round, and a rank gets its share as one batch however large that is."""

    def __init__(self, loader: Any, terms: Terms, rank: int, world_size: int, whole: bool = False) -> None:
        self.dataset, self._loader, self.terms = loader.dataset, loader, terms
        self._rank, self._world_size, self._whole = rank, world_size, whole
        self.stride = 1 if whole else terms.accumulation
        self._drop_last = getattr(loader.batch_sampler, "drop_last", False)
        self._exact: batches.RankBatches | None = None
        if terms.global_batch:
            plan = BatchPlan(
                samples=len(self.dataset),
                global_batch=terms.global_batch,
                micro_batch=loader.batch_size,
                shuffle=isinstance(loader.sampler, RandomSampler),
                seed=terms.seed,
            )
            self._exact = batches.RankBatches(plan, rank, world_size)
        self.per_step = self._slots(self.stride)
        options = {name: getattr(loader, name) for name in _LOADER_OPTIONS}
        self._streams = isinstance(self.dataset, IterableDataset)
        self._indices: list[list[int]] = []
        if self._streams:
            options |= {"batch_size": terms.batch_size, "drop_last": self._drop_last, "collate_fn": list}
            # Readers that outlived an epoch would draw other numbers than those started after a restart.
            options["persistent_workers"] = False
            options["worker_init_fn"] = functools.partial(seeding.start_reader, loader.worker_init_fn)
        else:
            options |= {"batch_sampler": self._indices, "pin_memory": loader.pin_memory}
            options["collate_fn"] = loader.collate_fn
        self._reader = DataLoader(self.dataset, **options)

    def agree_on_seed(self) -> None:
        """Collective, if the loader shuffles. Scripts may seed each rank differently, or not at all."""
        if self._world_size > 1 and not in_order(self._loader):
            terms = [self.terms]
            dist.broadcast_object_list(terms)
            self.terms = terms[0]

    def rounds(self) -> int:
        """In an epoch. Raises TypeError for a stream of unknown length, as `len` does."""
        whole = math.floor if self._drop_last else math.ceil
        if self.terms.global_batch:
            return whole(len(self.dataset) / self.terms.global_batch)
        return whole(len(self._reader if self._streams else self._sampler()) / self.terms.workers)

    def __len__(self) -> int:
        """This rank's micro-batches in an epoch."""
        steps, rest = divmod(self.rounds(), self.stride)
        return steps * self.per_step + (self._slots(rest) if rest else 0)

    def epoch(self, number: int, done: int) -> Iterator[tuple[Any, Part]]:
        """This rank's micro-batches after the first `done` rounds."""
        sampler = self._loader.batch_sampler
        for source in (self.dataset, self._loader.sampler, sampler, getattr(sampler, "sampler", None)):
            if source is not None and hasattr(source, "set_epoch"):
                source.set_epoch(number)
        if self._streams:
            # Every rank reads all of it, so one that shuffles must do so alike on each, and again after a restart.
            stream = seeding.read_seeded(self._reader, seeds.derive(self.terms.seed, "stream", number))
            for samples, part in self._deal(stream, done):
                yield self._loader.collate_fn(samples), part
            return
        dealt = list(self._deal_exactly(self._exact, number, done) if self._exact else self._deal_indices(number, done))
        self._indices[:] = [indices for indices, _ in dealt]
        yield from zip(self._reader, (part for _, part in dealt), strict=True)

    def _sampler(self) -> Any:
        if self.terms.batch_size:
            return BatchSampler(self._loader.sampler, self.terms.batch_size, self._drop_last)
        return self._loader.batch_sampler

    def _slots(self, rounds: int) -> int:
        """The micro-batches that each rank needs for so many rounds, none larger than the script's."""
        if self._exact or self._whole:
            return self._exact.per_step if self._exact else 1
        samples = rounds * self.terms.workers * (self.terms.batch_size or 1)
        return math.ceil(samples / (self._world_size * int(self._loader.batch_size or 1)))

    def _deal_exactly(self, exact: batches.RankBatches, epoch: int, done: int) -> Iterator[tuple[list[int], Part]]:
        exact.set_epoch(epoch)
        for number, indices in itertools.islice(enumerate(exact), done * self.per_step, len(self)):
            yield indices, Part(exact.weight(number), (number + 1) % self.per_step == 0, 1)

    def _deal_indices(self, epoch: int, done: int) -> Iterator[tuple[list[int], Part]]:
        # As Accelerate's seedable sampler has it, so that an undisturbed Trainer keeps its usual order.
        seed, sampler = self.terms.seed + epoch, self._sampler()
        for source in (sampler, getattr(sampler, "sampler", None)):
            if source is not None and hasattr(source, "generator"):
                source.generator = torch.Generator().manual_seed(seed)
        with seeding.seeded(seed):
            order = list(sampler)
        return self._deal(order, done)

    def _deal(self, source: Iterable[list[Any]], done: int) -> Iterator[tuple[list[Any], Part]]:
        rounds = itertools.islice(self._rounds(iter(source)), done, None)
        while step := list(itertools.islice(rounds, self.stride)):
            pieces, slots = [batch for batches in step for batch in batches], self._slots(len(step))
            sizes, total = [len(piece) for piece in pieces], sum(map(len, pieces))
            as_before = self._world_size == self.terms.workers or not self.terms.batch_size
            if not as_before or len(pieces) != slots * self._world_size:
                # Equal sizes, since scripts gather their batches' tensors. Samples are repeated to fill up.
                size = math.ceil(total / (slots * self._world_size))
                samples = itertools.cycle([sample for piece in pieces for sample in piece])
                pieces = [list(itertools.islice(samples, size)) for _ in range(slots * self._world_size)]
                sizes = [min(size, max(0, total - size * number)) for number in range(len(pieces))]
            for slot in range(slots):
                number = slot * self._world_size + self._rank
                yield pieces[number], Part(sizes[number] / total, slot == slots - 1, len(step))

    def _rounds(self, source: Iterator[list[Any]]) -> Iterator[list[list[Any]]]:
        """Like Accelerate, fills up the last round of several workers from the start of the epoch."""
        workers, size = self.terms.workers, self.terms.batch_size
        first: list[list[Any]] = []
        while group := list(itertools.islice(source, workers)):
            first = first or group
            if self._drop_last and len(group) < workers:
                return
            if workers > 1 and size:
                samples = itertools.chain(*group, itertools.cycle(itertools.chain(*first)))
                yield [list(itertools.islice(samples, size)) for _ in range(workers)]
            else:
                yield list(itertools.islice(itertools.chain(group, itertools.cycle(first)), workers))
