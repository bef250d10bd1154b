"""Reads a script's stacks. A signal has faulthandler write them, so this works even while the script holds the GIL."""

from __future__ import annotations

import asyncio
import contextlib
import os
import re
from pathlib import Path

from elastic_agent.protocol.spec import STACK_SIGNAL

_WAIT = 0.3
_TITLE = "Thread, most recent call first:"
_OWN_FRAME = re.compile(r'  File ".*(/elastic_agent/.*|/(threading|socket)\.py)", line')


async def read(pid: int | None, file: Path) -> list[str]:
    """Empty if the process has not come far enough to answer. Threads that only serve the job are left out."""
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        start = file.stat().st_size
        if pid:
            os.kill(pid, STACK_SIGNAL)
            for _ in range(5):
                await asyncio.sleep(_WAIT)
                if text := file.read_bytes()[start:].decode(errors="replace"):
                    threads = [each.splitlines() for each in text.strip().split("\n\n")]
                    theirs = [lines for lines in threads if not all(map(_OWN_FRAME.match, lines[1:]))]
                    # Without the threads' addresses, so that workers at the same place look alike.
                    return [line for lines in reversed(theirs or threads) for line in (_TITLE, *lines[1:])]
    return []
