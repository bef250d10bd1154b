"""Reads from /proc what a tree of processes has used, for the worker's watchdog and the agent's idle timer.

It does without psutil, which the worker's process may lack. proc_pid_stat(5) describes the fields.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

_WATCHDOG_NAME = "elastic-watch"
_TICKS_A_SECOND = os.sysconf("SC_CLK_TCK")


class Usage(NamedTuple):
    """The totals of several processes. `seen_at` and `newest_start` are on the clock of `uptime()`."""

    seen_at: float
    newest_start: float
    cpu_seconds: float
    bytes_moved: int


def uptime() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def mark_as_watchdog() -> None:
    """Names the calling thread so that `usage` leaves it out, since watching a script is not the script's work."""
    with contextlib.suppress(OSError):
        Path("/proc/thread-self/comm").write_text(_WATCHDOG_NAME)


def state(pid: int) -> str:
    """Returns the kernel's letter for the process: T if it is stopped, Z if it is a zombie, and X if it is gone."""
    return (_stat(f"/proc/{pid}") or ["X"])[0]


def descendants(pid: int) -> list[int]:
    children: dict[int, list[int]] = {}
    for each in filter(str.isdigit, os.listdir("/proc")):
        if fields := _stat(f"/proc/{each}"):
            children.setdefault(int(fields[1]), []).append(int(each))
    found = children.pop(pid, [])
    for child in found:
        found += children.pop(child, [])
    return found


def usage(pids: Iterable[int]) -> Usage:
    newest = ticks = moved = 0
    for folder in (f"/proc/{pid}" for pid in pids):
        if fields := _stat(folder):
            newest, ticks = max(newest, int(fields[19])), ticks + sum(map(int, fields[11:15]))
            moved += _bytes_moved(folder)
        with contextlib.suppress(OSError):
            for thread in Path(folder, "task").iterdir():
                with contextlib.suppress(OSError):
                    if (thread / "comm").read_bytes().strip() == _WATCHDOG_NAME.encode():
                        ticks -= sum(map(int, _stat(thread)[11:13]))
                        moved -= _bytes_moved(thread)
    return Usage(uptime(), newest / _TICKS_A_SECOND, ticks / _TICKS_A_SECOND, moved)


def _stat(folder: str | Path) -> list[str]:
    """Returns the fields after the command's name, or none if the process is gone."""
    with contextlib.suppress(OSError):
        return Path(folder, "stat").read_bytes().rpartition(b")")[2].decode().split()
    return []


def _bytes_moved(folder: str | Path) -> int:
    with contextlib.suppress(OSError):
        return sum(map(int, Path(folder, "io").read_text().split()[1:4:2]))
    return 0
