"""A temporary folder that a job's agents on one node share. The last agent to leave removes it."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from elastic_agent.protocol.spec import Run


@contextlib.contextmanager
def node_folder(run: Run, node: str, parent: Path) -> Iterator[Path]:
    folder = Path(parent, f"elastic-train-{run.id}-{node[:16]}").resolve()
    while (descriptor := _enter(folder)) is None:
        pass
    try:
        yield folder
    finally:
        _leave(folder, descriptor)


def remove_abandoned(node: str, parent: Path) -> None:
    """Frees the room of folders whose last agent was killed, since each may hold a copy of some job's --data."""
    for folder in parent.glob(f"elastic-train-{'[0-9a-f]' * 32}-{node[:16]}"):
        with contextlib.suppress(OSError):
            _leave(folder, os.open(folder, os.O_RDONLY))


def _leave(folder: Path, descriptor: int) -> None:
    with contextlib.suppress(BlockingIOError):
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.fstat(descriptor).st_nlink:  # Otherwise the path may by now be that of a new folder.
            shutil.rmtree(folder, ignore_errors=True)
    os.close(descriptor)


def _enter(folder: Path) -> int | None:
    """Takes a shared lock on the folder. Returns None if an agent that was leaving has just removed it."""
    folder.mkdir(mode=0o700, exist_ok=True)
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except FileNotFoundError:
        return None
    fcntl.flock(descriptor, fcntl.LOCK_SH)
    if os.fstat(descriptor).st_nlink:
        return descriptor
    os.close(descriptor)
    return None
