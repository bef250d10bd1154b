"""Reads the script's untracked variables, since a lost one may not affect the model for thousands of steps."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy
import torch

from elastic_agent.checkpoint.stateful import generator_state
from elastic_agent.training.variables import SEQUENCES, ScriptVariables, held_by
from elastic_agent.verify import readings
from elastic_agent.verify.records import Kind, Reading, Variable

# Schedulers and averaged models are often stepped once an epoch, and so not at all in the first steps.
_STATEFUL = torch.optim.lr_scheduler.LRScheduler | torch.optim.swa_utils.AveragedModel
# torchmetrics recomputes these attributes from a metric's state.
_CACHE = re.compile(r"\._(computed|forward_cache)\b")


class Variables(ScriptVariables):
    """Reads the variables of the script whose code is in `folder`, leaving out the `tracked` objects.

    `given` are objects that a framework holds for the script. Instances of the script's own classes are read even if no
    variable refers to them, and the rest are left for the framework to save.
    """

    def __init__(self, folder: Path, tracked: Iterable[object], given: Sequence[object] = ()) -> None:
        super().__init__(folder)
        self._own = [each for each in given if self._has_own_class(each)]
        others = (each for each in given if not self._has_own_class(each))
        self._tracked = {id(each): each for each in (*tracked, *others)}

    def read(self) -> dict[str, Variable]:
        found: dict[str, Variable] = {}
        held = held_by(self._tracked.values())
        for place, value in self.walk():
            is_part = place.in_module and isinstance(value, torch.nn.Module | torch.nn.Parameter)
            if is_part or id(value) in self._tracked or _CACHE.search(place.name):
                continue
            # Any object may be here, half built or on the meta device. Skip those that cannot be read.
            with contextlib.suppress(Exception):
                kind, reading = _read(value)
                untracked = isinstance(value, _STATEFUL) and id(value) not in held
                found[place.key] = Variable(
                    name=place.name,
                    root=place.root,
                    kind=kind,
                    type=type(value).__name__,
                    reading=reading,
                    untracked=untracked,
                )
        return found

    def _roots(self) -> dict[str, tuple[Any, Callable[[], Any]]]:
        own = {f"{type(each).__name__}()": (each, object) for each in self._own}
        return super()._roots() | own


def _read(value: Any) -> tuple[Kind, Reading]:
    if isinstance(value, torch.Tensor | numpy.ndarray | numpy.generic):
        if any(size != 1 for size in value.shape):
            return "tensor", readings.read_sample(value)
        value = value.item()
    if isinstance(value, int | itertools.count) and not isinstance(value, bool):
        return "integer", readings.read(value)
    if isinstance(value, bool | float | None):
        return "other", readings.read(value)
    if (state := generator_state(value)) is not None:
        return "generator", readings.read_sample(state)
    if hasattr(type(value), "state_dict"):
        return "object", readings.read_sample(value.state_dict())
    size = f"length {len(value)}" if isinstance(value, (*SEQUENCES, set)) else ""
    return "other", Reading(digest=size, shown=size)
