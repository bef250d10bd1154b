"""Takes each epoch's order from a script's sampler, so that every process gets the same order for it."""

from __future__ import annotations

import copy
import functools
import itertools
import operator
import weakref
import zlib
from collections.abc import Iterator, Sized
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.utils.data import Dataset, DistributedSampler

from elastic_agent import waits
from elastic_agent.checkpoint import fingerprint
from elastic_agent.checkpoint.stateful import generator_state, is_array
from elastic_agent.data import generators, seeds
from elastic_agent.protocol.errors import UsageError

_REMEDY = (
    "Have it draw from the global generators of torch, NumPy or Python, which are seeded for each epoch, from a "
    "generator of its own with a fixed seed, or from the number given to its set_epoch()."
)
_WHOLE = "job.steps() divides the samples among the workers itself, so the sampler must yield all of them."
_DEEPEST, _SAMPLED = 5, 64
# A sampler with no length is taken for endless after this many samples, or ten times the dataset's if that is more.
_ENDLESS = 2_000_000


class Draw(NamedTuple):
    """One epoch's samples. For a batch sampler, `bounds` says where each batch begins, and where the last ends."""

    indices: torch.Tensor
    bounds: list[int] | None
    checksum: int


class SampledOrder:
    """Draws from a private copy of a sampler, which is a batch sampler if `batched`.

    A sampler that changes as it is read, such as one with its own generator, is read from epoch 0 in a new process.
    """

    def __init__(self, sampler: Any, batched: bool, dataset: Sized, seed: int, longest: int | None = None) -> None:
        self.name, self.batched = type(sampler).__name__, batched
        self._given, self._dataset, self._seed, self._longest = sampler, dataset, seed, longest
        if isinstance(sampler, Iterator) or not hasattr(sampler, "__iter__"):
            raise UsageError(
                f"The sampler is a {self.name}, which cannot be read anew for each epoch. "
                "Give a list of indices, or an object whose __iter__() yields them."
            )
        self._settings = self._settings_of(sampler)
        self._first = self._copy(sampler)
        self._sampler, self._next = self._copy(self._first), 1
        self._draws = {0: self._draw(self._sampler, 0)}
        self.checksum = self._draws[0].checksum
        again = self._copy(self._first)
        self._set_epoch(again, 0)
        before = _summary(again, dataset, states=True)
        if self._draw(again, 0).checksum != self.checksum:
            raise UsageError(
                f"The sampler {self.name} cannot be repeated: it gave two different orders for the first epoch, so a "
                f"worker that joins could not follow the others. {_REMEDY}"
            )
        self._has_state = _summary(again, dataset, states=True) != before

    def of_epoch(self, epoch: int) -> Draw:
        if epoch not in self._draws:
            self.check_unchanged()
            if epoch < self._next:
                self._sampler, self._next = self._copy(self._first), 0
            with waits.declared("long work"):
                for number in range(self._next if self._has_state else epoch, epoch + 1):
                    draw, self._next = self._draw(self._sampler, number), number + 1
            # Prefetching reaches into the next epoch while steps of this one are left.
            self._draws = {each: known for each, known in self._draws.items() if abs(each - epoch) < 2} | {epoch: draw}
        return self._draws[epoch]

    def check_unchanged(self) -> None:
        if self._settings_of(self._given) != self._settings:
            raise UsageError(
                f"The script changed the sampler {self.name} during the loop, which a worker that joins could not "
                "repeat. Compute the change in the sampler's set_epoch(), or begin another job.steps() loop."
            )

    def differs(self) -> UsageError:
        return UsageError(
            f"The sampler {self.name} cannot be repeated: it gives another order here than the job has trained on. "
            f"{_REMEDY} If you have changed it on purpose, add --ignore dataset."
        )

    def _settings_of(self, sampler: Any) -> object:
        return _summary(sampler, self._dataset, states=False)

    def _copy(self, sampler: Any) -> Any:
        shared = {id(each): each for part in _chain(sampler) for each in _parts(part) if isinstance(each, Dataset)}
        try:
            private = copy.deepcopy(sampler, shared | {id(self._dataset): self._dataset})
        except Exception as error:
            raise UsageError(
                f"The sampler {self.name} cannot be repeated, since copy.deepcopy() fails on it: {error}. "
                "Have it make its iterators and open its files in __iter__()."
            ) from error
        for part in _chain(private):
            if type(part) is DistributedSampler:
                vars(part).update(vars(DistributedSampler(part.dataset, 1, 0, part.shuffle, part.seed)))
            elif getattr(part, "num_replicas", 1) != 1:
                raise UsageError(f"{_WHOLE} Give {type(part).__name__} num_replicas=1 and rank=0.")
        return private

    def _set_epoch(self, sampler: Any, epoch: int) -> None:
        for part in _chain(sampler):
            if hasattr(part, "set_epoch"):
                part.set_epoch(epoch)

    def _draw(self, sampler: Any, epoch: int) -> Draw:
        size = len(self._dataset)
        most = max(_ENDLESS, 10 * size)
        with generators.isolated():
            seeds.seed_host(seeds.derive(self._seed, "sampler", epoch))
            self._set_epoch(sampler, epoch)
            items = list(sampler if hasattr(sampler, "__len__") else itertools.islice(sampler, most))
        if len(items) == most and not hasattr(sampler, "__len__"):
            raise UsageError(f"The sampler {self.name} does not end. Have it yield one epoch: the job repeats it.")
        items = items[: self._longest]
        try:
            batches = [batch for batch in map(list, items) if batch] if self.batched else [items]
            indices = torch.tensor([operator.index(each) for batch in batches for each in batch], device="cpu")
        except TypeError:
            wanted = "lists of whole numbers" if self.batched else "whole numbers"
            advice = "" if self.batched else " Give a batch sampler to a DataLoader, as its batch_sampler."
            raise UsageError(f"The sampler {self.name} must yield {wanted}.{advice}") from None
        if not len(indices):
            raise UsageError(f"The sampler {self.name} yields no samples in epoch {epoch}.")
        if outside := indices[(indices < -size) | (indices >= size)][:1].tolist():
            raise UsageError(f"The sampler {self.name} yields {outside[0]}, but the dataset has {size} samples.")
        bounds = [0, *itertools.accumulate(map(len, batches))] if self.batched else None
        return Draw(indices, bounds, fingerprint.crc(indices, zlib.crc32(repr(bounds).encode())))


@functools.cache
def explain_distributed_sampler() -> None:
    """Lets the set-up make a bare DistributedSampler for `job.steps`, which reads a copy of it with one replica.

    torch would advise init_process_group(), which a `job.steps` script must not call.
    """
    create, iterate = DistributedSampler.__init__, DistributedSampler.__iter__
    bare = weakref.WeakSet[Any]()

    @functools.wraps(create)
    def checked(self: Any, dataset: Any, num_replicas: Any = None, rank: Any = None, *args: Any, **more: Any) -> None:
        if None in (num_replicas, rank) and not dist.is_initialized():
            if type(self) is not DistributedSampler:
                raise UsageError(
                    f"A {type(self).__name__} cannot learn the world size in the set-up. {_WHOLE} "
                    "Give it num_replicas=1 and rank=0."
                )
            num_replicas, rank = 1, 0
            bare.add(self)
        create(self, dataset, num_replicas, rank, *args, **more)

    def iterate_unless_bare(self: Any) -> Any:
        if type(self) is DistributedSampler and self in bare:
            raise UsageError(
                "A DistributedSampler from the set-up cannot divide samples among the workers, since those change. "
                "Pass its loader to job.steps() or job.evaluate(), or make it in the function that uses it."
            )
        return iterate(self)

    DistributedSampler.__init__ = checked  # type: ignore[method-assign]
    DistributedSampler.__iter__ = iterate_unless_bare  # type: ignore[method-assign]


def _parts(value: Any) -> list[Any]:
    return list(getattr(value, "__dict__", {}).values())


def _chain(sampler: Any) -> Iterator[Any]:
    """Yields a sampler, and the one that it wraps, and so on."""
    while sampler is not None:
        yield sampler
        sampler = getattr(sampler, "sampler", None)


def _summary(value: Any, dataset: object, states: bool, depth: int = 0) -> object:
    """Returns a cheap value that changes with a sampler's attributes. `states` includes its generators and epoch."""

    def below(parts: Any) -> object:
        return [_summary(each, dataset, states, depth + 1) for each in parts]

    if value is dataset or isinstance(value, Dataset) or depth > _DEEPEST or callable(value):
        return None
    if isinstance(value, int | float | str | None):
        return repr(value)
    if isinstance(value, torch.Tensor) or is_array(value):
        return zlib.crc32(repr(value.reshape(-1)[:: 1 + len(value.reshape(-1)) // 2**16].tolist()).encode())
    if (state := generator_state(value)) is not None:
        return state if states else None
    if isinstance(value, list | tuple):
        return len(value), below(value[:: 1 + len(value) // _SAMPLED])
    if isinstance(value, dict):
        return len(value), below(itertools.islice(value.values(), _SAMPLED))
    # A script may still call set_epoch() itself, as it did under DDP.
    return below(part for name, part in getattr(value, "__dict__", {}).items() if states or "epoch" not in name)
