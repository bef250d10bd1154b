"""Stops a script that creates training state after its set-up, since a new process would have nowhere to load it."""

from __future__ import annotations

import re
import shlex
import weakref
from collections.abc import Collection
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import DataLoader

from elastic_agent.checkpoint.stateful import has_state_dict
from elastic_agent.protocol.errors import UsageError
from elastic_agent.protocol.spec import is_ignored
from elastic_agent.recovery.state import Tracked
from elastic_agent.training.variables import Place, ScriptVariables, held_by, is_data

_STATEFUL = torch.optim.Optimizer | LRScheduler | torch.amp.GradScaler | AveragedModel


class LateStateCheck:
    """Looks for new optimizers, schedulers and copies of weights in the script's variables.

    `found` is what the script held when its set-up ended. `advice` is a template that says how to track `{name}`.
    """

    def __init__(
        self,
        script: ScriptVariables,
        found: list[tuple[Place, Any]],
        tracked: Tracked,
        ignore: Collection[str],
        advice: str,
    ) -> None:
        self._script, self._tracked, self._ignore, self._advice = script, tracked, ignore, advice
        self._roots = {place.root for place, _ in found}
        # The places that the set-up left empty, as in `average = None`.
        self._empty = {
            place.name: place
            for place, value in found
            if (value is None or (issubclass(type(value), dict) and not value)) and not place.in_module
        }
        self._known = weakref.WeakSet(value for _, value in found if issubclass(type(value), _STATEFUL))
        self._new: weakref.WeakSet[Any] = weakref.WeakSet()
        # A tensor whose length is one of these is assumed to be a batch or a prediction, and not weights.
        self.batch_sizes = {value.batch_size for _, value in found if issubclass(type(value), DataLoader)}
        self.new_variables_count = True

    def check(self) -> None:
        tracked = list(self._tracked.of_type(object))
        ids, filled, new = set(map(id, tracked)), tuple(name + start for name in self._empty for start in ".["), []
        for place, value in self._script.walk(
            lambda value: id(value) in ids or has_state_dict(value) or is_data(value)
        ):
            if issubclass(type(value), _STATEFUL):
                if value not in self._known and (self.new_variables_count or place.root in self._roots):
                    new.append((place, value))
            elif (place.name in self._empty or place.name.startswith(filled)) and self._resembles_weights(value):
                new.append((place, value))
        if new := [(place, value) for place, value in new if not is_ignored(place.name, self._ignore)]:
            self._judge(new, held_by(each for each in tracked if not isinstance(each, torch.nn.Module)) | ids)

    def _judge(self, new: list[tuple[Place, Any]], held: set[int]) -> None:
        covered = self._tracked.covers()
        for place, value in new:
            if id(value) in held:
                continue
            # Refuse only an object that is seen twice. A one-step optimizer, as in meta-learning, is new each time.
            if isinstance(value, _STATEFUL) and value not in self._new:
                self._new.add(value)
            elif isinstance(value, _STATEFUL) or not all(map(covered, _tensors(value))):
                whole = next((each for name, each in self._empty.items() if is_ignored(place.name, [name])), place)
                advice = self._advice.format(name=re.findall(r"[A-Za-z_]\w*", whole.spelling)[-1], value=whole.spelling)
                raise refusal(
                    whole, "is made during training", f"Make it in the set-up, change it in place, and {advice}"
                )

    def _resembles_weights(self, value: Any) -> bool:
        """Whether `value` has a parameter's shape. Vectors do not count, as per-class scores look like a bias."""
        tensors = [each for each in _tensors(value) if each.dim() > 1 and len(each) not in self.batch_sizes]
        modules = self._tracked.of_type(torch.nn.Module) if tensors else ()
        shapes = {each.shape for each in tensors}
        return any(parameter.shape in shapes for module in modules for parameter in module.parameters())


def refusal(place: Place, fact: str, remedy: str) -> UsageError:
    """Builds the error for a script's variable that a lost worker would reset."""
    return UsageError(
        f"The script's `{place.spelling}` {fact}, so a lost worker would change what the job trains. {remedy}. "
        f"If it may start again after a restart, submit with --ignore {shlex.quote(place.spelling)}."
    )


def _tensors(value: Any) -> list[torch.Tensor]:
    if issubclass(type(value), torch.nn.Module):
        return list(value.parameters())
    return [value] if issubclass(type(value), torch.Tensor) else []
