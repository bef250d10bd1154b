"""A log of what the scripts on one node open for writing. It says what a look at the disk cannot: who wrote a file.

The scripts append to one file, a line of JSON for each record, and the node's workers read it.
"""

from __future__ import annotations

import contextlib
import json
import os
from pathlib import Path
from typing import Literal

Record = Literal[
    "creates",  # The process opens a path that does not exist.
    "changes",  # It opens one that does.
    "model",  # It saves tensors there.
    "torn",  # It did not finish writing there.
    "keeps",  # The folder is stored, wherever it is.
    "trains",  # The set-up is over. The value is the time.
    "saves",  # It has begun a save of its own.
    "size",  # How long a log was when training went on after that save, or null if the log has been rewritten.
    "ends",  # It is ending, and all that it has not called torn is whole.
]


def log_of(working_dir: str | Path) -> Path:
    return Path(working_dir).with_name("writes")


def append(log: Path, pid: int, record: Record, path: str = "", value: int | None = None) -> None:
    with contextlib.suppress(OSError):  # On a full disk, the script's own write gives the error.
        descriptor = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        try:
            os.write(descriptor, f"\n{json.dumps([pid, record, path, value])}\n".encode())
        finally:
            os.close(descriptor)


class Writes:
    """What the log says so far. Paths are absolute."""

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
                with contextlib.suppress(ValueError):  # A full disk has cut it short.
                    self._note(*json.loads(line))

    def suspect(self) -> set[str]:
        """Paths that may hold half a file. A file that its writer's death closed looks like any other."""
        dead = {pid for pid in self._unended if not _has_descriptors(pid)}
        self.catch_up()  # It may have ended well since the last look.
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
    """The files that these processes, or any, have open for writing, and whether each is only appended to."""
    found: dict[str, bool] = {}
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))) if pids is None else pids:
        for _, path, appends in descriptors(pid):
            found[path] = found.get(path, True) and appends
    return found


def descriptors(pid: int) -> list[tuple[int, str, bool]]:
    """Those through which the process writes to a file: the number, the path, and whether it appends."""
    found = []
    # Not psutil's open_files(), which asks the file system about every descriptor.
    with contextlib.suppress(OSError):
        for number in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):
                path = os.readlink(f"/proc/{pid}/fd/{number}")
                if path.startswith("/") and not (path.startswith(("/dev/", "/proc/")) or path.endswith(" (deleted)")):
                    facts = Path(f"/proc/{pid}/fdinfo/{number}").read_text()
                    if (flags := int(facts.partition("flags:")[2].split()[0], 8)) & (os.O_WRONLY | os.O_RDWR):
                        found.append((int(number), path, bool(flags & os.O_APPEND)))
    return found
