"""Keeps on every rank a copy of what callbacks collect on rank 0 only, such as a best score, for its successor."""

from __future__ import annotations

import io
import pickle
from collections.abc import Iterator
from typing import Any

import torch

_MOST_BYTES = 2**18
_PLAIN = ("builtins", "collections", "numpy", "torch")
_TOO_LARGE = b""

_Name = tuple[int, str]  # The index of a callback, and an attribute.


class Rank0Copy:
    """A callback may refer to the `model`, which every rank has."""

    def __init__(self, callbacks: list[object], model: object) -> None:
        self._callbacks, self._model = callbacks, model
        self._large: dict[_Name, int] = {}  # Finding a value too large is slow, so its id is remembered.
        self._known: dict[_Name, bytes] = {}  # Rank 0's values, as they were last sent.
        self.begin()

    def begin(self) -> None:
        """From now on, an attribute that this rank changes is one that it keeps up by itself."""
        self._first, self._own = dict(self._read()), set[_Name]()

    def changes(self, everything: bool) -> bytes:
        """Returns on rank 0 what the other ranks are to `note`."""
        changed = {name: value for name, value in self._read() if everything or self._known.get(name) != value}
        self._known |= changed
        return pickle.dumps(changed) if changed else b""

    def note(self, changes: bytes) -> None:
        self._known |= pickle.loads(changes) if changes else {}
        self._find_own()

    def inherit(self) -> str | None:
        """Gives this rank's callbacks the last rank 0's values. Returns the name of one that was too large to copy."""
        self._find_own()
        for (index, attribute), value in self._known.items():
            if (index, attribute) not in self._own and value != self._first.get((index, attribute)):
                if value == _TOO_LARGE:
                    return f"{type(self._callbacks[index]).__name__}.{attribute}"
                vars(self._callbacks[index])[attribute] = pickle.loads(value)
        return None

    def _find_own(self) -> None:
        self._own |= {name for name, value in self._read() if value != self._first.get(name)}

    def _read(self) -> Iterator[tuple[_Name, bytes]]:
        """Yields the pickled attributes, without those that hold a file, a tracker or another such object."""
        for index, callback in enumerate(self._callbacks):
            for attribute, value in [pair for pair in vars(callback).items() if pair[1] is not self._model]:
                name = index, attribute
                try:
                    yield name, _TOO_LARGE if self._large.get(name) == id(value) else _pickled(value)
                except OverflowError:
                    self._large[name] = id(value)
                    yield name, _TOO_LARGE
                except (pickle.PicklingError, TypeError, AttributeError):
                    continue


class _Limited(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > _MOST_BYTES:
            raise OverflowError
        return super().write(data)


class _PlainPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.nn.Module) or (isinstance(value, torch.Tensor) and value.ndim):
            raise OverflowError
        if isinstance(value, torch.Tensor):
            return torch.tensor, (value.item(),)
        module = value.__module__ if callable(value) else type(value).__module__
        if str(module).partition(".")[0] not in _PLAIN:
            raise pickle.PicklingError
        return NotImplemented


def _pickled(value: object) -> bytes:
    _PlainPickler(file := _Limited(), protocol=4).dump(value)
    return file.getvalue()
