"""The description of a job's files. See docs/reference/formats.md.

Each node stores what its workers change as a numbered stream of change sets. The driver knows only how far each stream
has come. A version is the whole list of files at one moment, made from the version before and the change sets since.
"""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import PosixPath
from typing import Any, ClassVar, Self, TypeVar

from pydantic import model_validator

from elastic_agent.protocol.base import Frozen, Sealed
from elastic_agent.protocol.manifest import KEPT, CheckpointId

# A path is absolute, or else starts at the working folder. These two folders in it are the job's own.
OWN = ".elastic_train"
OUTPUTS, SAVES = f"{OWN}/outputs", f"{OWN}/saves"


class SyncedFile(Frozen):
    """A whole object in storage, or a part of one from `offset` on. A link, folder or deletion has no `key`."""

    key: str = ""
    offset: int | None = None
    size: int = 0
    sha256: str = ""
    mtime_ns: int = 0
    mode: int = 0o644
    link: str | None = None
    is_folder: bool = False  # Listed only if it has been empty.
    deleted: bool = False  # The script has deleted a file that was submitted.
    replaces: str | None = None  # The checksum of the file that was submitted at this path, or "" if there was none.
    in_set_up: bool = False  # It was written before the script's first step.
    is_save: bool = False
    size_at_save: int | None = None  # Of a log: how much of it is older than the script's own last save.
    shown_as: str | None = None  # Where a file from outside the working folder goes in a download.


Files = dict[str, SyncedFile]


class Changes(Sealed):
    """What one node's workers did between two captures. `removed` names files and whole folders.

    Sets are applied by `round`, and within a round the lowest `rank` wins.
    """

    round: int
    rank: int
    call: tuple[int, int] | None = None  # The generation and commit point of the last `every` call begun.
    from_set_up: bool = False  # Every new process repeats the set-up, which must not undo what training wrote.
    written: Files = {}  # noqa: RUF012 (pydantic copies defaults)
    removed: tuple[str, ...] = ()


class VersionInfo(Frozen):
    """All that the driver knows of a version."""

    run: int
    number: int
    generation: int = 0
    step: int | None = None  # Older releases stored an adapter's save as a version, with its step.
    has_save: bool = True  # If not, it differs from the version before only in logs and the like.
    resumable: bool = True  # If not, it is only for `download`.
    is_empty: bool = False  # The script has started over.
    final: bool = False  # The job succeeded with these files.
    adapted: bool = False  # An adapter saves for the script, so only those saves are resumed from.
    trained: bool = False  # A script has taken a step.
    first_weights: int | None = None  # A checksum, by which a script that starts from zero again is known.


class Version(Sealed, VersionInfo):
    """Format 1 has a list for each synced folder, and format 2 one list of whole paths."""

    FORMAT: ClassVar[int] = 2

    format: int = FORMAT
    files: Files = {}  # noqa: RUF012 (pydantic copies defaults)

    @property
    def info(self) -> VersionInfo:
        return VersionInfo(**{name: getattr(self, name) for name in VersionInfo.model_fields})

    @model_validator(mode="before")
    @classmethod
    def _migrate(cls, fields: Any) -> Any:
        if not isinstance(fields, dict) or fields.get("format") != 1:
            return fields
        files = {}
        for folder, listed in fields.get("folders", {}).items():
            root = PosixPath(folder or SAVES).expanduser()
            for path, file in listed.items():
                shown = str(PosixPath(root.name, path)) if root.is_absolute() else None
                files[str(root / path)] = file | {"shown_as": shown, "is_save": folder == fields["sync"]}
        return fields | {"files": files, "final": True, "trained": True}


class Tree(Frozen):
    """The job's files at one moment: those of a version or a checkpoint, and then some change sets."""

    serial: int = 0  # Each later tree of a run has a higher number.
    first_stream: int = 0  # Earlier streams were given up when the job went back to a save.
    version: tuple[int, int] | None = None
    checkpoint: CheckpointId | None = None
    # For each stream, the last set that is part of the version or checkpoint, and the last set that counts.
    spans: dict[int, tuple[int, int]] = {}  # noqa: RUF012 (pydantic copies defaults)
    # A call that began before one of these generations, at that commit point or a later one, was run again.
    regroups: tuple[tuple[int, int], ...] = ()

    @property
    def changed(self) -> bool:
        return any(last > first for first, last in self.spans.values())

    @property
    def empty(self) -> bool:
        return not (self.version or self.checkpoint or self.changed)

    def up_to(self, positions: dict[int, int]) -> Self:
        """A copy of the tree in which these streams end at these change sets."""
        ends = {stream: (first := self.spans.get(stream, (0, 0))[0], max(first, n)) for stream, n in positions.items()}
        return self.model_copy(update={"spans": {s: span for s, span in (self.spans | ends).items() if span[1]}})

    def undoes(self, call: tuple[int, int] | None) -> bool:
        return call is not None and any(call[0] < number and call[1] >= commits for number, commits in self.regroups)


Info = TypeVar("Info", bound=VersionInfo)


def resumable(versions: list[Info]) -> list[Info]:
    """The versions that a restarted script may begin with. Both lists run from the newest to the oldest."""
    adapted = any(version.adapted for version in versions)
    return [version for version in versions if version.resumable and not (adapted and version.step is None)]


def worth_keeping(versions: list[Info]) -> list[Info]:
    """Keeps the newest version, the one to resume from, and the last few saves to fall back on."""
    candidates = resumable(versions)
    kept = versions[:1] + candidates[:1] + [version for version in candidates if version.has_save][:KEPT]
    return [version for version in versions if version in kept]


def applied(files: Files, sets: Iterable[Changes]) -> Files:
    """The files after these change sets. Within a round, a write wins over another node's removal of its folder."""
    result, written_in = dict(files), dict[str, tuple[int, int]]()
    for changes in sorted(sets, key=lambda each: (each.round, -each.rank)):
        spared = {path for path, file in result.items() if not file.in_set_up} if changes.from_set_up else set()
        if changes.removed:
            removed = set(changes.removed)
            for path in [path for path in result if not removed.isdisjoint(_with_folders(path)) and path not in spared]:
                number, rank = written_in.get(path, (-1, 0))
                if not result[path].deleted and (path in removed or number < changes.round or rank == changes.rank):
                    del result[path]
        written = {path: file for path, file in changes.written.items() if path not in spared}
        result |= written
        written_in |= dict.fromkeys(written, (changes.round, changes.rank))
    return result


def _with_folders(path: str) -> Iterable[str]:
    while path:
        yield path
        path = path.rpartition("/")[0]
