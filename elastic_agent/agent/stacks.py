"""Reads the stacks of a worker's threads, even while its script holds the GIL. `recovery/stacks.py` writes them."""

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


async def read(pid: int | None, file: Path, ask: Callable[[], None]) -> list[str]:
    """Asks the worker for its stacks, and returns no lines if it has not started far enough to answer.

    A signal is the last resort, since it interrupts system calls and reads the stacks of threads that are running.
    """
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        start = file.stat().st_size
        ask()
        for look in range(2 * _LOOKS_BEFORE_SIGNAL):
            if look == _LOOKS_BEFORE_SIGNAL and pid:
                os.kill(pid, STACK_SIGNAL)
            grown = file.stat().st_size > start
            await asyncio.sleep(_POLL)  # This also gives the worker time to finish writing.
            if grown:
                data = file.read_bytes()
                return _tidied(data[start:].decode(errors="replace"), package=os.fsdecode(data.partition(b"\n")[0]))
    return []


def _tidied(text: str, package: str) -> list[str]:
    """Drops threads that run only our own `package`, and drops addresses so that equal stacks compare equal."""
    own_frame = re.compile(rf'  File "({re.escape(package)}/.*|.*/(threading|socket)\.py)", line')
    by_address: dict[str, list[str]] = {}  # The worker may answer both the request and the signal.
    for lines in map(str.splitlines, re.split(r"\n+(?=Thread|Current thread)", text.strip())):
        by_address.setdefault(lines[0].partition("0x")[2], lines)
    threads = list(by_address.values())
    theirs = [lines for lines in threads if not all(map(own_frame.match, lines[1:]))]
    return [line for lines in reversed(theirs or threads) for line in (_TITLE, *lines[1:])]
