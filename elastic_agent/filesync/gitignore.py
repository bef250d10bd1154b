"""Decides which paths git would ignore, from a repository's .gitignore files and without running git."""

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
        """Returns None if no pattern matches the path. The caller must check its parent folders."""
        return self._patterns.verdict(path.relative_to(self._folder).as_posix(), path.is_dir())


def inherited(root: Path) -> list[GitIgnore]:
    """Returns the rules from further up in the repository, or none if they ignore the whole folder."""
    top = next((folder for folder in (root, *root.parents) if os.path.exists(folder / ".git")), root)
    above = [folder for folder in reversed(root.parents) if folder.is_relative_to(top)]
    rules = [GitIgnore(own, top)] if os.path.isfile(own := top / ".git/info/exclude") else []
    rules += [rule for folder in above for rule in rules_in(folder)]
    return [] if root != top and ignored(root, rules) else rules


def rules_in(folder: Path) -> list[GitIgnore]:
    return [GitIgnore(file, folder)] if (file := folder / ".gitignore").is_file() else []


def ignored(path: Path, rules: list[GitIgnore]) -> bool:
    """The nearest .gitignore file with a matching pattern decides."""
    return next((verdict for rule in reversed(rules) if (verdict := rule.ignores(path)) is not None), False)
