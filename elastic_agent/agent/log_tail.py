"""Reads a worker's output files as they grow, and limits the rate at which their lines reach the job's log."""

from __future__ import annotations

import codecs
import time
from collections import deque
from pathlib import Path

LONGEST_LINE = 16_000
# A line counts once for each `_SHORT_LINE` bytes that it has begun.
_LINES_PER_SECOND, _BURST, _SHORT_LINE = 1000, 20_000, 200
_BYTES_PER_READ = 2**17
_LIMIT = f"{_LINES_PER_SECOND:,} lines or {_LINES_PER_SECOND * _SHORT_LINE // 1000} kB a second"


class LogTail:
    def __init__(self, files: list[Path]) -> None:
        self._offsets = dict.fromkeys(files, 0)
        self._decoders = {path: codecs.getincrementaldecoder("utf-8")("replace") for path in files}
        self.last_lines: deque[str] = deque(maxlen=20)
        self.caught_up = True
        self._allowance, self._read_at, self._skipped = float(_BURST), time.monotonic(), 0

    def read(self, ended: bool = False) -> list[str]:
        """Returns a bounded batch of new lines, so that a flood cannot hold up heartbeats. Long lines are split."""
        now, lines, self.caught_up = time.monotonic(), [], True
        self._allowance, self._read_at = min(_BURST, self._allowance + (now - self._read_at) * _LINES_PER_SECOND), now
        # Output resumes only with some allowance saved up, or every other line would be a message about the limit.
        if self._skipped and self._allowance >= 5 * _LINES_PER_SECOND:
            lines.append(self._sum_up())
        for path in [path for path, offset in self._offsets.items() if path.stat().st_size > offset]:
            with path.open("rb") as file:
                start = file.seek(self._offsets[path])
                while file.tell() - start < _BYTES_PER_READ and (line := file.readline(LONGEST_LINE)):
                    if not (line.endswith(b"\n") or len(line) == LONGEST_LINE or ended):
                        break
                    self._offsets[path], self.caught_up = file.tell(), False
                    text = self._decoders[path].decode(line, final=len(line) < LONGEST_LINE)
                    # Only the last state of a progress bar is kept.
                    self.last_lines.append(text := text.rstrip("\r\n").rpartition("\r")[2])
                    lines += self._admit(text, len(line))
        if ended and self.caught_up and (skipped := self._skipped):  # The last lines may say why the worker ended.
            last = list(self.last_lines)[-skipped:]
            self._skipped -= len(last)
            lines += [self._sum_up(), *last]
        return lines

    def _admit(self, text: str, size: int) -> list[str]:
        if not self._skipped and self._allowance >= (cost := -(-size // _SHORT_LINE)):
            self._allowance -= cost
            return [text]
        self._skipped += 1
        advice = f"[elastic-train] A worker's log takes {_LIMIT}. Print less, or write to a file in job.output_dir."
        return [advice] * (self._skipped == 1)

    def _sum_up(self) -> str:
        skipped, self._skipped = self._skipped, 0
        return f"[elastic-train] {skipped:,} lines were left out."
