"""Whether a script that stands still shows any sign of work. When in doubt, it does."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from elastic_agent.recovery import watchdog

# A thread in one of these waits for something outside the process, which may rightly take any time.
_OUTSIDE = {"subprocess", "socket", "ssl", "http", "urllib3", "fsspec", "filelock", "huggingface_hub", "boto3"}
_STEP = ("torch.nn.modules.module", "torch.autograd", "torch.optim.", "torch.utils.data.")
# More than a loader's workers use while they wait for work, and less than a slow download does.
_CHILD_SECONDS, _CHILD_SHARE, _CHILD_BYTES = 0.05, 0.001, 4096


@dataclass(frozen=True)
class _Children:
    """All descendants together. Times are in seconds since the machine started."""

    seen_at: float
    newest: float
    processor: float
    bytes_moved: int


class Idleness:
    """Of the thread that makes it. Another thread looks."""

    def __init__(self) -> None:
        self._thread, self._place, self._spent = threading.get_ident(), 0, 0.0
        self._quiet: _Children | None = None
        self._progress_at = 0.0

    def note_progress(self) -> None:
        self._quiet, self._progress_at = None, time.clock_gettime(time.CLOCK_BOOTTIME)

    def look(self) -> Literal["working", "idle", "idle in a step"]:
        stacks = watchdog.stacks()
        frames = stacks.get(self._thread, [])
        place, self._place = self._place, watchdog.place_of(frames)
        spent, self._spent = self._spent, time.process_time() - time.thread_time()
        modules = [watchdog.module_of(frame) for frame in frames]
        others = [[watchdog.module_of(frame) for frame in stack] for stack in stacks.values()]
        outside = any(
            module.partition(".")[0] in _OUTSIDE
            for stack in others
            if "elastic_agent.recovery.connection" not in stack
            for module in stack
        )
        working = place != self._place or self._spent - spent > watchdog.WORKING * watchdog.PERIOD
        if working or outside or watchdog.compiling(stacks) or self._children_work():
            return "working"
        # Whatever the counts say, this one waits for a peer: gloo counts sends and receives too.
        if not modules or modules[0].startswith("torch.distributed"):
            return "idle"
        return "idle in a step" if any(module.startswith(_STEP) for module in modules) else "idle"

    def _children_work(self) -> bool:
        quiet, now = self._quiet, _children()
        working = (
            quiet is None
            or now.newest > self._progress_at - 2 * watchdog.PERIOD  # It may be what the script waits for.
            or abs(now.processor - quiet.processor) > _CHILD_SECONDS + _CHILD_SHARE * (now.seen_at - quiet.seen_at)
            or abs(now.bytes_moved - quiet.bytes_moved) > _CHILD_BYTES
        )
        if working:
            self._quiet = now
        return working


def _children() -> _Children:
    """From /proc, since the script's process may have no psutil. proc_pid_stat(5) numbers the fields."""
    by_parent: dict[str, list[tuple[str, list[str]]]] = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError):
            fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
            by_parent.setdefault(fields[1], []).append((pid, fields))
    family, newest, ticks, moved = by_parent.pop(str(os.getpid()), []), 0, 0, 0
    while family:
        pid, fields = family.pop()
        family += by_parent.pop(pid, [])
        newest, ticks = max(newest, int(fields[19])), ticks + sum(map(int, fields[11:15]))
        with contextlib.suppress(OSError):
            moved += sum(map(int, Path(f"/proc/{pid}/io").read_text().split()[1:4:2]))
    second = os.sysconf("SC_CLK_TCK")
    return _Children(time.clock_gettime(time.CLOCK_BOOTTIME), newest / second, ticks / second, moved)
