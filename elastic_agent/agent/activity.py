"""Measures, from outside, how long a script's processes have shown no sign of work. When in doubt, they work."""

from __future__ import annotations

import contextlib
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from elastic_agent.protocol.spec import WATCHDOG_THREAD

# More than a loader's workers, a process group or an experiment tracker use while they wait.
_PROCESSOR_SHARE, _BYTES_A_SECOND = 0.04, 4096


class _Used(NamedTuple):
    time: float
    processor: float
    moved: int
    printed: int


class ActivityMeter:
    def __init__(self, logs: list[Path]) -> None:
        self._logs = logs
        self._last: _Used | None = None
        self.idle = 0.0

    def look(self, pid: int, period: float) -> None:
        before, self._last = self._last, _Used(time.monotonic(), *_used_by(pid), self._printed())
        if before:
            now, seconds = self._last, self._last.time - before.time
            computes = abs(now.processor - before.processor) > _PROCESSOR_SHARE * seconds + 0.02
            works = (
                computes or abs(now.moved - before.moved) > _BYTES_A_SECOND * seconds or now.printed != before.printed
            )
            # A long gap between looks is a stall of the whole machine.
            self.idle = 0.0 if works else self.idle + min(seconds, 2 * period)

    def _printed(self) -> int:
        return sum(log.stat().st_size for log in self._logs if log.exists())


def _used_by(pid: int) -> tuple[float, int]:
    """Processor time and bytes read or written, by all descendants, less the job's own threads in the script."""
    processor, moved = 0.0, 0
    with contextlib.suppress(psutil.Error):
        script = psutil.Process(pid)
        for process in (script, *script.children(recursive=True)):
            with contextlib.suppress(psutil.Error, OSError):
                processor += sum(process.cpu_times()[:4])
                moved += _bytes_moved(Path(f"/proc/{process.pid}"))
        for thread in script.threads():
            with contextlib.suppress(OSError):
                task = Path(f"/proc/{pid}/task/{thread.id}")
                if (task / "comm").read_text().strip() == WATCHDOG_THREAD:
                    processor -= thread.user_time + thread.system_time
                    moved -= _bytes_moved(task)
    return processor, moved


def _bytes_moved(task: Path) -> int:
    return sum(map(int, (task / "io").read_text().split()[1:4:2]))
