"""A log of what the workers on one node open for writing. It tells what the disk cannot: who wrote a file.

The workers append to one file, with a line of JSON for each record, and the node's agents read it.
"""

from __future__ import annotations

import contextlib
import json
import os
from pathlib import Path
from typing import Literal

# File times are no finer than the kernel's tick, so a file that is written twice within one may look unchanged.
TICK = 0.011

Record = Literal[
    "creates",  # The process opens a path that does not exist.
    "changes",  # The process opens a path that exists.
    "model",  # The process saves tensors at the path.
    "torn",  # The process did not finish writing the path.
    "keeps",  # The folder is to be stored, wherever it is.
    "trains",  # The set-up is over. The value is the time.
    "saves",  # The script has begun to write a checkpoint of its own.
    "size",  # The value is a log's size when training went on after that checkpoint, or null if it was rewritten.
    "ends",  # The process is ending, and all of its files that are not "torn" are whole.
]


def log_of(working_dir: str | Path) -> Path:
    return Path(working_dir).with_name("writes")


def launch_stamp_of(working_dir: str | Path) -> Path:
    """Returns the file whose modification time separates restored files from those that the workers have written."""
    return Path(working_dir).with_name("launched")


def append(log: Path, pid: int, record: Record, path: str = "", value: int | None = None) -> None:
    with contextlib.suppress(OSError):  # On a full disk, the script's own write gives the error.
        descriptor = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        try:
            os.write(descriptor, f"\n{json.dumps([pid, record, path, value])}\n".encode())
        finally:
            os.close(descriptor)


class Writes:
    """Reads the log, and holds what it has said so far. Paths are absolute."""

    def __init__(self, log: Path) -> None:
        self._log, self._read = log, 0
        self.writers: dict[str, int] = {}  # The last process that opened each path.
        self.created: set[str] = set()
        self.models: set[str] = set()
        self.kept: set[str] = set()
        self.sizes_at_save: dict[str, int] = {}
        self.training_since: int | None = None
        self._torn: set[str] = set()
        self._unended: set[int] = set()

    def catch_up(self) -> None:
        with contextlib.suppress(FileNotFoundError), self._log.open("rb") as file:
            file.seek(self._read)
            whole = file.read().rpartition(b"\n")[0]
            self._read += len(whole)
            for line in filter(None, whole.split(b"\n")):
                with contextlib.suppress(ValueError):  # A full disk has cut the line short.
                    self._note(*json.loads(line))

    def suspect(self) -> set[str]:
        """Returns the paths that may hold half a file, which include all that a killed process has written."""
        dead = {pid for pid in self._unended if not _has_descriptors(pid)}
        self.catch_up()  # A dead process may have recorded a clean end since the last read.
        dead &= self._unended
        return self._torn | ({path for path, pid in self.writers.items() if pid in dead} if dead else set())

    def _note(self, pid: int, record: Record, path: str, value: int | None) -> None:
        match record:
            case "creates" | "changes":
                if record == "creates" and path not in self.writers:
                    self.created.add(path)
                self.writers[path] = pid
                self._torn.discard(path)
                self._unended.add(pid)
            case "model":
                self.models.add(path)
            case "torn":
                self._torn.add(path)
            case "keeps":
                self.kept.add(path)
            case "trains":
                self.training_since = self.training_since or value
            case "saves":
                self.sizes_at_save.clear()
            case "size" if value is None:
                self.sizes_at_save.pop(path, None)
            case "size" if value is not None:
                self.sizes_at_save[path] = value
            case "ends":
                self._unended.discard(pid)


def _has_descriptors(pid: int) -> bool:
    """A process that dies loses its table of descriptors first, so this is false by the time its files look closed."""
    try:
        return bool(os.listdir(f"/proc/{pid}/fd"))
    except OSError:
        return False


def open_for_writing(pids: list[int] | None = None) -> dict[str, bool]:
    """Maps each file that these processes, or any, have open for writing to whether it is only appended to."""
    found: dict[str, bool] = {}
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))) if pids is None else pids:
        for _, path, appends in descriptors(pid):
            found[path] = found.get(path, True) and appends
    return found


def descriptors(pid: int) -> list[tuple[int, str, bool]]:
    """Lists the descriptors through which the process writes to files: the number, the path, and if it appends."""
    found = []
    # psutil's open_files() would be slower, since it asks the file system about every descriptor.
    with contextlib.suppress(OSError):
        for number in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):
                path = os.readlink(f"/proc/{pid}/fd/{number}")
                if path.startswith("/") and not (path.startswith(("/dev/", "/proc/")) or path.endswith(" (deleted)")):
                    facts = Path(f"/proc/{pid}/fdinfo/{number}").read_text()
                    if (flags := int(facts.partition("flags:")[2].split()[0], 8)) & (os.O_WRONLY | os.O_RDWR):
                        found.append((int(number), path, bool(flags & os.O_APPEND)))
    return found
