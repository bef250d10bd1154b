"""Which paths git would ignore."""

from __future__ import annotations

import os
from pathlib import Path

from elastic_agent.filesync.patterns import Patterns
from elastic_agent.protocol.errors import ElasticError


class GitIgnore:
    def __init__(self, file: Path, folder: Path) -> None:
        self._folder = folder
        lines = file.read_text("utf-8-sig", "surrogateescape").splitlines()
        if any("\0" in line for line in lines):
            raise ElasticError(f"{file} is not UTF-8 text, so git would not heed it either. Save it as UTF-8.")
        self._patterns = Patterns(lines)

    def ignores(self, path: Path) -> bool | None:
        """None if no pattern speaks of the path. Its parent folders are the caller's business."""
        return self._patterns.verdict(path.relative_to(self._folder).as_posix(), path.is_dir())


def inherited(root: Path) -> list[GitIgnore]:
    """The rules from further up in the repository, unless they ignore the whole folder."""
    top = next((folder for folder in (root, *root.parents) if os.path.exists(folder / ".git")), root)
    above = [folder for folder in reversed(root.parents) if folder.is_relative_to(top)]
    rules = [GitIgnore(own, top)] if os.path.isfile(own := top / ".git/info/exclude") else []
    rules += [rule for folder in above for rule in rules_in(folder)]
    return [] if root != top and ignored(root, rules) else rules


def rules_in(folder: Path) -> list[GitIgnore]:
    return [GitIgnore(file, folder)] if (file := folder / ".gitignore").is_file() else []


def ignored(path: Path, rules: list[GitIgnore]) -> bool:
    """The nearest file that has an opinion wins."""
    return next((verdict for rule in reversed(rules) if (verdict := rule.ignores(path)) is not None), False)
