"""Turns the arguments of `job.steps` into a feed. A DataLoader stands for the arguments that it was made with."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    default_collate,
)

from elastic_agent.data.feed import Collate, Feed
from elastic_agent.data.indexed import IndexedFeed
from elastic_agent.data.loader import Loader
from elastic_agent.data.sampling import SampledOrder
from elastic_agent.data.sizes import BatchSizes
from elastic_agent.data.streams.feed import StreamFeed
from elastic_agent.data.streams.outages import OutagePolicy
from elastic_agent.data.streams.source import Stream
from elastic_agent.protocol.batches import BatchPlan
from elastic_agent.protocol.errors import UsageError, whole_number


@dataclass(frozen=True)
class DataArguments:
    """What a script says about its data. None stands for an argument that it has left out."""

    dataset: Any
    global_batch: int | Callable[[int], int] | None = None
    micro_batch: int | None = None
    shuffle: bool | None = None
    sampler: Any = None
    drop_last: bool | None = None
    collate_fn: Collate | None = None
    num_workers: int | None = None
    prefetch_factor: int | None = None
    batched: bool = False  # The sampler yields whole micro-batches.
    worker_init_fn: Callable[[int], None] | None = None
    context: Any = None  # The multiprocessing context of the loading processes.
    longest: int | None = None  # An epoch takes at most this many of the sampler's items.

    def unwrapped(self) -> DataArguments:
        """Fills in what was left out from the DataLoader, if the dataset is one, and wraps an iterable in a stream."""
        arguments = self._with_loader(self.dataset) if isinstance(self.dataset, DataLoader) else self
        if isinstance(arguments.dataset, IterableDataset):
            # A worker_init_fn divides an iterable among the loading processes, and here only one reads it.
            return dataclasses.replace(arguments, dataset=Stream(arguments.dataset), worker_init_fn=None)
        return arguments

    def shortened(self, steps: int, first_step: int) -> DataArguments:
        """Cuts a map-style dataset's epochs to about this many steps."""
        batch = self.global_batch(first_step) if callable(self.global_batch) else self.global_batch
        if isinstance(self.dataset, Stream) or not (isinstance(batch, int) and isinstance(self.micro_batch, int)):
            return self
        if min(batch, self.micro_batch) < 1 or (callable(self.global_batch) and self.drop_last):
            return self
        if self.sampler is not None:
            return dataclasses.replace(self, longest=steps * (-(-batch // self.micro_batch) if self.batched else batch))
        shorter = steps * batch < length_of(self.dataset) and not self.worker_init_fn
        return dataclasses.replace(self, dataset=Subset(self.dataset, range(steps * batch))) if shorter else self

    def feed(
        self,
        place: dict[str, Any],
        total: int | None,
        epochs: int | None,
        outages: OutagePolicy | None = None,
        any_data: bool = False,
        epochs_drawn: dict[int, int] | None = None,
    ) -> Feed:
        """`place` holds the plan's fields that say where in the job the loop is. `total` counts this loop's steps."""
        dataset, streamed = self.dataset, isinstance(self.dataset, Stream)
        samples = 0 if streamed else length_of(dataset)
        if self.sampler is not None and (streamed or self.shuffle):
            other = "a stream" if streamed else "shuffle=True"
            raise UsageError(f"A sampler decides the order of a map-style dataset, so it does not go with {other}.")
        if self.global_batch is None or self.micro_batch is None:
            raise UsageError(
                "Give job.steps() global_batch=, the samples in a step, and micro_batch=, those in one forward pass."
            )
        order = None
        if self.sampler is not None:
            order = SampledOrder(self.sampler, self.batched, dataset, place["seed"], self.longest)
        sizes = BatchSizes(self.global_batch) if callable(self.global_batch) else None
        plan = BatchPlan(
            samples=samples,
            global_batch=1 if sizes else whole_number("global_batch", self.global_batch),
            micro_batch=whole_number("micro_batch", self.micro_batch),
            shuffle=order is None and (self.shuffle is None or bool(self.shuffle)),
            drop_last=bool(self.drop_last),
            sampler=order.name if order else "",
            varies=sizes is not None,
            **place,
        )
        total = None if total is None else plan.first_step + total
        feed: Feed
        if streamed:
            assert outages
            feed = StreamFeed(dataset, plan, total, epochs or 0, outages, bool(self.num_workers), sizes)
        else:
            # The script's sampler never advances, so a loop for each epoch would otherwise repeat one order.
            first_epoch = epochs_drawn.get(order.checksum, 0) if order and epochs_drawn else 0
            collate = self.collate_fn or default_collate
            feed = IndexedFeed(dataset, plan, total, collate, any_data, epochs, order, sizes, first_epoch)
            feed.start_method = self.context
        if sizes:
            feed.plan = feed.plan.model_copy(update={"global_batch": sizes.largest(plan.first_step, feed.total)})
        return feed

    def loader(self, feed: Feed, device: torch.device) -> Loader:
        workers = whole_number("num_workers", self.num_workers or 0, least=0)
        ahead = whole_number("prefetch_factor", 2 if self.prefetch_factor is None else self.prefetch_factor)
        return Loader(feed, device, self.collate_fn or default_collate, workers, ahead, self.worker_init_fn)

    def _with_loader(self, loader: DataLoader[Any]) -> DataArguments:
        batcher = loader.batch_sampler
        if batcher is None or type(loader).__iter__ is not DataLoader.__iter__:
            kind = "batch_size=None" if batcher is None else "an __iter__() of its own"
            raise UsageError(
                f"The job loads each micro-batch itself, so it cannot use a {type(loader).__name__} with {kind}. "
                "Pass the loader's dataset, and put the work on each batch in collate_fn=."
            )
        own: dict[str, Any] = {
            "collate_fn": loader.collate_fn,
            "num_workers": loader.num_workers,
            "prefetch_factor": loader.prefetch_factor,
            "worker_init_fn": loader.worker_init_fn,
            "context": loader.multiprocessing_context,
        }
        size = getattr(batcher, "batch_size", None)
        if type(batcher) is BatchSampler:
            own["drop_last"], sampler = batcher.drop_last, batcher.sampler
            if isinstance(loader.dataset, IterableDataset) or _is_plain(sampler, loader.dataset):
                own["shuffle"] = type(sampler) is RandomSampler and self.sampler is None
            else:
                own["sampler"] = sampler
        elif self.sampler is None:
            own["sampler"], own["batched"] = batcher, True
            if size is None and self.micro_batch is None and self.global_batch is not None:
                raise UsageError(
                    "Each batch of a batch_sampler is one micro-batch, and a step takes global_batch / micro_batch of "
                    "them. Give micro_batch= too, as the usual size of a batch."
                )
        size = size or self.micro_batch or 1
        own["global_batch"] = size
        own["micro_batch"] = min(size, self.global_batch) if isinstance(self.global_batch, int) else size
        given = {name: value for name, value in vars(self).items() if value is not None and name != "batched"}
        own |= given | {"dataset": loader.dataset}
        return DataArguments(**own)


def length_of(dataset: Any) -> int:
    if isinstance(dataset, str) or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise UsageError(
            "job.steps() takes a DataLoader, a map-style dataset, with __len__ and __getitem__, an IterableDataset or "
            f"elastic_agent.stream(FOLDER), not a {type(dataset).__name__}."
        )
    if len(dataset) == 0:
        raise UsageError("The dataset is empty.")
    return len(dataset)


def _is_plain(sampler: Any, dataset: Any) -> bool:
    """Whether the sampler is one that a DataLoader makes for `shuffle`, and has no generator of its own."""
    if type(sampler) is RandomSampler and (sampler.replacement or sampler.generator is not None):
        return False
    return type(sampler) in (RandomSampler, SequentialSampler) and (
        len(sampler) == len(sampler.data_source) == len(dataset)
    )
