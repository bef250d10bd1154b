"""A temporary folder that a job's agents on one node share. The last agent to leave removes it."""

from __future__ import annotations

import asyncio
import contextlib
import fcntl
import os
import shutil
import uuid
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import IO

from elastic_agent.protocol.spec import Run

_TOMBSTONE = "-removed-"
_POLL = 0.1


@contextlib.contextmanager
def node_folder(run: Run, node: str, parent: Path) -> Iterator[Path]:
    folder = Path(parent, f"elastic-train-{run.id}-{node[:16]}").resolve()
    while (descriptor := _enter(folder)) is None:
        pass
    try:
        yield folder
    finally:
        _leave(folder, descriptor)


@contextlib.asynccontextmanager
async def exclusively(file: Path) -> AsyncIterator[IO[str]]:
    """Holds the file's lock. It polls, since a thread that waited for the lock could not be cancelled."""
    with file.open("a") as lock:
        while True:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            await asyncio.sleep(_POLL)
        yield lock


def remove_abandoned(node: str, parent: Path) -> None:
    """Frees the room of folders whose last agent was killed, since each may hold some job's --data and packages."""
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
