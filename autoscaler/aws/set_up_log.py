"""Keeps the output of each node's set-up in a file of its own. Ray would mix all nodes' in its monitor's log."""

from __future__ import annotations

import re
import subprocess
from pathlib import Path
from typing import Any

_LINES, _WIDTH = 15, 300
# Terminal codes, and what ssh and an interactive shell print around every command.
_CODES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_NOISE = re.compile(r"\s*$|(Shared c|C)onnection to \S+ closed|Warning: Permanently added|bash: .*(job control|group)")
_NEXT_COMMAND = "\n---- The next command ----\n"
_PASSWORD = re.compile(r"(?<=://)[^/@\s]+@")


class SetUpLog:
    """Ray runs ssh and rsync through this in place of the `subprocess` module."""

    DEVNULL = subprocess.DEVNULL

    def __init__(self, file: Path) -> None:
        self._file = file

    def check_call(self, command: list[str], stdout: Any = None, **_: Any) -> int:
        self._run(command, stdout if stdout == self.DEVNULL else None)
        return 0

    def check_output(self, command: list[str]) -> bytes:
        return self._run(command, subprocess.PIPE)

    def last_lines(self) -> str:
        """What the last command printed. The command itself is left out, since it may hold a secret."""
        text = _CODES.sub("", self._file.read_text(errors="replace")) if self._file.exists() else ""
        lines = [line.rstrip() for line in text.rpartition(_NEXT_COMMAND)[2].splitlines() if not _NOISE.match(line)]
        return "\n".join(f"    {_PASSWORD.sub('', line)[:_WIDTH]}" for line in lines[-_LINES:]) or "    (It is empty.)"

    def _run(self, command: list[str], stdout: int | None) -> bytes:
        with self._file.open("a", buffering=1) as log:
            log.write(_NEXT_COMMAND)
            done = subprocess.run(command, stdin=self.DEVNULL, stdout=stdout or log, stderr=log)
            log.write(f"\n(The command's exit code was {done.returncode}.)\n" * bool(done.returncode))
        done.check_returncode()
        return done.stdout
