"""Undoes what an interrupted piece of work has changed. It is taken before every step, so it copies little."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import torch

from elastic_agent.checkpoint.fingerprint import fingerprint, is_plain, sample
from elastic_agent.data import generators
from elastic_agent.training.changes import holds_array

_DEPTH, _MOST_ITEMS = 3, 1000
_LARGEST_COPIED = 2**20
_MODULE_PARTS = frozenset(vars(torch.nn.Module())) - {"training"}


class Rollback:
    """Remembers the attributes of `objects`, the buffers of `modules`, and with `random` the global generators.

    Containers are followed three levels deep. A long list is taken to be a history, which only grows.
    """

    def __init__(self, objects: Iterable[object], modules: Iterable[torch.nn.Module] = (), random: bool = True) -> None:
        self._undo: list[Callable[[], object]] = []
        self._random = generators.get_state() if random else None
        self._tensors: list[torch.Tensor] = []
        for each in objects:
            self._remember_attributes(each)
        for part in (part for module in modules for part in module.modules() if part._buffers):
            self._remember_dict(part._buffers, 0)
            # Attention masks are large, and never change.
            self._tensors += [each for each in part._buffers.values() if each is not None and each.dtype != torch.bool]
        self._tensors = [each for each in self._tensors if not torch.nn.parameter.is_lazy(each)]
        self._copies = [each.detach().clone() for each in self._tensors]

    def restore(self) -> None:
        for undo in self._undo:
            undo()
        for tensor, copy in zip(self._tensors, self._copies, strict=True):
            with contextlib.suppress(RuntimeError):  # An expanded tensor cannot have been written to.
                tensor.detach().copy_(copy)
        generators.set_state(self._random)

    def _remember_attributes(self, holder: object) -> None:
        attributes = getattr(holder, "__dict__", {})
        parts = _MODULE_PARTS if isinstance(holder, torch.nn.Module) else ()
        # A wrapper or a loader that a regroup has replaced stays replaced, so other objects are left as they are.
        plain = {name: value for name, value in attributes.items() if name not in parts and _is_plain(value)}
        names = set(attributes)

        def undo() -> None:
            for name in [name for name in attributes.keys() - names if _is_plain(attributes[name])]:
                del attributes[name]
            attributes.update({name: value for name, value in plain.items() if _is_plain(attributes.get(name))})

        self._undo.append(undo)
        for value in plain.values():
            self._remember(value, _DEPTH)

    def _remember(self, value: Any, depth: int) -> None:
        if isinstance(value, torch.Tensor):
            if not value.requires_grad and value.layout == torch.strided and value.nbytes <= _LARGEST_COPIED:
                self._tensors.append(value)
        elif isinstance(value, list) and len(value) > _MOST_ITEMS:
            length = len(value)
            self._undo.append(lambda: value.__delitem__(slice(length, None)))
        elif isinstance(value, list | deque | set):
            items, add = list(value), value.update if isinstance(value, set) else value.extend
            self._undo += [value.clear, lambda: add(items)]
        elif isinstance(value, dict) and depth and len(value) <= _MOST_ITEMS:
            self._remember_dict(value, depth)

    def _remember_dict(self, value: dict[Any, Any], depth: int) -> None:
        items = dict(value)
        self._undo += [value.clear, lambda: value.update(items)]
        for each in items.values() if depth else ():
            self._remember(each, depth - 1)


class Weights:
    """Notices the changes by a callback that a `Rollback` cannot undo, after which the callback must not run again.

    It may refer to the `model` and the `trainer`. The model is compared only if it is `watched`, which takes longer.
    """

    def __init__(self, callback: object, model: torch.nn.Module, trainer: Any, watched: bool) -> None:
        self._callback, self._model = callback, model
        self._shared = trainer, model, trainer.model, getattr(trainer, "model_wrapped", None)
        self._before = self._mark() if watched else None

    def changed(self) -> str | None:
        """Names the model if it has changed, or any model that the callback keeps, such as an average."""
        for name, value in getattr(self._callback, "__dict__", {}).items():
            if not any(value is each for each in self._shared):
                parts = [value, *getattr(value, "__dict__", {}).values()]
                if any(isinstance(each, torch.nn.Module | dict) and holds_array(each) for each in parts):
                    return f"{type(self._callback).__name__}.{name}"
        return None if self._before is None or self._before == self._mark() else "the model"

    def _mark(self) -> int:
        tensors = *self._model.parameters(), *self._model.buffers()
        return fingerprint([sample(each) for each in tensors if is_plain(each)], ())


def _is_plain(value: object) -> bool:
    return value is None or isinstance(value, int | float | str | tuple | list | dict | set | deque | torch.Tensor)
