"""The description of synced folders at one moment. See docs/checkpoints.md."""

from __future__ import annotations

import re
from pathlib import PurePosixPath

from elastic_agent.protocol.frozen import Frozen, Sealed
from elastic_agent.protocol.manifest import KEPT

# Stands for the folder in which a framework's adapter saves. No path is empty.
SAVES = ""
# A number that tells the parts of one save apart, or else one that tells saves apart.
_NUMBER = re.compile(r"((?:rank|shard|part|layer|expert|__)[-_]?\d+|\d+-of-\d+)|\d+", re.IGNORECASE)


class SyncedFile(Frozen):
    """A symbolic link has `link` and no `key`."""

    key: str = ""
    sha256: str = ""
    link: str | None = None
    size: int = 0
    mtime_ns: int = 0


Files = dict[str, SyncedFile]


class Changes(Frozen):
    """What one node did to one folder. `removed` names files and whole subfolders."""

    written: Files = {}  # noqa: RUF012 (pydantic copies defaults)
    removed: tuple[str, ...] = ()


class Version(Sealed):
    """`folders` goes by each folder's path as the user gave it. `step` is known only if an adapter saved."""

    run: int
    number: int
    step: int | None = None
    sync: str | None = None
    has_save: bool = True  # Or else only logs, removals or the job's first files set it apart.
    folders: dict[str, Files] = {}  # noqa: RUF012 (pydantic copies defaults)


def worth_keeping(versions: list[Version]) -> list[Version]:
    """Of versions from the newest to the oldest: the newest, and the last few saves to fall back on."""
    return versions[:1] + [version for version in versions[1:] if version.has_save][: KEPT - versions[0].has_save]


def applied(files: Files, changes: list[Changes]) -> Files:
    """A write wins over a removal, and an earlier node's write over a later one's."""
    removed = {path for each in changes for path in each.removed}
    inside = tuple(f"{path}/" for path in removed)
    result = {path: file for path, file in files.items() if path not in removed and not path.startswith(inside)}
    for each in reversed(changes):
        result |= each.written
    return result


def kind_of(path: str) -> str:
    """The same for one file of each save: `step-10/rank1.pt` and `step-20/rank1.pt`, but not `step-10/rank2.pt`."""
    return _NUMBER.sub(lambda match: match[1] or "#", path)


def numbers_of(path: str) -> list[int]:
    """Those that `kind_of` leaves out."""
    return [int(match[0]) for match in _NUMBER.finditer(path) if not match[1]]


def is_of_one_rank(kind: str) -> bool:
    return bool(re.search(r"(rank|shard|__)[-_]?\d", kind, re.IGNORECASE))


def download_name(folder: str) -> str:
    """Where a synced folder goes in a download."""
    path = PurePosixPath(folder)
    return path.name if path.is_absolute() or path.parts[:1] in (("..",), ("~",)) else folder
