"""Lets code declare why its thread makes no progress, so that the watchdog does not take it for a hang."""

from __future__ import annotations

import contextlib
import mmap
import struct
import threading
from collections import defaultdict
from collections.abc import Iterator
from typing import Literal, get_args

# "waiting" is a wait that the job itself bounds. "long work" may be slow, but only `--step-timeout auto` excuses it.
# "listening" is for a thread of ours that waits for orders, which must not pass for a download of the script's.
Reason = Literal["waiting", "long work", "listening"]

_reasons: defaultdict[int, list[Reason]] = defaultdict(list)
# The progress of a replay is in shared memory, since a forked process may be doing the reading.
_REPLAY = struct.Struct("qq")
_replay = mmap.mmap(-1, _REPLAY.size)


@contextlib.contextmanager
def declared(reason: Reason, thread: int | None = None) -> Iterator[None]:
    """Declares the reason for a thread, by default the calling one. It works as a `with` block and as a decorator."""
    reasons = _reasons[thread or threading.get_ident()]
    reasons.append(reason)
    try:
        yield
    finally:
        reasons.remove(reason)


def reason_of(thread: int) -> Reason | None:
    """Returns what the thread has declared. A wait inside long work counts as a wait. Any thread may call this."""
    reasons = list(_reasons.get(thread, ()))
    return next((reason for reason in get_args(Reason) if reason in reasons), None)


def note_replay(done: int, total: int) -> None:
    """Records that `done` of `total` rows have been read again to reach the saved position, which is progress."""
    _REPLAY.pack_into(_replay, 0, done, total)


def replay() -> tuple[int, int]:
    done, total = _REPLAY.unpack(_replay)
    return done, total


def reset_replay() -> None:
    """Gives this process a counter of its own, since workers that were forked from one process would share it."""
    global _replay
    _replay = mmap.mmap(-1, _REPLAY.size)
