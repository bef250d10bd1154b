"""A temporary folder that a job's agents on one node share. The last agent to leave removes it."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from elastic_agent.protocol.spec import Run

_TOMBSTONE = "-removed-"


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
    pattern = f"elastic-train-{'[0-9a-f]' * 32}-{node[:16]}"
    for tombstone in parent.glob(f"{pattern}{_TOMBSTONE}*"):
        shutil.rmtree(tombstone, ignore_errors=True)
    for folder in parent.glob(pattern):
        with contextlib.suppress(OSError):
            _leave(folder, os.open(folder, os.O_RDONLY))


def _leave(folder: Path, descriptor: int) -> None:
    """The folder is renamed first, since an agent that is killed in mid-deletion must not leave half of it there."""
    tombstone = folder.with_name(f"{folder.name}{_TOMBSTONE}{uuid.uuid4().hex}")
    with contextlib.suppress(OSError):  # The lock is refused while another agent is inside.
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if _is_at(folder, descriptor):
            folder.rename(tombstone)
    os.close(descriptor)
    shutil.rmtree(tombstone, ignore_errors=True)


def _enter(folder: Path) -> int | None:
    """Takes a shared lock on the folder. Returns None if an agent that was leaving has just removed it."""
    folder.mkdir(mode=0o700, exist_ok=True)
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except FileNotFoundError:
        return None
    fcntl.flock(descriptor, fcntl.LOCK_SH)
    if _is_at(folder, descriptor):
        return descriptor
    os.close(descriptor)
    return None


def _is_at(folder: Path, descriptor: int) -> bool:
    """Since the descriptor was opened, its folder may have been renamed, and a new one may have taken the path."""
    try:
        return os.path.samestat(os.fstat(descriptor), folder.stat())
    except FileNotFoundError:
        return False
