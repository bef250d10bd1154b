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
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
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
