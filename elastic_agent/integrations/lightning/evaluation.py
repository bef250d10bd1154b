"""Where every worker evaluates all samples, adding up the workers' results would count each sample many times."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DistributedSampler, RandomSampler, SequentialSampler

from elastic_agent.integrations.lightning import topology
from elastic_agent.integrations.lightning.patching import Call, Package, either

_MARK = "_elastic_train_whole"

# Whether the code that runs now sees the same samples on every worker.
_whole = False


def adapt(package: Package) -> None:
    _adapt_torchmetrics()

    @package.around("loops:_EvaluationLoop._evaluation_step", either)
    def in_a_step(step: Call, loop: Any, batch: Any, number: int, loader: int, *more: Any) -> None:
        with _evaluating(loop.trainer, [loop._combined_loader.flattened[loader]]):
            step(batch, number, loader, *more)

    @package.around("loops:_EvaluationLoop.on_run_end", either)
    def at_the_end(end: Call, loop: Any) -> Any:
        with _evaluating(loop.trainer, loop._combined_loader.flattened):
            return end()

    @package.around("trainer.connectors.logger_connector.result:_ResultCollection.log", lambda: _whole)
    def sum_alone(log: Call, results: Any, *args: Any, **options: Any) -> None:
        """Means and extremes stay right, and their sync keeps the ranks' values equal."""
        how = options.get("reduce_fx")
        if how in (sum, torch.sum) or str(how).lower() == "sum":
            options.pop("sync_dist_fn", None)
        log(*args, **options)


@functools.cache
def _adapt_torchmetrics() -> None:
    """A metric goes by where it was updated, since it may be computed in any hook, or after the evaluation."""
    torchmetrics = Package("torchmetrics")

    @torchmetrics.around("metric:Metric._wrap_update", either)
    def mark(wrap: Call, metric: Any, update: Call) -> Call:
        wrapped = wrap(update)

        @functools.wraps(wrapped)
        def marking(*args: Any, **kwargs: Any) -> None:
            setattr(metric, _MARK, _whole)
            wrapped(*args, **kwargs)

        return marking

    @torchmetrics.around("collections:MetricCollection.update", either)
    def mark_all(update: Call, collection: Any, /, *args: Any, **kwargs: Any) -> None:
        """Of the metrics that share a state, a collection updates only one."""
        for metric in collection.children():
            setattr(metric, _MARK, _whole)
        update(*args, **kwargs)

    @torchmetrics.around("metric:Metric.sync", either)
    def compute_alone(sync: Call, metric: Any, *args: Any, **kwargs: Any) -> None:
        if not (getattr(metric, _MARK, False) and metric.update_called):
            sync(*args, **kwargs)

    @torchmetrics.around("metric:Metric.unsync", either)
    def nothing_to_undo(unsync: Call, metric: Any, *args: Any, **kwargs: Any) -> None:
        if metric._is_synced or not getattr(metric, _MARK, False):
            unsync(*args, **kwargs)


@contextlib.contextmanager
def _evaluating(trainer: Any, loaders: list[Any]) -> Iterator[None]:
    global _whole
    before, _whole = _whole, all(_is_whole(trainer, loader) for loader in loaders)
    try:
        yield
    finally:
        _whole = before


def _is_whole(trainer: Any, loader: Any) -> bool:
    sampler = topology.sampler_of(loader)
    if isinstance(sampler, DistributedSampler):
        return False
    if topology.is_for_one_device(trainer):
        return True
    # A script for several devices may split by rank in a sampler or a stream of its own.
    return topology.evaluates_whole(trainer) and type(sampler) in (SequentialSampler, RandomSampler)
