"""Measures from outside how long a worker's processes have shown no sign of work, for --idle-timeout.

Unlike the watchdog inside the worker, this also works while the script holds the GIL and after Python has shut down.
"""

from __future__ import annotations

from pathlib import Path

from elastic_agent import processes

PERIOD = 2.0
# These are more than a DataLoader's processes, a process group or an experiment tracker use while they wait.
_CPU_SHARE, _BYTES_A_SECOND = 0.04, 4096


class ActivityMeter:
    def __init__(self) -> None:
        self._usage: processes.Usage | None = None
        self._printed = 0
        self.idle = 0.0

    def look(self, pid: int, logs: list[Path]) -> None:
        """Updates `idle`. Using the CPU, reading, writing and printing all count as work."""
        before, now = self._usage, processes.usage([pid, *processes.descendants(pid)])
        printed = sum(log.stat().st_size for log in logs if log.exists())
        if before:
            seconds = now.seen_at - before.seen_at
            computes = abs(now.cpu_seconds - before.cpu_seconds) > _CPU_SHARE * seconds + 0.02
            moves_data = abs(now.bytes_moved - before.bytes_moved) > _BYTES_A_SECOND * seconds
            works = computes or moves_data or printed != self._printed
            # A long gap between two looks is a stall of the whole machine, and is not counted in full.
            self.idle = 0.0 if works else self.idle + min(seconds, 2 * PERIOD)
        self._usage, self._printed = now, printed
