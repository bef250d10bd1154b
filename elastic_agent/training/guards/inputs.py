"""Stops a new process whose later loop would train with other constants than its peers' does.

Such a process takes no step of the earlier loops. So it may lack a value that one of them left in a variable, or read a
file that has been replaced since.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

from elastic_agent.checkpoint.fingerprint import is_plain, sample
from elastic_agent.protocol.spec import is_ignored
from elastic_agent.training.guards.late_state import refusal
from elastic_agent.training.guards.plain import is_clock
from elastic_agent.training.guards.source import SourceCode
from elastic_agent.training.variables import Place


class LoopInputs:
    """Summarizes the variables that affect a loop's training, and the untracked models, as the loop begins."""

    def __init__(
        self,
        found: list[tuple[Place, Any]],
        source: SourceCode,
        covered: Callable[[torch.Tensor], bool],
        ignore: Collection[str],
    ) -> None:
        self._places: dict[str, Place] = {}
        self.values: dict[str, float] = {}
        for place, value in found:
            is_weight = isinstance(value, torch.nn.Parameter) and is_plain(value) and not value.is_meta
            is_number = type(value) in (int, float) and place.name == place.root and not is_clock(value)
            if is_ignored(place.name, ignore):
                continue
            if is_weight and not covered(value):
                value = sample(value.detach()).abs().double().sum()
            elif not (is_number and source.effect_of(place.spelling.rpartition(".")[2])):
                continue
            self._places[place.name], self.values[place.name] = place, float(value)

    def compare(self, others: Mapping[str, float]) -> None:
        for name, value in self.values.items():
            if not math.isnan(value) and not math.isclose(value, others.get(name, value), rel_tol=1e-4):
                raise refusal(
                    self._places[name],
                    "has another value as this loop begins than it had on the job's other workers",
                    "Keep it, or what it is made from, in job.state() or job.track()",
                )
