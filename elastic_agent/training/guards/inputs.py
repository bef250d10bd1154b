"""Stops a new process whose later loop would train with other constants than its peers' does.

Such a process takes no step of the earlier loops. So it may lack a value that one of them left in a variable, or read a
file that has been replaced since.
"""

from __future__ import annotations

import contextlib
import copy
import math
import numbers
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset

from elastic_agent.checkpoint.fingerprint import is_plain, sample
from elastic_agent.checkpoint.stateful import InPlace, is_array
from elastic_agent.protocol.spec import is_ignored
from elastic_agent.recovery.state import Tracked
from elastic_agent.training.guards.late_state import refusal
from elastic_agent.training.guards.plain import is_clock
from elastic_agent.training.guards.source import SourceCode
from elastic_agent.training.variables import Place, ScriptVariables

_SAMPLED, _DEEPEST = 64, 4
_PARTS: dict[type, list[str]] = {
    Subset: ["indices", "dataset"],
    TensorDataset: ["tensors"],
    ConcatDataset: ["datasets"],
    DataLoader: ["dataset"],
}


class LoopInputs:
    """Summarizes the variables that affect a loop's training, and the untracked models, as the loop begins."""

    def __init__(
        self,
        script: ScriptVariables,
        found: list[tuple[Place, Any]],
        source: SourceCode,
        tracked: Tracked,
        ignore: Collection[str],
    ) -> None:
        self._covered = tracked.covers()
        self._tracked = {id(each.value) for each in tracked.of_type(InPlace)}
        self._places: dict[str, Place] = {}
        self.values: dict[str, float] = {}
        # What an earlier loop's body left in a variable counts too, if this loop reads it.
        (everything := copy.copy(script)).hidden = {}
        weights = [(place, value) for place, value in found if isinstance(value, torch.nn.Parameter)]
        for place, value in [*weights, *everything.walk(lambda value: True)]:
            if is_ignored(place.name, ignore) or (summary := self._summary(value)) is None:
                continue
            if isinstance(value, torch.nn.Parameter) or source.effect_of(place.spelling.rpartition(".")[2]):
                self._places[place.name], self.values[place.name] = place, summary

    def compare(self, others: Mapping[str, float]) -> None:
        for name, value in self.values.items():
            if not math.isnan(value) and not math.isclose(value, others.get(name, value), rel_tol=1e-4):
                raise refusal(
                    self._places[name],
                    "has another value as this loop begins than it had on the job's other workers",
                    "Keep it, or what it is made from, in job.state() or job.track()",
                )

    def _summary(self, value: Any, depth: int = 0) -> float | None:
        """Returns a number that changes with the values and their order, or None if the value is not plain data."""
        if id(value) in self._tracked or depth > _DEEPEST or is_clock(value):
            return None
        with contextlib.suppress(Exception):  # The script may hold anything.
            if value is None or isinstance(value, numbers.Real):
                return float(value or 0)
            if is_array(value):
                return _weighted(torch.tensor(value.flat[:: 1 + value.size // 4096]))
            if isinstance(value, torch.Tensor):
                return _weighted(sample(value)) if is_plain(value) and not self._covered(value) else None
            if (parts := _parts_of(value)) is not None:
                summaries = (self._summary(each, depth + 1) for each in parts[:: 1 + len(parts) // _SAMPLED])
                return _weighted(torch.tensor([len(parts), *(each or 0 for each in summaries)], dtype=torch.float64))
        return None


def _parts_of(value: Any) -> Sequence[Any] | None:
    if isinstance(value, list | tuple | range):
        return value
    if isinstance(value, dict | deque):
        return list(value.values() if isinstance(value, dict) else value)
    if isinstance(value, set | frozenset):
        return sorted(value)
    if isinstance(value, torch.nn.Module) and not [*value.parameters()]:  # Such as a loss with class weights.
        return list(value.buffers())
    return [getattr(value, name) for name in _PARTS[type(value)]] if type(value) in _PARTS else None


def _weighted(tensor: torch.Tensor) -> float:
    """Every term is positive, so that rounding cannot grow by cancellation."""
    values = tensor.flatten().to("cpu", torch.float64).nan_to_num(0, 0, 0)
    weights = 1 + torch.arange(len(values), dtype=torch.float64, device="cpu") * 0.618034 % 1
    return float(((values.abs() + values / 2) * weights).sum())
