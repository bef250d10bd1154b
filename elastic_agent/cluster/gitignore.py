"""One .gitignore file's verdict on one path."""

from __future__ import annotations

from pathlib import Path

from elastic_agent.protocol.errors import ElasticError
from elastic_agent.sync.patterns import Patterns


class GitIgnore:
    def __init__(self, file: Path) -> None:
        self._folder = file.parent
        lines = file.read_text("utf-8-sig", "surrogateescape").splitlines()
        if any("\0" in line for line in lines):
            raise ElasticError(f"{file} is not UTF-8 text, so git would not heed it either. Save it as UTF-8.")
        self._patterns = Patterns(lines)

    def ignores(self, path: Path) -> bool | None:
        """None if no pattern speaks of the path. Its parent folders are the caller's business."""
        return self._patterns.verdict(path.relative_to(self._folder).as_posix(), path.is_dir())
