"""Samples the job's descriptors, threads, memory and stored objects, and compares them with bounds to find leaks."""

import contextlib
import re
import time
from collections import Counter, defaultdict
from pathlib import Path

import psutil

from tests.soak.host import role_of

# For any one process: the most that it may have, and the most that it may gain for good after its first minute.
_BOUNDS = {"descriptors": (200, 20), "threads": (150, 15), "MB": (1000, 60)}
_MOST_OBJECTS, _MOST_LOG_PARTS, _MOST_PROCESSES = 100, 20, 40
_WINDOW = 60.0


class Usage:
    def __init__(self):
        self._samples = defaultdict(list)
        self._peaks = Counter()

    def sample(self, hosts, storage, trained):
        """A script counts once its host and pid are in `trained`, since a spare that waits has not yet opened much."""
        for host in hosts:
            self._note("processes", len(processes := host.processes()))
            for process in processes:
                if role := role_of(process):
                    with contextlib.suppress(psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):
                        if role == "script" and (host.name, _pid_on_its_host(process)) not in trained:
                            continue
                        values = process.num_fds(), process.num_threads(), process.memory_info().rss // 2**20
                        self._samples[role, process].append((time.monotonic(), values))
        keys = [key for folder in ("checkpoints", "code", "synced", "runs") for key in storage.keys(folder)]
        self._note("objects", len(keys) + len(storage.unfinished()))

    def _note(self, name, value):
        self._peaks[name] = max(self._peaks[name], value)

    def against_bounds(self, storage):
        """Returns a row with a name, a value and its bound for each measure."""
        rows = []
        for role in ("driver", "fleet", "relay", "worker", "script"):
            lives = [samples for (each, _), samples in self._samples.items() if each == role]
            assert lives, f"No {role} was ever measured."
            longest = max(life[-1][0] - life[0][0] for life in lives)
            for index, (name, (most, most_gained)) in enumerate(_BOUNDS.items()):
                rows.append((f"{role} {name}", max(values[index] for life in lives for _, values in life), most))
                gained = max(_gain(life, index) for life in lives)
                rows.append((f"{role} {name} gained, in lives of up to {longest:.0f} s", gained, most_gained))
        return [
            *rows,
            ("processes on one host", self._peaks["processes"], _MOST_PROCESSES),
            ("stored objects and unfinished uploads, without the log", self._peaks["objects"], _MOST_OBJECTS),
            ("stored parts of the log", len(storage.keys("logs")), _MOST_LOG_PARTS),
        ]


def _pid_on_its_host(process):
    return int(re.search(r"NSpid:.*\s(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1])


def _gain(life, index):
    """Subtracts a process's peak in its first minute from its low in its last, so that a passing peak is no leak."""
    early = [values[index] for at, values in life if at <= life[0][0] + _WINDOW]
    late = [values[index] for at, values in life if at >= life[-1][0] - _WINDOW]
    return max(0, min(late) - max(early))
