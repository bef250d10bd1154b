"""Deals a training loader's samples to the ranks, so that a step holds the same ones at any world size."""

from __future__ import annotations

import functools
import itertools
import math
import zlib
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import BatchSampler, DataLoader, Dataset, IterableDataset, RandomSampler, SequentialSampler

from elastic_agent.data import seeds
from elastic_agent.integrations import batches
from elastic_agent.integrations.accelerate import schedules, seeding, training_state
from elastic_agent.protocol.base import Frozen
from elastic_agent.protocol.batches import BatchPlan, share
from elastic_agent.protocol.errors import UsageError
from elastic_agent.recovery import restart_client

_LOADER_OPTIONS = (
    "num_workers",
    "prefetch_factor",
    "persistent_workers",
    "multiprocessing_context",
    "worker_init_fn",
    "timeout",
)
# These samplers choose each sample on its own, so their batches may be cut anew.
_UNGROUPED = {"SequentialSampler", "RandomSampler", "WeightedRandomSampler", "SubsetRandomSampler"}


class BatchTerms(Frozen):
    """The batch settings of the job's first generation, which all later generations keep.

    A position in an epoch counts rounds. A round is one batch on each of these `workers`, or a step at the exact level.
    """

    workers: int
    accumulation: int
    batch_size: int | None
    seed: int
    samples: int | None
    global_batch: int | None
    order: int | None = None  # A checksum of the first epoch's order, if the sampler is not one of torch's.


@dataclass(frozen=True)
class Part:
    """The place of one of a rank's micro-batches in its step."""

    weight: float  # The micro-batch's share of the step's samples, or 0 for padding.
    last: bool  # Whether the step ends with this micro-batch.
    rounds: int  # How many rounds the step has.


def obstacle(loader: Any) -> str | None:
    """Returns an error message that says why the loader's samples cannot be dealt, or None if they can."""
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


def settle(loader: Any, accelerator: Any, accumulation: int, saved: dict[str, Any]) -> BatchTerms:
    """Returns the saved terms, and refuses a script that no longer fits them. With none, returns this generation's."""
    exact, sized = batches.wanted, hasattr(loader.dataset, "__len__")
    terms = BatchTerms(
        workers=1 if exact else accelerator.num_processes,
        accumulation=1 if exact else accumulation,
        batch_size=loader.batch_size,
        seed=exact.seed if exact else _seed(loader, accelerator),
        samples=len(loader.dataset) if sized else None,
        global_batch=exact.global_batch if exact else None,
    )
    if not saved:
        return terms
    held, typed = BatchTerms(**saved["terms"]), training_state.new_arguments(saved)
    names = ["samples", "global_batch"]
    # People choose small seeds. A large one comes from the clock or from us.
    if exact or (typed is not None and not in_order(loader) and max(held.seed, terms.seed) < 2**20):
        names += ["seed"] if accelerator.is_main_process else []
    pairs = {name: (getattr(held, name), getattr(terms, name)) for name in names}
    before, now = (each.accumulation * (each.batch_size or 1) for each in (held, terms))
    if not (exact or typed is None or schedules.derived(before, now, terms.workers / held.workers, ())):
        pairs["batch size * accumulation"] = before, now
    for name, (before, now) in pairs.items():
        if before != now:
            raise UsageError(
                f"The job was saved with {name}={before}, and now has {now}. "
                "Change that back, or submit under a new --name."
            )
    return held


def _seed(loader: Any, accelerator: Any) -> int:
    chosen, generator = accelerator.dataloader_config.data_seed, getattr(loader.sampler, "generator", None)
    return int((generator or torch.default_generator).initial_seed() if chosen is None else chosen) % 2**62


def in_order(loader: Any) -> bool:
    return bool(loader.batch_size) and type(loader.sampler) is SequentialSampler


class _Batches(Dataset[Any]):
    """Loads each batch under its own seed, so that augmentation and masking do not depend on what ran before."""

    def __init__(self, loader: Any) -> None:
        self._dataset, self._collate, self._start = loader.dataset, loader.collate_fn, loader.worker_init_fn

    def __getitem__(self, order: tuple[int, list[int]]) -> Any:
        with seeding.seeded(order[0]):
            together = getattr(self._dataset, "__getitems__", None)
            return self._collate(together(order[1]) if together else [self._dataset[index] for index in order[1]])

    def start_reader(self, number: int) -> None:
        # The script's own function expects to find its dataset there.
        object.__setattr__(torch.utils.data.get_worker_info(), "dataset", self._dataset)
        if self._start:
            self._start(number)


def _unchanged(batch: Any) -> Any:
    return batch


def set_epoch(loader: Any, number: int) -> None:
    sampler = loader.batch_sampler
    inner = getattr(sampler, "sampler", None), getattr(sampler, "batch_sampler", None)
    for source in (loader, loader.dataset, loader.sampler, sampler, *inner):
        if source is not None and hasattr(source, "set_epoch"):
            source.set_epoch(number)


class BatchFeed:
    """Yields one rank's micro-batches. With `whole`, a step is one round, and the rank's share is a single batch."""

    def __init__(self, loader: Any, terms: BatchTerms, rank: int, world_size: int, whole: bool = False) -> None:
        self.dataset, self.loader, self.terms = loader.dataset, loader, terms
        self._rank, self._world_size, self._whole = rank, world_size, whole
        self.stride = 1 if whole else terms.accumulation
        self._drop_last = getattr(loader.batch_sampler, "drop_last", False)
        exact, shuffle = batches.wanted, isinstance(loader.sampler, RandomSampler)
        self._plan = exact and exact.plan(len(self.dataset), loader.batch_size, shuffle)
        self._streams = isinstance(self.dataset, IterableDataset)
        # Any other sampler may have chosen a batch's samples to go together.
        self._grouped = not (self._streams or (loader.batch_size and type(loader.sampler).__name__ in _UNGROUPED))
        self.per_step = self._slots(self.stride)
        options = {name: getattr(loader, name) for name in _LOADER_OPTIONS}
        self._indices: list[tuple[int, list[int]]] = []
        # A stream's epoch with its rounds to come, how many have been read, and the last of those.
        self._stream: tuple[int, Iterator[list[list[Any]]]] | None = None
        self._read, self._recent = 0, deque[list[list[Any]]](maxlen=self.stride)
        self._listed: tuple[int, list[list[int]]] = (-1, [])
        if self._streams:
            options |= {"batch_size": terms.batch_size, "drop_last": self._drop_last, "collate_fn": list}
            # Readers that outlived an epoch would draw other numbers than those started after a restart.
            options["persistent_workers"] = False
            options["worker_init_fn"] = functools.partial(seeding.start_reader, loader.worker_init_fn)
            self._reader = DataLoader(self.dataset, **options)
        else:
            source = _Batches(loader)
            options |= {"sampler": self._indices, "batch_size": None, "collate_fn": _unchanged}
            options |= {"worker_init_fn": source.start_reader, "pin_memory": loader.pin_memory}
            self._reader = DataLoader(source, generator=torch.Generator(), **options)

    def move(self, rank: int, world_size: int) -> None:
        """Deals for another rank or world size from the next call of `epoch` on."""
        self._rank, self._world_size = rank, world_size
        self.per_step = self._slots(self.stride)

    def agree_on_order(self) -> None:
        """Collective, if the loader shuffles. Takes rank 0's seed, since a script may seed each rank differently."""
        if self._world_size > 1 and not in_order(self.loader):
            terms = [self.terms]
            dist.broadcast_object_list(terms)
            self.terms = terms[0]
        if self._grouped and not self._plan:
            job, workers = restart_client.current(), self.terms.workers
            order = zlib.crc32(repr(self._order(0)).encode())
            if job and (job.joining or self._world_size != workers) and self.terms.order not in (None, order):
                job.only_at([workers], "the order of the training loader's sampler depends on the world size")
            self.terms = self.terms.model_copy(update={"order": self.terms.order or order})

    def rounds(self) -> int:
        """Returns the number of rounds in an epoch. Like `len`, it raises TypeError for a stream of unknown length."""
        whole = math.floor if self._drop_last else math.ceil
        if self.terms.global_batch:
            return whole(len(self.dataset) / self.terms.global_batch)
        return whole(len(self._reader if self._streams else self._sampler()) / self.terms.workers)

    def __len__(self) -> int:
        """Returns the number of this rank's micro-batches in an epoch."""
        steps, rest = divmod(self.rounds(), self.stride)
        return steps * self.per_step + (self._slots(rest) if rest else 0)

    def epoch(self, number: int, done: int) -> Iterator[tuple[Any, Part]]:
        """Yields this rank's micro-batches after the first `done` rounds."""
        set_epoch(self.loader, number)
        # Ranks that read in order have not agreed on a seed.
        common = 0 if self.terms.workers > 1 and in_order(self.loader) else self.terms.seed
        places = (divmod(at, self.per_step) for at in itertools.count(-(-done // self.stride) * self.per_step))
        own = (seeds.derive(common, number, *place, self._rank) for place in places)
        if self._streams:
            for samples, part in self._deal(self._streamed(number, done)):
                with seeding.seeded(next(own)):
                    batch = self.loader.collate_fn(samples)
                yield batch, part
            return
        if self._plan:
            dealt = list(self._deal_exactly(self._plan, number, done))
        else:
            dealt = list(self._deal(itertools.islice(self._rounds(iter(self._order(number))), done, None)))
        self._indices[:] = [(next(own), indices) for indices, _ in dealt]
        yield from zip(self._reader, (part for _, part in dealt), strict=True)

    def _streamed(self, epoch: int, done: int) -> Iterator[list[list[Any]]]:
        """Yields a stream's rounds. It keeps a step's worth, so that a step which is dealt anew needs no replay."""
        if not (self._stream and epoch == self._stream[0] and self._read - len(self._recent) <= done <= self._read):
            # Every rank reads the whole stream, so it must shuffle alike on each of them, and again after a restart.
            stream = seeding.read_seeded(self._reader, seeds.derive(self.terms.seed, "stream", epoch))
            self._stream, self._read = (epoch, batches.replayed(self._rounds(stream), done)), done
            self._recent.clear()
        yield from list(self._recent)[len(self._recent) - (self._read - done) :]
        for round_ in self._stream[1]:
            self._recent.append(round_)
            self._read += 1
            yield round_

    def _sampler(self) -> Any:
        if self.terms.batch_size:
            return BatchSampler(self.loader.sampler, self.terms.batch_size, self._drop_last)
        return self.loader.batch_sampler

    def _slots(self, rounds: int) -> int:
        """Returns how many micro-batches each rank needs for these rounds, if none is larger than the script's."""
        if self._plan or self._whole:
            return math.ceil(self._plan.most_micro_batches / self._world_size) if self._plan else 1
        if self._grouped:
            return math.ceil(rounds * self.terms.workers / self._world_size)
        samples = rounds * self.terms.workers * (self.terms.batch_size or 1)
        return math.ceil(samples / (self._world_size * int(self.loader.batch_size or 1)))

    def _deal_exactly(self, plan: BatchPlan, epoch: int, done: int) -> Iterator[tuple[list[int], Part]]:
        """A rank that has run out of micro-batches gets the step's first one again, with a weight of 0."""
        order = batches.exact_order(plan, epoch)
        for pieces in map(plan.micro_batches, range(done, self.rounds())):
            mine, total = share(len(pieces), self._rank, self._world_size), sum(map(len, pieces))
            for slot in range(self.per_step):
                piece, counts = (pieces[mine[slot]], 1) if slot < len(mine) else (pieces[0], 0)
                yield [order[at] for at in piece], Part(counts * len(piece) / total, slot == self.per_step - 1, 1)

    def _order(self, epoch: int) -> list[list[int]]:
        # A script's own sampler may have a state, so it goes through every epoch once, as it would with no restart.
        first = self._listed[0] + 1 if self._grouped and epoch >= self._listed[0] else epoch
        for number in range(first, epoch + 1):
            # Accelerate's seedable sampler seeds in this way, so an undisturbed Trainer keeps its usual order.
            seed, sampler = self.terms.seed + number, self._sampler()
            set_epoch(self.loader, number)
            for source in (sampler, getattr(sampler, "sampler", None)):
                if source is not None and isinstance(getattr(source, "generator", 0), torch.Generator | None):
                    source.generator = torch.Generator().manual_seed(seed)
            with seeding.seeded(seed):
                self._listed = number, list(sampler)
        return self._listed[1]

    def _deal(self, rounds: Iterator[list[list[Any]]]) -> Iterator[tuple[list[Any], Part]]:
        while step := list(itertools.islice(rounds, self.stride)):
            pieces, slots = [batch for round_ in step for batch in round_], self._slots(len(step))
            sizes, total = [len(piece) for piece in pieces], sum(map(len, pieces))
            as_before = self._world_size == self.terms.workers or self._grouped
            if self._grouped and not self._whole:
                padding = slots * self._world_size - len(pieces)
                pieces, sizes = pieces + pieces[:1] * padding, sizes + [0] * padding
            if not as_before or len(pieces) != slots * self._world_size:
                # Scripts gather their batches' tensors, so samples are repeated until all batches are equally large.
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
