"""Keeps on every rank what rank 0 has lately appended to its files, so that its last log rows outlive it.

No step is redone, so nothing would write those rows again, and waiting for storage after each would slow training.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import zlib
from collections import deque
from collections.abc import Iterable
from typing import BinaryIO

from elastic_agent.filesync.scope import is_inside

_MOST_BYTES = 2**20  # Once rank 0 has appended this much, it waits until its files are stored.
_CHECKED_BYTES = 4096

_Append = tuple[str, int, int, bytes]  # A path, the file's size and `_mark` before, and what was added.


class Appends:
    def __init__(self, working_dir: str) -> None:
        self._root = os.path.realpath(working_dir)
        self._ends: dict[str, tuple[int, int]] = {}  # On rank 0, each file's size and `_mark` at the last look.
        self._kept: deque[_Append] = deque()
        self._kept_bytes = self.unstored_bytes = 0

    def collect(self, paths: Iterable[str]) -> bytes | None:
        """Returns on rank 0 what the others are to `keep`, or None if the files must be stored, as a new one must."""
        found = [self._read(path) for path in paths]
        self.unstored_bytes += sum(len(each[3]) for each in found if each)
        if None in found or self.unstored_bytes > _MOST_BYTES:
            return None
        return pickle.dumps(added) if (added := [each for each in found if each and each[3]]) else b""

    def keep(self, collected: bytes) -> None:
        for each in pickle.loads(collected) if collected else ():
            self._kept.append(each)
            self._kept_bytes += len(each[3])
        while self._kept_bytes > 2 * _MOST_BYTES:
            self._kept_bytes -= len(self._kept.popleft()[3])

    def make_up(self) -> None:
        """Adds to a new rank 0's files what was not stored. A file that has been written anew is left as it is."""
        for path, size, mark, data in self._kept:
            with contextlib.suppress(OSError), open(path := os.path.join(self._root, path), "rb") as file:
                file.seek(size)
                present = file.read(len(data))
                if present != data and data.startswith(present) and _mark(file, size) == mark:
                    with open(path, "ab") as end:
                        end.write(data[len(present) :])
        self._kept.clear()
        self._kept_bytes = 0

    def _read(self, path: str) -> _Append | None:
        before = self._ends.pop(path, None)
        if os.path.isfile(path):  # Opening a pipe would wait for its other end.
            with contextlib.suppress(OSError), open(path, "rb") as file:
                now = os.fstat(file.fileno()).st_size
                self._ends[path] = now, _mark(file, now)
                if before and 0 <= now - before[0] <= _MOST_BYTES and _mark(file, before[0]) == before[1]:
                    file.seek(before[0])
                    name = os.path.relpath(path, self._root) if is_inside(path, self._root) else path
                    # A large file of the same size may have changed where the mark does not show it.
                    if now > before[0] or now <= 2 * _CHECKED_BYTES:
                        return name, *before, file.read(now - before[0])
        return None


def _mark(file: BinaryIO, size: int) -> int:
    """Returns a checksum of the start and the end of the file's first `size` bytes."""
    length = min(size, _CHECKED_BYTES)
    return zlib.crc32(os.pread(file.fileno(), length, 0) + os.pread(file.fileno(), length, size - length))
