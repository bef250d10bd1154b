"""Saves and restores the global random generators of Python, NumPy and torch, in a form that `weights_only` loads."""

from __future__ import annotations

import contextlib
import random
import sys
from collections.abc import Iterator
from typing import Any

import torch


def get_state() -> dict[str, Any]:
    """Returns the state of the global generators, including that of the current GPU if CUDA is in use."""
    state = {"python": random.getstate(), "torch": torch.get_rng_state()}
    if numpy := sys.modules.get("numpy"):  # A worker need not have it.
        parts = numpy.random.get_state()
        state["numpy"] = tuple(part.tolist() if isinstance(part, numpy.ndarray) else part for part in parts)
    return state | ({"cuda": torch.cuda.get_rng_state()} if torch.cuda.is_initialized() else {})


def set_state(state: dict[str, Any] | None) -> None:
    if state:
        random.setstate(state["python"])
        if "numpy" in state:
            import numpy

            numpy.random.set_state(state["numpy"])
        torch.set_rng_state(state["torch"])
        if "cuda" in state and torch.cuda.is_initialized():
            torch.cuda.set_rng_state(state["cuda"])


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Restores the global generators after the block, so that its seeds and draws affect nothing later."""
    state = get_state()
    try:
        yield
    finally:
        set_state(state)
