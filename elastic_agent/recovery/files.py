"""The worker's part in storing its files: it records what the script writes, and flushes the script's open files."""

from __future__ import annotations

import contextlib
import gc
import io
import itertools
import os
import time
import weakref
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from elastic_agent.filesync import writes
from elastic_agent.filesync.scope import is_inside
from elastic_agent.protocol import messages as m
from elastic_agent.recovery import stacks

_log: Path | None = None
_send: Callable[[m.Message], None] | None = None
_pid = 0
_training = False
_opened: set[str] = set()
_sizes: dict[str, int] = {}
before_training: list[Callable[[], None]] = []
# The descriptors that were open for writing at the last look, and Python's file objects for them.
_handles: tuple[set[tuple[int, str]], list[weakref.ref[Any]]] = set(), []
_BUFFERED = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)


def record_in(working_dir: str, send: Callable[[m.Message], None]) -> None:
    global _log, _send, _pid
    _log, _send, _pid = writes.log_of(working_dir), send, os.getpid()


def tell(message: m.Message) -> None:
    if _send:
        _send(message)


def record(what: writes.Record, path: str = "", value: int | None = None) -> None:
    """Appends to the node's log of writes. It does nothing without `elastic-train submit`."""
    if _log:
        writes.append(_log, _pid, what, path, value)


def begin_training() -> None:
    """Marks the end of the script's set-up. Files written before now are ones that every new worker writes again."""
    global _training
    if _log and not _training:
        _training = True
        for action in before_training:
            action()
        time.sleep(writes.TICK)
        with contextlib.suppress(OSError):
            _log.touch()
            record("trains", value=_log.stat().st_mtime_ns)


def note_opened(path: str) -> None:
    _opened.add(path)


def written_in(folders: Collection[str]) -> set[str]:
    """Returns the files in these folders that the script has written since the last call."""
    global _opened, _sizes
    opened, before, _opened, _sizes = _opened, _sizes, set(), {}
    if held := [(number, path) for number, path in _descriptors() if any(is_inside(path, each) for each in folders)]:
        flush()
    for number, path in held:
        with contextlib.suppress(OSError):
            _sizes[path] = os.fstat(number).st_size
    grown = {path for path, _ in _sizes.items() ^ before.items()}
    return grown | {path for path in list(opened) if any(is_inside(path, each) for each in folders)}


def is_training() -> bool:
    return _training


def flush() -> None:
    """Flushes the script's open files, since the agent stores only what is on the disk."""
    for handle in _open_handles():
        with contextlib.suppress(OSError, ValueError, RuntimeError):  # The script will meet any real error itself.
            handle.flush()


@contextlib.contextmanager
def following() -> Iterator[None]:
    """Moves the script's open text files to their end after the block, in which a restore may add rows to them."""
    flush()
    yield
    for handle in _open_handles():
        with contextlib.suppress(OSError, ValueError):
            if isinstance(handle, io.TextIOWrapper) and not handle.readable():
                handle.seek(0, os.SEEK_END)


def _open_handles() -> list[Any]:
    global _handles
    descriptors, (known, references) = set(_descriptors()), _handles
    handles = [handle for reference in references if (handle := reference()) and not _is_closed(handle)]
    if descriptors and (descriptors != known or len(handles) < len(references)):
        # This runs wholly in C, so no other thread can: building a tuple fails while a list of all objects is alive.
        objects, same = itertools.tee(itertools.chain.from_iterable(map(gc.get_objects, [None])))
        found, handles = list(itertools.compress(objects, map(_BUFFERED.__contains__, map(type, same)))), []
        for handle in found:
            with contextlib.suppress(OSError, ValueError):
                if handle.fileno() in dict(descriptors):
                    handles.append(handle)
        _handles = descriptors, list(map(weakref.ref, handles))
    return handles


def _is_closed(handle: Any) -> bool:
    with contextlib.suppress(ValueError):  # The handle has been detached from its buffer.
        return bool(handle.closed)
    return True


def _descriptors() -> list[tuple[int, str]]:
    """Lists the descriptors of the files that the script is writing, other than its standard output and error."""
    found = writes.descriptors(os.getpid()) if _log else []
    output = {path for number, path, _ in found if number <= 2}
    return [(number, path) for number, path, _ in found if path not in output and number != stacks.descriptor]
