"""Writes the stacks of the worker's threads to a file that its agent reads, in `agent/stacks.py`."""

from __future__ import annotations

import faulthandler
import os
from pathlib import Path

from elastic_agent.protocol.spec import STACK_SIGNAL

descriptor: int | None = None


def write_to(path: str) -> None:
    """Also dumps at a signal, for a script that holds the GIL. The agent sends that only once the file exists."""
    global descriptor
    descriptor = os.open(f"{path}.new", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    # The first line tells the agent which frames are ours. faulthandler escapes paths in the same way.
    os.write(descriptor, str(Path(__file__).parents[1]).encode("ascii", "backslashreplace") + b"\n")
    faulthandler.register(STACK_SIGNAL, file=descriptor)
    os.rename(f"{path}.new", path)


def dump() -> None:
    if descriptor is not None:
        faulthandler.dump_traceback(descriptor)
