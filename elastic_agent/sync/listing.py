"""What is in a folder, and which of its files are being written."""

from __future__ import annotations

import contextlib
import os
import re
import stat
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

import psutil

from elastic_agent.protocol.versions import SyncedFile

# Starts the name of a file that is still being restored.
PARTIAL = ".elastic-train-"
_LOG = re.compile(r"\.(log|out|err|csv|tsv|jsonl)$|tfevents[^/]*$|log[^/]*\.txt$", re.IGNORECASE)


class Stamp(NamedTuple):
    size: int
    mtime_ns: int
    link: str | None = None


Listing = dict[str, Stamp]


def stamp_of(file: SyncedFile) -> Stamp:
    return Stamp(file.size, file.mtime_ns, file.link)


def named_like_a_log(path: str) -> bool:
    return bool(_LOG.search(path))


def scan(root: Path, apart: Collection[Path] = ()) -> Listing:
    """By relative path, which is "." if `root` is a file. Whatever vanishes meanwhile is left out."""
    listing: Listing = {}

    def visit(path: Path) -> None:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            status = path.lstat()
            if stat.S_ISDIR(status.st_mode):
                for child in path.iterdir():
                    if child not in apart and not child.name.startswith(PARTIAL):
                        visit(child)
            elif stat.S_ISLNK(status.st_mode):
                # The folder has another path on the next node.
                if (link := path.readlink()).is_relative_to(root):
                    link = Path(os.path.relpath(link, path.parent))
                listing[str(path.relative_to(root))] = Stamp(0, 0, str(link))
            elif stat.S_ISREG(status.st_mode):
                listing[str(path.relative_to(root))] = Stamp(status.st_size, status.st_mtime_ns)

    visit(root)
    return listing


def being_written(root: Path, pids: Iterable[int] | None = None) -> dict[str, bool]:
    """The files that any process has open for writing, and whether each is only appended to."""
    found: dict[str, bool] = {}
    # Not psutil's open_files(), which asks the file system about every descriptor on the machine.
    for pid in psutil.pids() if pids is None else pids:
        with contextlib.suppress(OSError):
            for descriptor in os.listdir(f"/proc/{pid}/fd"):
                with contextlib.suppress(OSError):
                    target = os.readlink(f"/proc/{pid}/fd/{descriptor}")
                    if f"{target}/".startswith(f"{root}/") and not target.endswith(" (deleted)"):
                        facts = Path(f"/proc/{pid}/fdinfo/{descriptor}").read_text()
                        flags = int(facts.partition("flags:")[2].split()[0], 8)
                        if flags & (os.O_WRONLY | os.O_RDWR):
                            path = str(Path(target).relative_to(root))
                            found[path] = found.get(path, True) and bool(flags & os.O_APPEND)
    return found
