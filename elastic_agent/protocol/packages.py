"""A job's Python packages: the lines that ask for them, and the versions that they were resolved to.

The lines are those of a requirements file, with each option written as `--name value`. Four options are this project's
own, for what takes other files or settings in pip and uv.
"""

from __future__ import annotations

import re
from collections.abc import Iterable

from elastic_agent.protocol.base import Sealed

CONSTRAIN = "--constrain"  # One line of a constraints file.
PREFER = "--prefer"  # A version from uv.lock. As in `uv run`, it holds unless it conflicts.
INDEX = "--index"  # An index that wins over PyPI for the packages that it has.
IMPORT_FROM = "--import-from"  # A folder in the working folder, as an editable install adds it.

LOGIN_PREFIX = "ELASTIC_TRAIN_LOGIN_"
# The `user:password` or token in a URL, unless a variable stands for the secret part.
LOGIN = re.compile(r"(?i)(?<=://)(?<!ssh://)(?![^/\s]*\$\{\w+\}@)([^/\s\"']+)@([\w.-]+)")


class PackageLock(Sealed):
    """What every node of every run installs, for as long as `request` stays the same."""

    request: str  # A digest of the lines, and of the Python, torch and Ray that they were resolved for.
    pins: tuple[str, ...]


def split_logins(lines: Iterable[str]) -> tuple[tuple[str, ...], dict[str, str]]:
    """Replaces the logins in URLs by variables, which uv expands. Returns the lines and the variables."""
    logins: dict[str, str] = {}

    def replace(match: re.Match[str]) -> str:
        name = LOGIN_PREFIX + re.sub(r"\W", "_", match[2], flags=re.ASCII).upper()
        while logins.setdefault(name, match[1]) != match[1]:
            name += "_2"
        return f"${{{name}}}@{match[2]}"

    return tuple(LOGIN.sub(replace, line) for line in lines), logins
