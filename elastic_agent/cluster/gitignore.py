"""One .gitignore file's verdict on one path.

Not pathspec or dulwich: both let `data/**` match `data` itself, which hides files that a later `!` keeps.
"""

from __future__ import annotations

import re
from fnmatch import fnmatchcase
from pathlib import Path

from elastic_agent.protocol.errors import ElasticError


class GitIgnore:
    def __init__(self, file: Path) -> None:
        self._folder = file.parent
        lines = file.read_text("utf-8-sig", "surrogateescape").splitlines()
        if any("\0" in line for line in lines):
            raise ElasticError(f"{file} is not UTF-8 text, so git would not heed it either. Save it as UTF-8.")
        self._patterns = [re.sub(r"(?<!\\) +$", "", line) for line in lines if line.strip() and line[0] != "#"]

    def ignores(self, path: Path) -> bool | None:
        """None if no pattern speaks of the path. Its parent folders are the caller's business."""
        parts = path.relative_to(self._folder).parts
        for line in reversed(self._patterns):
            pattern = line.removeprefix("!").removesuffix("/")
            anchored = pattern.removeprefix("/") if "/" in pattern else f"**/{pattern}"
            globs = re.sub(r"\\(.)", lambda escape: f"[{escape[1]}]" if escape[1] in "*?[" else escape[1], anchored)
            if _matches(globs.replace("[^", "[!").split("/"), parts) and (not line.endswith("/") or path.is_dir()):
                return not line.startswith("!")
        return None


def _matches(globs: list[str], parts: tuple[str, ...]) -> bool:
    if not (globs and parts):
        return not (globs or parts)
    if globs[0] == "**":
        return len(globs) == 1 or any(_matches(globs[1:], parts[skip:]) for skip in range(len(parts)))
    return fnmatchcase(parts[0], globs[0]) and _matches(globs[1:], parts[1:])
