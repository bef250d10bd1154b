"""Saves the states of a module's torchmetrics objects. Each rank has its own, and Lightning's checkpoint has none."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torchmetrics import Metric

_USUAL = "_elastic_train_available_fn"


def mark(metric: Any, whole: bool) -> None:
    """Notes whether every worker updates the metric with the same samples. If so, `bool()` tells it not to sync."""
    if whole and _USUAL not in vars(metric):
        vars(metric).update({_USUAL: metric.distributed_available_fn, "distributed_available_fn": bool})
    elif not whole and _USUAL in vars(metric):
        metric.distributed_available_fn = vars(metric).pop(_USUAL)


def read(module: torch.nn.Module) -> dict[str, Any]:
    return {
        name: {"state": _copied(each.metric_state, "cpu"), "updates": each.update_count, "whole": _USUAL in vars(each)}
        for name, each in _metrics(module).items()
        if each.update_called
    }


def restore(trainer: Any, ranks: list[dict[str, Any]]) -> None:
    """`ranks` holds each old rank's result of `read`. Every part goes to one new rank, so their sum stays the same."""
    for name, metric in _metrics(trainer.lightning_module).items():
        if not (saved := [rank[name] for rank in ranks if name in rank]):
            continue
        metric.reset()
        mark(metric, whole := saved[0]["whole"])
        for part in saved[:1] if whole else saved[trainer.global_rank :: trainer.world_size]:
            state, merges = _copied(part["state"], metric.device), metric.update_called
            metric._update_count += part["updates"]
            if merges:
                metric._reduce_states(state)
            else:
                vars(metric).update(state)


def in_parts(module: torch.nn.Module) -> list[Any]:
    """Returns the metrics of whose states each rank has its own part."""
    return [each for each in _metrics(module).values() if each.update_called and _USUAL not in vars(each)]


def unmergeable(module: torch.nn.Module) -> bool:
    """Returns whether a metric in use has a state that only its own `compute` can combine, as Pearson's does."""
    return any(
        how is None and isinstance(getattr(each, name), torch.Tensor)
        for each in in_parts(module)
        for name, how in each._reductions.items()
    )


def copied(trainer: Any) -> list[tuple[Any, dict[str, Any]]]:
    """Copies the states of the metrics, and the sums that `self.log` keeps over an epoch."""
    logged = [each for each in trainer._results.values() if each.is_tensor and each.meta.on_epoch]
    return [
        (each, {name: copy.copy(at) if isinstance(at, list) else at.clone() for name, at in each.metric_state.items()})
        for each in (*_metrics(trainer.lightning_module).values(), *logged)
    ]


def put_back(copies: list[tuple[Any, dict[str, Any]]]) -> None:
    for metric, state in copies:
        vars(metric).update(state)


@contextlib.contextmanager
def unchanged(trainer: Any) -> Iterator[None]:
    """Undoes what a batch of padding, or one that runs again, adds to the metrics."""
    before = copied(trainer)
    yield
    put_back(before)


def _metrics(module: torch.nn.Module) -> dict[str, Any]:
    return {name: each for name, each in module.named_modules() if isinstance(each, Metric)}


def _copied(state: Any, device: Any) -> Any:
    return apply_to_collection(state, torch.Tensor, lambda each: each.detach().to(device, copy=True))
