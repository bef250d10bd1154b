"""Watches untracked generators, objects and tensors for a change, and saves and restores them."""

from __future__ import annotations

import weakref
from abc import ABC, abstractmethod
from typing import Any

import torch

from elastic_agent import torch_private
from elastic_agent.checkpoint import tree
from elastic_agent.checkpoint.fingerprint import fingerprint, sample
from elastic_agent.checkpoint.stateful import generator_state, is_array, set_generator_state
from elastic_agent.training.variables import Place

# A tensor up to this size is saved as plain numbers, so that it may differ between ranks, as a running loss does.
_SMALL = 256
_MOST_GROWN = 4096


class Watched(ABC):
    """A value of the script's that is not tracked, and becomes part of the job's state if it changes."""

    def __init__(self, place: Place) -> None:
        self.place = place
        self._start: object = None

    def begin(self) -> None:
        """Takes the current value as the baseline for `changed`."""
        self._start = self.mark()

    def changed(self) -> bool:
        return self.mark() != self._start

    @abstractmethod
    def mark(self) -> object:
        """Returns a cheap summary that differs when the value has changed."""

    @abstractmethod
    def save(self) -> Any: ...

    @abstractmethod
    def load(self, state: Any) -> None: ...


class WatchedObject(Watched):
    """An object with `state_dict()`, other than a module. A module's tensors are watched one by one."""

    def __init__(self, place: Place, value: Any) -> None:
        super().__init__(place)
        self.value = value

    def mark(self) -> object:
        layout, tensors = tree.split(self.save())
        return layout.tree, fingerprint(map(sample, tensors), ())

    def save(self) -> Any:
        return self.value.state_dict()

    def load(self, state: Any) -> None:
        self.value.load_state_dict(state)


class WatchedGenerator(WatchedObject):
    def mark(self) -> object:
        return self.save()

    def save(self) -> Any:
        return generator_state(self.value)

    def load(self, state: Any) -> None:
        set_generator_state(self.value, state)


class WatchedTensor(Watched):
    """A tensor or an array, which the script changes in place or replaces with a new one, as in `a = 0.9 * a + b`.

    The script's variable is never assigned to. A new process loads the state into the tensor that its set-up made.
    """

    def __init__(self, place: Place, value: Any) -> None:
        super().__init__(place)
        self.has_alias = False  # Whether the set-up gave the same tensor another name too.
        self._note(value)

    def begin(self) -> None:
        self._note(self.place.get())
        super().begin()

    def mark(self) -> object:
        tensor = self.tensor()
        writes = torch_private.write_count(tensor) if tensor.numel() > _MOST_GROWN and not tensor.is_inference() else 0
        return writes, fingerprint([sample(tensor)], ())

    def changed(self) -> bool:
        # If the old tensor is still in use elsewhere, the name was only reused, as when a batch takes a dataset's name.
        return self._fits() and not (self.replaced() and self._memory() is not None) and super().changed()

    def replaced(self) -> bool:
        return memory_of(self.place.get()) is not self._memory()

    def tensor(self) -> torch.Tensor:
        return _as_tensor(self.place.get())

    def save(self) -> Any:
        """Saves a placeholder if the value no longer fits, since all ranks' states must have the same tensors."""
        if not self._fits():
            return {"values": None if self._small else torch.zeros((), dtype=self._dtype).expand(self._shape)}
        tensor = self.tensor().detach()
        values = tensor.flatten().tolist() if self._small else tensor.to(self._dtype)
        return {"values": values, "dtype": tensor.dtype, "shape": tensor.shape, "replaced": self.replaced()}

    def load(self, state: Any) -> None:
        if "dtype" not in state or not self._fits():
            return
        values = torch.as_tensor(state["values"], dtype=state["dtype"]) if self._small else state["values"]
        values = values.view(state["shape"]) if self._small else values.to(state["dtype"])
        present = self.place.get()
        if isinstance(present, torch.Tensor) and (state["replaced"] or self.replaced()):
            present.data = values.to(present.device, copy=True)  # Its memory may be shared with another tensor.
        elif not self.replaced() or present.base is None:
            tree.local_part(self.tensor()).detach().copy_(tree.local_part(values))

    def _note(self, value: Any) -> None:
        tensor = _as_tensor(value)
        self._shape, self._dtype, self._memory = tensor.shape, tensor.dtype, weakref.ref(memory_of(value))
        # A sharded parameter does not count, since a rank may have no rows of it that could change.
        self.is_parameter = isinstance(value, torch.nn.Parameter) and not tree.is_sharded(value)
        self._small = tensor.numel() <= _SMALL and not tree.is_sharded(tensor)

    def _fits(self) -> bool:
        """Whether the script still holds a tensor here, with a shape that can be restored."""
        try:
            value = self.place.get()
        except (LookupError, AttributeError, TypeError, ValueError):
            return False
        if not is_tensor(value):
            return False
        # A module's tensor that changes its shape is a cache.
        may_grow = self._small and isinstance(value, torch.Tensor) and not self.place.in_module
        return bool(value.shape == self._shape or (may_grow and value.numel() <= _MOST_GROWN))


def is_tensor(value: Any) -> bool:
    """Whether `value` is a dense tensor or array that can be saved and written to."""
    if is_array(value):
        return bool(value.flags.writeable and value.dtype.isnative and min(value.strides, default=0) >= 0)
    plain = type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided
    return (plain and not value.is_quantized) or tree.is_sharded(value)


def memory_of(value: Any) -> Any:
    """Returns an object that stays alive for as long as anything uses the memory of this tensor or array."""
    if isinstance(value, torch.Tensor):
        return tree.local_part(value).untyped_storage()
    return value if value.base is None or not is_array(value.base) else value.base


def _as_tensor(value: Any) -> torch.Tensor:
    return value if isinstance(value, torch.Tensor) else torch.from_numpy(value)
