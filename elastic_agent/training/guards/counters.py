"""Stops a new process if its plain variables would make it train differently from the process that it replaces.

The job never assigns to a script's variable, so it cannot restore `count` in `count += 1`. That matters only if the
count affects training, and only once a new process has to continue without it.
"""

from __future__ import annotations

import contextlib
import shlex
from collections.abc import Collection
from typing import Any

import torch

from elastic_agent.protocol.errors import UsageError
from elastic_agent.protocol.spec import is_ignored
from elastic_agent.training.guards.source import SourceCode
from elastic_agent.training.variables import Place

_REMEDY = "Compute it from step.index, or make `state = job.state({name}={value})` in the set-up and use state.{name}"


class Counters:
    """Watches the numeric variables that affect training. `found` is what the script held when its set-up ended."""

    def __init__(self, source: SourceCode, found: list[tuple[Place, Any]], ignore: Collection[str]) -> None:
        variables = {place.name: (place, value) for place, value in found if place.name == place.root}
        self._steering: dict[str, tuple[Place, str, str]] = {}
        for name, (place, value) in variables.items():
            is_counter = isinstance(value, int | float | None) and not is_ignored(name, ignore)
            if is_counter and (effect := source.effect_of_losing(name.rpartition(".")[2])):
                self._steering[name] = place, _shown(value), effect
        self._enumerated: tuple[str, str] | None = None
        if (index := source.enumerated()) and index not in ignore and (effect := source.effect_of(index)):
            self._enumerated = index, effect
        # Ignored variables that do not affect training, and so cannot explain a different learning rate or loss.
        self.harmless = {
            name
            for name, (_, value) in variables.items()
            if name in ignore
            and isinstance(value, int | float | list | torch.Tensor)
            and not source.effect_of(name.rpartition(".")[2])
        }

    def warnings(self) -> list[str]:
        return [
            f"The script's `{name}` {effect}, and cannot be restored. The job will stop at its first join or resume. "
            f"{_REMEDY.format(name=name, value=first)}."
            for name, first, effect in self._all()
        ]

    def state_dict(self) -> dict[str, str]:
        values = {}
        for name, (place, _, _) in self._steering.items():
            with contextlib.suppress(KeyError):  # The script may have deleted it.
                values[name] = _shown(place.get())
        return values

    def check(self, state: dict[str, str], step: int) -> None:
        """Raises if a saved counter differs from its value in this process, which must not have taken a step yet."""
        if self._enumerated:
            state = state | {self._enumerated[0]: str(step)}
        for name, first, effect in self._all():
            if state.get(name, first) != first:
                raise UsageError(
                    f"The script's `{name}` {effect}. It was {state[name]} at step {step}, and a new process begins "
                    f"with {first}, so the job cannot go on as before. {_REMEDY.format(name=name, value=first)}. "
                    f"If it may start again after a restart, submit with --ignore {shlex.quote(name)}."
                )

    def _all(self) -> list[tuple[str, str, str]]:
        """Returns each counter's name, its value in a new process, and its effect on training."""
        enumerated = [(self._enumerated[0], "0", self._enumerated[1])] if self._enumerated else []
        return enumerated + [(name, first, effect) for name, (_, first, effect) in self._steering.items()]


def _shown(value: object) -> str:
    return str(value) if isinstance(value, int | float | None) else f"a {type(value).__name__}"
