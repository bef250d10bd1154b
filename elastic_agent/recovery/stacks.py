"""Writes the stacks of the script's threads to a file that its worker reads."""

from __future__ import annotations

import faulthandler
import os

from elastic_agent.protocol.spec import STACK_SIGNAL

_descriptor: int | None = None


def write_to(path: str) -> None:
    """The signal is for a script that holds the GIL. The worker sends it only once the file exists."""
    global _descriptor
    _descriptor = os.open(f"{path}.new", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    faulthandler.register(STACK_SIGNAL, file=_descriptor)
    os.rename(f"{path}.new", path)


def dump() -> None:
    if _descriptor is not None:
        faulthandler.dump_traceback(_descriptor)
