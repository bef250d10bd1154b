"""Finds the variables in which a script counts its steps, and sets them after a restart as a debugger would.

A loop that ends at `completed_steps >= max_train_steps` would otherwise count from 0 again and train too long.
"""

from __future__ import annotations

import contextlib
import ctypes
import dis
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from traceback import walk_stack
from types import CodeType, FrameType
from typing import Any

# Instructions before a comparison. Enough for `self.step + 1 >= self.config.limit`.
_REACH = 6


class Counters:
    """A counter is an integer that a caller of the loader compares, and that has gone up by one with every step."""

    def __init__(self, offsets: dict[str, int]) -> None:
        # How far each is ahead of the job's step.
        self.offsets = offsets

    def find(self) -> None:
        """Before the job's first step, when any integer may turn out to be one."""
        self.offsets = _visit(lambda key, value: value)

    def narrow(self, step: int) -> None:
        if self.offsets:
            now = _visit(lambda key, value: value)
            self.offsets = {key: by for key, by in self.offsets.items() if now.get(key, step + by) == step + by}

    def set(self, step: int) -> None:
        _visit(lambda key, value: step + self.offsets[key] if key in self.offsets else value)


def _visit(change: Callable[[str, int], int]) -> dict[str, int]:
    found = {}
    for frame, _ in walk_stack(None):
        code = frame.f_code
        # A generator between the script and the loader, such as a progress bar, has counts of its own.
        if code.co_flags & inspect.CO_GENERATOR or frame.f_globals.get("__name__", "").startswith("elastic_agent."):
            continue
        with _locals(frame) as variables:
            scopes = {"": frame.f_globals, f"{code.co_name}.": variables if code.co_name != "<module>" else {}}
            if (owner := variables.get("self")) is not None:
                scopes[f"{type(owner).__name__}."] = getattr(owner, "__dict__", {})
            for prefix, scope in scopes.items():
                for name in _compared(code):
                    if type(value := scope.get(name)) is int:
                        found[prefix + name] = scope[name] = change(prefix + name, value)
    return found


@contextlib.contextmanager
def _locals(frame: FrameType) -> Iterator[Any]:
    variables = frame.f_locals
    yield variables
    if sys.version_info < (3, 13) and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        # A function's are a copy, which would also keep this step's tensors alive.
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
        variables.clear()


@functools.cache
def _compared(code: CodeType) -> set[str]:
    instructions = list(dis.get_instructions(code))
    names: set[str] = set()
    for index, instruction in enumerate(instructions):
        if instruction.opname == "COMPARE_OP":
            for earlier in reversed(instructions[max(0, index - _REACH) : index]):
                if earlier.opname.startswith(("STORE", "POP")) and "LOAD" not in earlier.opname:
                    break  # The statement before.
                # From Python 3.13, one instruction may load two variables.
                loaded = earlier.argval if isinstance(earlier.argval, tuple) else (earlier.argval,)
                names.update(name for name in loaded if isinstance(name, str))
    return names
