"""Reads a script's output as it grows."""

from __future__ import annotations

from collections import deque
from pathlib import Path

LONGEST_LINE = 16_000
_BYTES_PER_READ = 2**17


class LogTail:
    def __init__(self, files: list[Path]) -> None:
        self._offsets = dict.fromkeys(files, 0)
        self.last_lines: deque[str] = deque(maxlen=20)

    def read(self, ended: bool = False) -> list[str]:
        """Some of the new lines, so that a flood cannot hold up heartbeats. Long ones come in parts."""
        lines = []
        for path in self._offsets:
            with path.open("rb") as file:
                start = file.seek(self._offsets[path])
                while file.tell() - start < _BYTES_PER_READ and (line := file.readline(LONGEST_LINE)):
                    if not (line.endswith(b"\n") or len(line) == LONGEST_LINE or ended):
                        break
                    self._offsets[path] = file.tell()
                    # Of a progress bar's redrawings, only the last is kept.
                    lines.append(line.decode(errors="replace").rstrip("\r\n").rpartition("\r")[2])
        self.last_lines.extend(lines)
        return lines
