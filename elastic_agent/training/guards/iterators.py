"""Stops a script that carries an iterator from one step to the next, since a new process would start it again.

A DataLoader's iterator is seen as it is drawn from. Any other is found in the script's variables.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import gc
import inspect
import traceback
import types
import weakref
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from elastic_agent import torch_private
from elastic_agent.checkpoint.stateful import has_state_dict
from elastic_agent.protocol.errors import UsageError
from elastic_agent.protocol.spec import is_ignored
from elastic_agent.recovery.state import Tracked
from elastic_agent.training.guards.late_state import refusal
from elastic_agent.training.guards.source import SourceCode, names_in, words_in
from elastic_agent.training.variables import Place, ScriptVariables, held_by, is_data

_FACT = "is an iterator that keeps its position from one step to the next"
_REMEDY = (
    "Put its samples in the dataset of job.steps(), choose them by step.index or with torch.randint(), or draw them "
    "from a tracked object whose state_dict() holds the position"
)

_active: Callable[[], CarriedIterators | None] = lambda: None  # noqa: E731


class CarriedIterators:
    """`found` is what the script held when its set-up ended."""

    def __init__(
        self,
        script: ScriptVariables,
        source: SourceCode,
        found: list[tuple[Place, Any]],
        tracked: Tracked,
        ignore: Collection[str],
    ) -> None:
        self._script, self._source, self._ignore = script, source, ignore
        # The job saves an untracked object with state_dict() too, unless it is a DataLoader.
        untracked = (value for _, value in found if not issubclass(type(value), type | DataLoader))
        saved = [*tracked.of_type(object), *(each for each in untracked if has_state_dict(type(each)))]
        self._saved = [each for each in saved if not isinstance(each, torch.nn.Module | torch.optim.Optimizer)]
        self._variables = [
            place
            for place, value in found
            if place.name == place.root and (value is None or issubclass(type(value), Iterator))
        ]
        self._counts: dict[tuple[str, str], int] = {}
        self._fresh: weakref.WeakSet[Any] = weakref.WeakSet()  # The loaders' iterators that this step has started.
        self._judged: weakref.WeakSet[Any] = weakref.WeakSet()
        self._unseeded: weakref.WeakSet[Any] = weakref.WeakSet()  # Their start drew from the global generator.
        self._error: UsageError | None = None

    def begin(self) -> None:
        global _active
        _install()
        _active = weakref.ref(self)
        for name in _zipped(self._source.loop):
            if not is_ignored(name, self._ignore) and self._source.effect_of(name):
                raise refusal(_named(name), f"comes from zip(), which {_FACT}", _REMEDY)

    def step_ends(self) -> None:
        self._fresh.clear()
        self.check_loaders()

    def check_loaders(self) -> None:
        """The error waits until here, since the draw may have been in another thread or under an `except`."""
        if self._error:
            raise self._error

    def check_variables(self) -> None:
        for place in self._variables:
            value = None
            with contextlib.suppress(LookupError, AttributeError):  # The script may have deleted it.
                value = place.get()
            if is_ignored(place.name, self._ignore) or not self._has_position(place.name, value):
                continue
            if self._source.effect_of(place.last_word.rpartition(".")[2]) and not self._is_saved(value):
                raise refusal(place, _FACT, _REMEDY)

    def started(self, iterator: object, loader: DataLoader[Any]) -> None:
        self._fresh.add(iterator)
        if loader.generator is None:
            self._unseeded.add(iterator)

    def drawn(self, iterator: object) -> None:
        if iterator in self._fresh or iterator in self._judged:
            return
        self._judged.add(iterator)
        frames = [frame for frame, _ in traceback.walk_stack(inspect.currentframe())][1:]  # Its own would be a cycle.
        if any(frame.f_globals.get("__name__", "").startswith("elastic_agent.data.") for frame in frames):
            return
        # The garbage collector does not show what a running generator holds.
        running = [frame for frame in frames if frame.f_code.co_flags & inspect.CO_GENERATOR]
        readers = {id(frame.f_locals.get("self")) for frame in running}
        if self._is_saved(iterator) or not readers.isdisjoint(map(id, self._saved)):
            if iterator in self._unseeded and not is_ignored("DataLoader", self._ignore):
                fact = "in a tracked object draws a random number when it starts, as it would again in a new worker"
                self._error = refusal(_named("DataLoader"), fact, "Give it `generator=torch.Generator()`")
            return
        holders = [
            place
            for place, value in self._script.walk(is_data)
            if issubclass(type(value), Iterator)
            and (getattr(value, "gi_frame", None) in running or id(iterator) in held_by([value]))
        ] or [_named("DataLoader")]
        if not any(is_ignored(place.name, self._ignore) for place in holders):
            self._error = refusal(holders[0], _FACT, _REMEDY)

    def _has_position(self, name: str, value: object) -> bool:
        """A generator that only draws from the global generators has none. Loaders are left to `drawn`."""
        if not isinstance(value, types.GeneratorType):
            return issubclass(type(value), Iterator) and type(value).__module__ in ("builtins", "itertools", "_io")
        variables = inspect.getgeneratorlocals(value)
        counts = {(name, key): each for key, each in variables.items() if type(each) is int}
        counting = any(self._counts.setdefault(key, each) != each for key, each in counts.items())
        return counting or any(self._has_position(f"{name}.", each) for each in gc.get_referents(value))

    def _is_saved(self, iterator: object) -> bool:
        """Whether a saved object holds the iterator, or the iterator is a generator that reads such an object."""
        if id(iterator) in held_by(self._saved):
            return True
        sources = {id(each) for each in self._saved if hasattr(each, "__iter__") or hasattr(each, "__next__")}
        return bool(sources and isinstance(iterator, types.GeneratorType) and sources & held_by([iterator]))


@functools.cache
def _install() -> None:
    torch_private.before_each_start(lambda *start: guard.started(*start) if (guard := _active()) else None)
    torch_private.before_each_draw(lambda iterator: guard.drawn(iterator) if (guard := _active()) else None)


def _zipped(loop: ast.For | None) -> list[str]:
    """Returns `x` if the loop is `for step, x in zip(job.steps(...), source)`."""
    match loop:
        case ast.For(target=ast.Tuple(elts=targets), iter=ast.Call(func=ast.Name(id="zip"), args=sources)):
            others = [target for target, each in zip(targets, sources, strict=False) if "steps" not in words_in(each)]
            if len(others) < len(sources):
                return sorted(name for each in others for name in names_in(each, ast.Store))
    return []


def _named(name: str) -> Place:
    return Place(name, name, name, False, lambda: None)
