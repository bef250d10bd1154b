"""The script's part in storing its files: noting what it writes, and keeping open files in step with the disk."""

from __future__ import annotations

import contextlib
import gc
import io
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from elastic_agent.protocol import messages as m
from elastic_agent.sync import writes

_log: Path | None = None
_send: Callable[[m.Message], None] | None = None
_pid = 0
_training = False


def record_in(working_dir: str, send: Callable[[m.Message], None]) -> None:
    global _log, _send, _pid
    _log, _send, _pid = writes.log_of(working_dir), send, os.getpid()


def tell(message: m.Message) -> None:
    if _send:
        _send(message)


def record(what: writes.Record, path: str = "", value: int | None = None) -> None:
    """Does nothing without `elastic-train submit`."""
    if _log:
        writes.append(_log, _pid, what, path, value)


def begin_training() -> None:
    """What the script has written until now came from its set-up, which every new process repeats."""
    global _training
    if _log and not _training:
        _training = True
        time.sleep(0.011)  # File times are no finer than the kernel's tick.
        with contextlib.suppress(OSError):
            _log.touch()
            record("trains", value=_log.stat().st_mtime_ns)


def flush() -> None:
    """Rows that wait in a buffer belong to the steps so far, and a capture sees only the disk."""
    if not (numbers := {number for number, _ in _descriptors()}):
        return
    for each in gc.get_objects():
        if type(each) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with contextlib.suppress(OSError, ValueError, RuntimeError):  # It is closed, or the script will find out.
                if each.fileno() in numbers:
                    each.flush()


@contextlib.contextmanager
def following() -> Iterator[None]:
    """If a restore puts other rows in a file that the script has open, the script goes on at its new end."""
    flush()
    at_end = {}
    for number, path in _descriptors():
        with contextlib.suppress(OSError):  # Another thread has closed it.
            if (size := os.fstat(number).st_size) == os.lseek(number, 0, os.SEEK_CUR):
                at_end[number, path] = size
    yield
    for number, path in at_end.keys() & _descriptors():
        with contextlib.suppress(OSError):
            if os.fstat(number).st_size != at_end[number, path]:
                os.lseek(number, 0, os.SEEK_END)


def _descriptors() -> list[tuple[int, str]]:
    """Of the script's files. Its output has a place of its own."""
    found = writes.descriptors(os.getpid()) if _log else []
    output = {path for number, path, _ in found if number <= 2}
    return [(number, path) for number, path, _ in found if path not in output]
