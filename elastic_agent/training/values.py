"""Saves and restores the plain values that a script declares with `job.state()` or `elastic_agent.state()`."""

from __future__ import annotations

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import torch

from elastic_agent.protocol.errors import UsageError
from elastic_agent.training import changes


class DeclaredValues:
    """Gives a state dict to the namespace of `job.state()`. A value that a loaded state lacks keeps its first value."""

    def __init__(self, initial: Mapping[str, Any], device: torch.device) -> None:
        self.namespace, self._declared, self._device = SimpleNamespace(**initial), set(initial), device
        self.state_dict()  # This finds now what would fail at the first checkpoint.

    def state_dict(self) -> dict[str, Any]:
        return pack(self.namespace, "job.state()")

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in vars(self.namespace).keys() - state.keys() - self._declared:
            delattr(self.namespace, name)
        unpack(self.namespace, state, self._device)


def pack(namespace: SimpleNamespace, caller: str) -> dict[str, Any]:
    packed = {}
    for name, value in vars(namespace).items():
        try:
            packed[name] = changes.packed(value)
        except changes.NotPlain:
            raise UsageError(
                f"{caller} cannot save {name}. Keep only numbers, strings, tensors, small lists and "
                "dictionaries of those, and objects with a state_dict in it."
            ) from None
    return packed


def unpack(namespace: SimpleNamespace, packed: Mapping[str, Any], device: torch.device) -> None:
    for name, each in packed.items():
        setattr(namespace, name, changes.unpacked(getattr(namespace, name, None), each, device))
