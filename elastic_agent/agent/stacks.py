"""Reads a script's stacks, even while it holds the GIL."""

from __future__ import annotations

import asyncio
import contextlib
import os
import re
from collections.abc import Callable
from pathlib import Path

from elastic_agent.protocol.spec import STACK_SIGNAL

_POLL, _LOOKS_BEFORE_SIGNAL = 0.1, 7
_TITLE = "Thread, most recent call first:"
_OWN_FRAME = re.compile(r'  File ".*(/elastic_agent/.*|/(threading|socket)\.py)", line')


async def read(pid: int | None, file: Path, ask: Callable[[], None]) -> list[str]:
    """Empty if the process has not come far enough to answer.

    A signal is the last resort, since it interrupts system calls and reads the stacks of threads that are running.
    """
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        start = file.stat().st_size
        ask()
        for look in range(2 * _LOOKS_BEFORE_SIGNAL):
            if look == _LOOKS_BEFORE_SIGNAL and pid:
                os.kill(pid, STACK_SIGNAL)
            grown = file.stat().st_size > start
            await asyncio.sleep(_POLL)  # Also for the rest of it.
            if grown:
                return _tidied(file.read_bytes()[start:].decode(errors="replace"))
    return []


def _tidied(text: str) -> list[str]:
    """Without the threads that only serve the job, and without addresses, so that workers at one place look alike."""
    by_address: dict[str, list[str]] = {}  # The script may answer both the request and the signal.
    for lines in map(str.splitlines, re.split(r"\n+(?=Thread|Current thread)", text.strip())):
        by_address.setdefault(lines[0].partition("0x")[2], lines)
    threads = list(by_address.values())
    theirs = [lines for lines in threads if not all(map(_OWN_FRAME.match, lines[1:]))]
    return [line for lines in reversed(theirs or threads) for line in (_TITLE, *lines[1:])]
