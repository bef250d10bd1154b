"""Keeps the output of each node's set-up in a file of its own. Ray would mix all nodes' in its monitor's log."""

from __future__ import annotations

import re
import subprocess
from pathlib import Path
from typing import Any

_LINES, _WIDTH = 15, 300
# Terminal codes, and what ssh and an interactive shell print around every command.
_CODES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_NOISE = re.compile(
    r"(Shared c|C)onnection to \S+ closed\.|Warning: Permanently added|bash: .*(job control|process group)"
)
_PASSWORD = re.compile(r"(?<=://)[^/@\s]+@")


class SetUpLog:
    """Ray runs ssh and rsync through this in place of the `subprocess` module."""

    DEVNULL = subprocess.DEVNULL

    def __init__(self, file: Path) -> None:
        self._file = file

    def check_call(self, command: list[str], stdout: Any = None, **_: Any) -> int:
        with self._file.open("ab") as log:
            output = stdout if stdout == self.DEVNULL else log
            return subprocess.check_call(command, stdin=self.DEVNULL, stdout=output, stderr=log)

    def check_output(self, command: list[str]) -> bytes:
        with self._file.open("ab") as log:
            return subprocess.check_output(command, stdin=self.DEVNULL, stderr=log)

    def last_lines(self) -> str:
        text = _CODES.sub("", self._file.read_text(errors="replace")) if self._file.exists() else ""
        lines = [line.rstrip() for line in text.splitlines() if line.strip() and not _NOISE.match(line)]
        return "\n".join(f"    {_PASSWORD.sub('', line)[:_WIDTH]}" for line in lines[-_LINES:]) or "    (It is empty.)"
