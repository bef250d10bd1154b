"""Gives `state_dict()` and `load_state_dict()` to tensors, arrays, generators, dictionaries and lists."""

from __future__ import annotations

import random
import sys
from typing import Any

import torch

from elastic_agent.checkpoint import tree


def has_state_dict(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def is_array(value: object) -> bool:
    numpy = sys.modules.get("numpy")
    return bool(numpy and type(value) is numpy.ndarray and value.dtype.kind in "biufc")  # type: ignore[attr-defined]


class InPlace:
    """Gives a plain value a state dict. Loading mutates the value, so all variables that refer to it see the change."""

    def __init__(self, value: Any) -> None:
        self.value = value

    @staticmethod
    def suits(value: object) -> bool:
        return isinstance(value, torch.Tensor | dict | list) or is_array(value) or generator_state(value) is not None

    def state_dict(self) -> dict[str, Any]:
        return {"value": generator_state(self.value) or self.value}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if generator_state(self.value) is not None:
            set_generator_state(self.value, state["value"])
        elif _filled(self.value, state["value"]) is not self.value:
            raise ValueError("Its shape or type has changed")


def _filled(present: Any, loaded: Any) -> Any:
    """Copies `loaded` into `present` and returns `present`. If their types or shapes differ, returns `loaded`."""
    if isinstance(present, dict) and isinstance(loaded, dict):
        entries = {key: _filled(present.get(key), value) for key, value in loaded.items()}
        present.clear()
        present.update(entries)
    elif isinstance(present, list) and isinstance(loaded, list):
        present[:] = [_filled(present[at] if at < len(present) else None, each) for at, each in enumerate(loaded)]
    elif isinstance(present, torch.Tensor) and isinstance(loaded, torch.Tensor) and _alike(present, loaded):
        tree.local_part(present).detach().copy_(tree.local_part(loaded))
    elif is_array(present) and is_array(loaded) and _alike(present, loaded):
        present[...] = loaded
    else:
        return loaded
    return present


def _alike(one: Any, other: Any) -> bool:
    return bool(one.shape == other.shape and one.dtype == other.dtype)


def generator_state(value: Any) -> Any:
    """Returns a random generator's state as plain values, or None if `value` is not a generator that has a state."""
    if isinstance(value, random.Random):
        return None if isinstance(value, random.SystemRandom) else value.getstate()
    if isinstance(value, torch.Generator):
        return bytes(value.get_state().tolist())
    if numpy := sys.modules.get("numpy.random"):
        if isinstance(value, numpy.RandomState):
            return _listed(value.get_state(legacy=False))
        if isinstance(value, numpy.Generator):
            return _listed(value.bit_generator.state)
    return None


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, torch.Generator):
        generator.set_state(torch.tensor(list(state), dtype=torch.uint8, device="cpu"))
    elif hasattr(generator, "bit_generator"):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)


def _listed(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _listed(value) for key, value in state.items()}
    return state.tolist() if hasattr(state, "tolist") else state
