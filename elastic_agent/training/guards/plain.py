"""Watches the numbers inside a script's objects and containers, and the containers in which it collects numbers."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterator
from typing import Any

import torch

from elastic_agent.training.guards.source import SourceCode
from elastic_agent.training.guards.watched import Watched
from elastic_agent.training.variables import Place

_MOST_VALUES = 50_000
_ATOMS = (type(None), bool, int, float, str)
_COLLECTIONS = (list, deque, dict, defaultdict, OrderedDict, Counter)
_GONE = LookupError, AttributeError, TypeError, ValueError


class WatchedNumber(Watched):
    """A number such as `self.updates` or `state["best"]`. Booleans are skipped, as they often describe one process."""

    def __init__(
        self, place: Place, value: float | None, holder_outline: dict[Any, object], source: SourceCode
    ) -> None:
        super().__init__(place)
        self._first, self._outline, self._source = value, holder_outline, source

    @staticmethod
    def suits(value: Any) -> bool:
        return type(value) in (int, float, type(None)) and not is_clock(value)

    def mark(self) -> object:
        return repr(self._number())

    def save(self) -> Any:
        return {"first": self._first, "value": self._number()}

    def load(self, state: Any) -> None:
        # If the set-up now gives a different initial value, the user has changed a setting, so keep the new value.
        if self.place.put and repr(state["first"]) == repr(self._first):
            self.place.put(state["value"])

    def _number(self) -> float | None:
        with contextlib.suppress(*_GONE):
            value = self.place.get()
            if getattr(value, "shape", None) == ():  # A number becomes a scalar tensor after `self.total += loss`.
                value = value.item()
            # An integer that replaces None is often a rank, a size or a handle, so it is not saved.
            is_number = type(value) is float or (type(value) is int and self._first is not None)
            if is_number and value != self._first and not is_clock(value) and not self._describes_cache():
                return value  # type: ignore[no-any-return]
        return self._first

    def _describes_cache(self) -> bool:
        """Whether the number says that a cache is filled. If it were restored, a new process would never fill it."""
        now = outline(self.place.holder()) if self.place.holder else {}
        made = {name for name, shape in now.items() if name not in self._outline or self._outline[name] != shape}
        return bool(made) and self._source.makes(self.place.last_word, made)


class WatchedHistory(Watched):
    """A list or dictionary that the set-up left empty, such as a history of losses. Only plain values are saved."""

    @staticmethod
    def suits(value: Any) -> bool:
        return type(value) in _COLLECTIONS and not value

    def mark(self) -> object:
        return bool(self.save())

    def save(self) -> Any:
        with contextlib.suppress(*_GONE):
            rows = self.place.get()
            # A list of strings, such as the names of files to delete, usually describes what one rank did.
            if type(rows) in _COLLECTIONS and 0 < len(rows) <= _MOST_VALUES and not _begins_with_text(rows):
                return _plain(rows, itertools.count())
        return None

    def load(self, state: Any) -> None:
        rows = self.place.get()
        if state and type(rows) in _COLLECTIONS and isinstance(rows, dict) == isinstance(state, dict):
            rows.clear()
            (rows.update if isinstance(rows, dict) else rows.extend)(_restored(state))


def is_clock(value: object) -> bool:
    """Whether `value` is a recent reading of `time.time()` or `time.monotonic()`."""
    if type(value) is not float:
        return False
    return any(0 <= now - value < min(1e5, now / 10) for now in (time.time(), time.monotonic()))


def outline(holder: Any) -> dict[Any, object]:
    """Maps each part of an object that is not a scalar or a string to its shape, or to None if it has no shape."""
    parts = holder if isinstance(holder, dict) else getattr(holder, "__dict__", {})
    if isinstance(holder, torch.nn.Module):
        parts = parts | dict(holder.named_buffers(recurse=False))
    shapes = {name: getattr(each, "shape", None) for name, each in parts.items() if not isinstance(each, _ATOMS)}
    return {name: shape for name, shape in shapes.items() if shape != ()}


def _begins_with_text(rows: Any) -> bool:
    return not isinstance(rows, dict) and isinstance(rows[0], str)


def _plain(value: Any, count: Iterator[int], depth: int = 0) -> Any:
    """Copies a history. Ranks must save equally many tensors, so a scalar tensor becomes a frozenset with its value."""
    if next(count) > _MOST_VALUES or depth > 3:
        raise ValueError("It is too large.")
    if type(value) in _ATOMS:
        return value
    if type(value) in (dict, list, tuple) or not depth:
        if isinstance(value, dict):
            return {_plain(key, count, depth + 1): _plain(each, count, depth + 1) for key, each in value.items()}
        return (tuple if type(value) is tuple else list)(_plain(each, count, depth + 1) for each in value)
    if value.shape != ():
        raise TypeError("It is no number.")
    if isinstance(value, torch.Tensor):
        return frozenset([(value.item(), value.dtype, value.device.type)])
    return _plain(value.item(), count, depth)


def _restored(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _restored(each) for key, each in value.items()}
    if isinstance(value, frozenset):
        ((number, dtype, device),) = value
        return torch.tensor(number, dtype=dtype, device=device if torch.cuda.is_initialized() else "cpu")
    return type(value)(map(_restored, value)) if isinstance(value, list | tuple) else value
