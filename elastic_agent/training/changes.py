"""Saves what training changes besides the model and its optimizer: a teacher, an average, a callback's count.

A script's set-up runs again after a restart, so only what differs from the set-up's result is saved. It is put back
in place or as an attribute, and never by assigning to one of the script's variables.
"""

from __future__ import annotations

import ast
import contextlib
import copy
import itertools
import sys
import time
import types
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from elastic_agent.checkpoint.fingerprint import fingerprint, is_plain
from elastic_agent.checkpoint.stateful import generator_state
from elastic_agent.checkpoint.tree import is_numpy
from elastic_agent.protocol.errors import UsageError
from elastic_agent.protocol.spec import is_ignored
from elastic_agent.training import variables

_ATOMS = (type(None), bool, int, float, str)
_MOST_ITEMS = 50_000  # Anything larger is taken for data.
# These libraries keep state in attributes, such as AdaLoRA's importance scores.
_LIBRARIES = ("peft", "trl")
_WRAPPERS = {"DistributedDataParallel": "module", "OptimizedModule": "_orig_mod"}


class NotPlain(Exception):
    """The value holds something other than tensors, numbers, strings and containers of those."""


def packed(value: Any, storages: Collection[int] = ()) -> dict[str, Any]:
    """Returns a value, or an object's `state_dict`, in a form that loads without running code.

    Tensors are not copied. A tensor in one of `storages` is saved elsewhere, and so does not count as plain.
    """
    count, on_device = itertools.count(), False

    def plain(item: Any) -> Any:
        nonlocal on_device
        if next(count) > _MOST_ITEMS:
            raise NotPlain
        if type(item) in _ATOMS:
            return item
        if isinstance(item, torch.Tensor) and is_plain(item) and _storage(item) not in storages:
            on_device |= item.device.type != "cpu"
            return item.detach()
        if is_numpy(item) and item.dtype.kind in "biuf" and item.size <= 2**20:
            return sys.modules["numpy"].array(item) if item.ndim else item.item()
        if isinstance(item, dict):
            return {plain(key): plain(part) for key, part in item.items()}
        if isinstance(item, list | deque) or type(item) in (tuple, set):
            return (list if isinstance(item, list | deque) else type(item))(map(plain, item))
        raise NotPlain

    return {"value": plain(value.state_dict() if _loads_itself(value) else value), "on_device": on_device}


def unpacked(current: Any, saved: Mapping[str, Any], device: torch.device, storages: Collection[int] = ()) -> Any:
    """Returns the saved value. Where possible, that is `current` itself, changed in place."""

    def put(old: Any, new: Any) -> Any:
        if isinstance(new, torch.Tensor):
            if not isinstance(old, torch.Tensor) or _storage(old) in storages:
                return new.to(device if saved["on_device"] else "cpu", copy=True)
            if (old.shape, old.dtype) != (new.shape, new.dtype) or 0 in old.stride():
                old.data = new.to(old.device, copy=True)
            else:
                old.detach().copy_(new)
            return old
        if is_numpy(new, ("ndarray",)) and is_numpy(old, ("ndarray",)) and old.shape == new.shape:
            old[...] = new
            return old
        if isinstance(new, dict):
            old = old if isinstance(old, dict) else {}
            items = {key: put(old.get(key), part) for key, part in new.items()}
            old.clear()
            old.update(items)
            return old
        if isinstance(new, list | tuple):
            earlier = itertools.chain(old if isinstance(old, variables.SEQUENCES) else (), itertools.repeat(None))
            parts = type(new)(map(put, earlier, new))
            if isinstance(new, list) and isinstance(old, list | deque):
                old.clear()
                old.extend(parts)
                return old
            return parts
        if isinstance(new, set) and isinstance(old, set):
            old.clear()
            old.update(new)
            return old
        return copy.copy(new)

    if _loads_itself(current):
        current.load_state_dict(put(None, saved["value"]))
        return current
    return put(current, saved["value"])


class _Reach(variables.ScriptVariables):
    """Walks what can be reached from the given objects, and from the variables that the script has now."""

    most_values = 2_000_000  # A large model has many parts, and none may be missed.

    def __init__(self, given: Mapping[str, object]) -> None:
        vars(self).update(vars(variables.ScriptVariables.running()))
        self._given = given
        self.getters = {name: get for name, (_, get) in super()._roots().items()}

    def _roots(self) -> dict[str, tuple[Any, Callable[[], Any]]]:
        roots: dict[str, tuple[Any, Callable[[], Any]]] = {}
        for name, value in self._given.items():
            roots[f"the {name}"] = value, lambda: None
        for name, get in self.getters.items():
            with contextlib.suppress(KeyError, AttributeError):  # The script may have deleted it.
                roots[name] = get(), get
        return {name: (_bare(value), get) for name, (value, get) in roots.items()}

    def _has_own_class(self, value: object) -> bool:
        given = any(value is each for each in self._given.values())
        return given or type(value).__module__.partition(".")[0] in _LIBRARIES or super()._has_own_class(value)

    def _below(self, place: variables.Place, value: Any) -> Iterator[tuple[variables.Place, Any]]:
        # A model has wrappers at some world sizes only, and must have one name at all of them.
        return ((below, _bare(part)) for below, part in super()._below(place, value))


class ChangedState:
    """Finds what has changed since it was made, which must be after the set-up and before a checkpoint is loaded.

    `given` names objects to look into, the first of which is the model. The objects in `known` are saved elsewhere.
    """

    def __init__(self, given: Mapping[str, object], known: Iterable[object], ignore: Iterable[str]) -> None:
        self._reach, self._model, self._ignore = _Reach(given), next(iter(given.values()), None), tuple(ignore)
        self._known = {id(each): each for each in known}
        self._storages = {_storage(each) for each in self._known.values() if isinstance(each, torch.Tensor)} - {0}
        self._first: dict[str, Any] = {}
        self._names: dict[int, str] = {}
        found, states = self._read()
        # Only a tensor's type is remembered, so that the script can free the tensor.
        self._first = {name: value for name, value in found.items() if not isinstance(value, torch.Tensor)}
        self._first |= {name: torch.Tensor for name in found.keys() - self._first.keys() if name in states}
        self._names = {id(value): name for name, value in self._first.items() if has_identity(value)}
        self._digests = {name: _digest(state["value"]) for name, state in states.items()}
        self.generators = {name: each for name, each in found.items() if generator_state(each) is not None}

    def read(self) -> tuple[dict[str, Any], dict[str, tuple[Any, Any]]]:
        """Returns what to save, and the first and present values of what has changed and cannot be restored."""
        found, states = self._read()
        saved: dict[str, Any] = {}
        lost: dict[str, tuple[Any, Any]] = {}
        new: tuple[str, ...] = ()
        # An object that has made something which cannot be saved must make it again, so its flags start again too.
        unready = {_owner(name) for name in found.keys() - states.keys() if self._is_new(name, found[name])}
        for name, value in found.items():
            first, holder = self._first.get(name), found.get(_owner(name) or "")
            # Another module's global has a dot in its name too, and a closure holds variables.
            is_variable = holder is None or isinstance(holder, types.FunctionType)
            if isinstance(value, nn.Module) and not isinstance(first, nn.Module) and not name.startswith(new):
                if type(value) is type(self._model) and not is_variable:
                    saved[name], new = {"copy": True}, (*new, f"{name}.")
                elif any(_storage(each) not in self._storages for each in value.state_dict().values()):
                    lost[name] = first, value
            elif name in states and _digest(states[name]["value"]) != self._digests.get(name):
                if is_variable and not _fits(first, value):
                    lost[name] = first, value
                elif not (type(value) is bool and _owner(name) in unready):
                    saved[name] = states[name]
            elif is_variable and name in self._first and isinstance(value, torch.Tensor) and value.grad_fn:
                lost[name] = first, value
        return saved, {name: pair for name, pair in lost.items() if not _is_clock(pair[1])}

    def follows(self, name: str) -> bool:
        return name in self._first

    def of_newer_variables(self, ignore: Iterable[str]) -> ChangedState:
        """Returns a `ChangedState` that follows only what the script has come to hold since this one was made."""
        known = [*self._known.values(), *filter(has_identity, self._first.values())]
        return ChangedState({}, known, [*ignore, *(self._reach.getters.keys() & self._first.keys())])

    def counts(self, saved: Mapping[str, Any]) -> list[int]:
        """Returns how far each of the integers in a result of `read` has gone up."""
        pairs = ((self._first.get(name), state.get("value")) for name, state in saved.items())
        return [now - first for first, now in pairs if type(first) is type(now) is int]

    def load(self, saved: Mapping[str, Any], device: torch.device) -> None:
        found, _ = self._read()
        for name, state in saved.items():
            owner = found.get(_owner(name) or "")
            if is_ignored(name, self._ignore):
                continue
            if owner is None and name not in found:
                if holds_array(state.get("value")):
                    raise UsageError(
                        f"The job was saved with {name}, which the script no longer has before it trains. "
                        f"Put it back, or submit with --ignore '{name}'."
                    )
            elif "copy" in state:
                _assign(owner, name, copy.deepcopy(self._model))
                found, _ = self._read()
            elif (value := unpacked(found.get(name), state, device, self._storages)) is not found.get(name):
                _assign(owner, name, value)

    def _read(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Returns everything within reach by its name, and the packed state of whatever has one."""
        found, states, packs = {}, {}, {}

        def closed(value: Any) -> bool:
            if id(value) in self._known or isinstance(value, Dataset | DataLoader):
                return True
            if id(value) not in packs and not isinstance(value, nn.Module):
                # Any object may be here, and its `state_dict` may fail.
                with contextlib.suppress(Exception):
                    packs[id(value)] = packed(value, self._storages), value
            return id(value) in packs

        for place, value in self._reach.walk(closed):
            name = place.name
            if is_ignored(name, self._ignore) or getattr(value, "__class__", None) is type:
                continue
            if id(value) in self._known or self._names.get(id(value), name) != name:
                continue
            found[name] = value
            if not (isinstance(value, torch.Tensor) and value.grad_fn) and closed(value) and id(value) in packs:
                states[name] = packs[id(value)][0]
        return found, states

    def _is_new(self, name: str, value: Any) -> bool:
        return not isinstance(value, torch.Tensor | nn.Module) and self._first.get(name) is not value


def holds_array(value: Any) -> bool:
    """Returns whether the value holds a module or an array, and not only single numbers such as a running loss."""
    if isinstance(value, dict | list | tuple):
        return any(map(holds_array, value.values() if isinstance(value, dict) else value))
    is_array = isinstance(value, torch.Tensor) or is_numpy(value, ("ndarray",))
    return isinstance(value, nn.Module) or (is_array and value.ndim > 0)


def _bare(value: Any) -> Any:
    while inner := _WRAPPERS.get(type(value).__name__):
        value = getattr(value, inner)
    return value


def _storage(tensor: Any) -> int:
    return tensor.untyped_storage().data_ptr() if isinstance(tensor, torch.Tensor) and is_plain(tensor) else 0


def _loads_itself(value: Any) -> bool:
    return all(callable(getattr(type(value), name, None)) for name in ("state_dict", "load_state_dict"))


def has_identity(value: Any) -> bool:
    return type(value) not in (*_ATOMS, tuple, type)


def _fits(first: Any, value: Any) -> bool:
    """Returns whether a variable's first value can be turned into this one in place."""
    if isinstance(value, torch.Tensor):
        return first is torch.Tensor
    return type(first) is type(value) and has_identity(value) and not is_numpy(value, ("generic",))


def _is_clock(value: Any) -> bool:
    return type(value) is float and value > 1e3 and min(abs(value - time.time()), abs(value - time.monotonic())) < 1e5


def _digest(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.shape, fingerprint([value], ())
    if isinstance(value, dict):
        return {key: _digest(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_digest, value))
    return value.tobytes() if is_numpy(value, ("ndarray",)) else repr(value)


def _owner(name: str) -> str | None:
    """Returns the name of the object or container that holds the named value, or None for a variable."""
    owner = name.rpartition("[" if name.endswith("]") else ".")[0]
    return owner or None


def _assign(owner: Any, name: str, value: Any) -> None:
    if not name.endswith("]"):
        # A frozen dataclass cannot be assigned to, and a variable has no owner.
        with contextlib.suppress(AttributeError):
            setattr(owner, name.rpartition(".")[2], value)
    elif isinstance(owner, dict | list | deque):
        owner[ast.literal_eval(name.rpartition("[")[2][:-1])] = value
