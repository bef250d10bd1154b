"""Stops metrics from adding up the workers' results when every worker evaluates all of the samples."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DistributedSampler, RandomSampler, SequentialSampler

from elastic_agent.integrations.lightning import topology
from elastic_agent.integrations.lightning.metric_states import mark
from elastic_agent.integrations.patching import Call, Framework

TORCHMETRICS = Framework("torchmetrics", "torchmetrics>=1,<2")

# Whether the code that runs now sees the same samples on every worker.
_whole = False


def sees_all_samples() -> bool:
    return _whole


def in_a_step(step: Call, loop: Any, batch: Any, number: int, loader: int, *more: Any) -> None:
    with _evaluating(loop.trainer, [loop._combined_loader.flattened[loader]]):
        step(loop, batch, number, loader, *more)


def at_the_end(end: Call, loop: Any) -> Any:
    with _evaluating(loop.trainer, loop._combined_loader.flattened):
        return end(loop)


def sum_alone(options: dict[str, Any]) -> None:
    """Keeps a logged sum from syncing. Means and extremes stay right, and their sync keeps the ranks' values equal."""
    how = options.get("reduce_fx")
    if how in (sum, torch.sum) or str(how).lower() == "sum":
        options.pop("sync_dist_fn", None)


@functools.cache
def adapt_torchmetrics() -> None:
    """Marks each metric when it is updated, since it may be computed in any hook, or after the evaluation."""
    TORCHMETRICS.install({":Metric._wrap_update": _marking, ":MetricCollection.update": _mark_all})


def _marking(wrap: Call, metric: Any, update: Call) -> Call:
    @functools.wraps(wrapped := wrap(metric, update))
    def marking(*args: Any, **kwargs: Any) -> None:
        mark(metric, _whole)
        wrapped(*args, **kwargs)

    return marking


def _mark_all(update: Call, collection: Any, /, *args: Any, **kwargs: Any) -> None:
    """Marks all metrics of a collection, which updates only one of those that share a state."""
    for metric in collection.children():
        mark(metric, _whole)
    update(collection, *args, **kwargs)


@contextlib.contextmanager
def _evaluating(trainer: Any, loaders: list[Any]) -> Iterator[None]:
    global _whole
    before, _whole = _whole, all(is_whole(trainer, loader) for loader in loaders)
    try:
        yield
    finally:
        _whole = before


def is_whole(trainer: Any, loader: Any, at_any_size: bool = False) -> bool:
    sampler = topology.sampler_of(loader)
    if isinstance(sampler, DistributedSampler):
        return False
    if topology.is_for_one_device(trainer) or (trainer.world_size == 1 and not at_any_size):
        return True
    # A script for several devices may split by rank in a sampler or a stream of its own.
    return topology.evaluates_whole(trainer) and type(sampler) in (SequentialSampler, RandomSampler)
