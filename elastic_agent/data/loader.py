"""Loads one rank's micro-batches for a step and moves them to the device, optionally prefetching in other processes."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, MutableMapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from elastic_agent.data import seeds
from elastic_agent.data.feed import Collate, Feed, Unusable
from elastic_agent.data.load_balance import Portion


@dataclass(frozen=True)
class _LoadRequest:
    """Asks for one micro-batch: the keys of its samples, and the seed to load them with."""

    seed: int
    keys: list[Any]


class _Fetcher(Dataset[Any]):
    """A dataset whose items are whole micro-batches, so that each gets the same seed in whichever process loads it."""

    def __init__(self, feed: Feed, collate: Collate) -> None:
        vars(self).update(_feed=feed, _collate=collate)

    # A worker_init_fn takes `get_worker_info().dataset` for the script's dataset, so attributes are passed on to that.

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_feed" not in vars(self):
            raise AttributeError(name)
        return getattr(self._feed.dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._feed.dataset, name, value)

    def __getitem__(self, request: _LoadRequest) -> Any:
        if not request.keys:
            return None
        seeds.seed_host(request.seed)
        seeds.seed_gpus(request.seed)
        return self._feed.fetch(request.keys, self._collate)


class _LoadRequests(Sampler[_LoadRequest]):
    """Yields a request for each of one rank's micro-batches, from the step in `start` to the end of the loop."""

    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        self.start: tuple[int, Portion] | None = None

    def __iter__(self) -> Iterator[_LoadRequest]:
        if self.start is None:
            return
        feed, (step, portion) = self._feed, self.start
        while not feed.ends_before(step):
            micro_batches = feed.outline(step).micro_batches
            numbers = portion.numbers(len(micro_batches))
            for number in numbers:
                yield _LoadRequest(
                    seeds.derive(feed.plan.seed, step, "load", number), feed.keys(step, micro_batches[number])
                )
            if not numbers:  # Without a placeholder, a rank that has no share would prefetch through all of the data.
                yield _LoadRequest(0, [])
            step += 1


class Loader:
    """Loads this rank's micro-batches. With `num_workers`, a DataLoader prefetches those of the following steps."""

    def __init__(
        self,
        feed: Feed,
        device: torch.device,
        collate: Collate,
        num_workers: int,
        prefetch_factor: int,
        worker_init_fn: Callable[[int], None] | None = None,
    ) -> None:
        self.feed, self._device, self.in_background = feed, device, num_workers > 0
        self._fetcher = _Fetcher(feed, collate)
        self._requests = _LoadRequests(feed)
        self._background: DataLoader[Any] | None = None
        if num_workers:
            self._background = DataLoader(
                self._fetcher,
                batch_size=None,
                sampler=self._requests,
                collate_fn=_unchanged,
                num_workers=num_workers,
                prefetch_factor=prefetch_factor,
                persistent_workers=True,
                worker_init_fn=worker_init_fn,
                multiprocessing_context=feed.start_method,
                pin_memory=device.type == "cuda",
                generator=torch.Generator(),
            )
        # Open it now, so that the loading processes are forked before there are sockets for them to inherit.
        self._stream = self._open()
        self._next: tuple[int, Portion] | None = None
        self._keeps = False
        self._kept: list[tuple[int, Any]] | None = None

    def expect_passes(self) -> None:
        """Keeps each step's micro-batches from now on, since loading them again would stop the prefetching."""
        self._keeps = self.in_background

    def micro_batches(self, step: int, portion: Portion) -> Iterator[tuple[int, Any]]:
        """Yields this rank's micro-batches of the step with their numbers. A redo or a new portion loads them anew."""
        kept = self._kept if self._next == (step + 1, portion) else None
        for number, batch in self._load(step, portion) if kept is None else kept:
            given = batch if self._kept is None else copy.deepcopy(batch)  # The script may change it in place.
            yield number, given if self._device.type == "cpu" else _moved(given, self._device)

    def _load(self, step: int, portion: Portion) -> Iterator[tuple[int, Any]]:
        self.feed.forget_before(step)
        self._kept = [] if self._keeps else None
        if self._next != (step, portion):
            self._requests.start = (step, portion)
            self._stream = self._open()
        self._next = None
        numbers = portion.numbers(len(self.feed.outline(step).micro_batches))
        if not numbers:
            next(self._stream)
        for number in numbers:
            if isinstance(batch := next(self._stream), Unusable):
                raise self.feed.explain(batch)
            if self._kept is not None:
                self._kept.append((number, batch))
            yield number, batch
        self._next = (step + 1, portion)

    def close(self) -> None:
        """Ends the loading processes."""
        self._stream, self._background, self._kept = iter(()), None, None
        self.feed.close()

    def _open(self) -> Iterator[Any]:
        if self._background is not None:
            return iter(self._background)
        return map(self._fetcher.__getitem__, self._requests)


def _unchanged(batch: Any) -> Any:
    return batch


def _moved(batch: Any, device: torch.device) -> Any:
    if isinstance(batch, torch.Tensor):
        if batch.is_cpu and batch.layout == torch.strided and not (batch.is_nested or batch.is_pinned()):
            # A copy from unpinned memory would wait for the GPU's queue, and pin_memory() refuses expanded tensors.
            batch = torch.empty_like(batch, pin_memory=True).copy_(batch)
        return batch.to(device, non_blocking=True)
    if hasattr(batch, "to"):
        return batch.to(device)
    if isinstance(batch, MutableMapping):
        moved = copy.copy(batch)
        moved.update({key: _moved(value, device) for key, value in batch.items()})
        return moved
    if isinstance(batch, list | tuple):
        items = [_moved(item, device) for item in batch]
        return getattr(batch, "_make", type(batch))(items)
    return batch
