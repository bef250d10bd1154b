"""One synced folder on one node: what has changed in it since it was last stored."""

from __future__ import annotations

import os
import shutil
import uuid
from dataclasses import dataclass
from pathlib import Path

from elastic_agent.sync.listing import Listing, Stamp, being_written, named_like_a_log, scan
from elastic_agent.sync.quiet import Quiet

_LONGEST_TEXT_WRITE, _LONGEST_SHARED_WRITE = 5.0, 10.0


@dataclass(frozen=True)
class Copy:
    """Changes, set aside so that the script can go on writing. A link has no file."""

    written: dict[str, tuple[Stamp, Path | None]]
    removed: tuple[str, ...]
    baseline: Listing


class SyncedFolder:
    """Logs never stand still, so they hold nothing up and are taken as they are."""

    def __init__(self, root: Path, apart: set[Path] | None = None) -> None:
        self.root, self.apart = root, apart or set()
        self.baseline = self.scan()
        self.unfinished: list[str] = []
        self._seen, self._quiet = self.baseline, Quiet()
        self._logs: set[str] = set()
        self._appended: set[str] = set()  # These stay logs once they are closed.
        self._opened: dict[str, tuple[float, int]] = {}  # When, and after how many saves.
        self._now = 0.0

    def scan(self) -> Listing:
        return scan(self.root, self.apart)

    def is_log(self, path: str) -> bool:
        return path in self._logs or named_like_a_log(path)

    def changes(self) -> list[str]:
        """As of the last poll, oldest first."""
        return sorted(_differing(self._seen, self.baseline), key=lambda path: self._seen.get(path, (0, 0))[1])

    def poll(self, now: float) -> bool:
        """Whether the folder is at rest."""
        listing, were_open, self._now = self.scan(), self.unfinished, now
        self.unfinished = self._open_files() if listing != self.baseline else []
        self._quiet.note(now, [path for path in _differing(listing, self._seen) if not self.is_log(path)], were_open)
        self._seen = listing
        return not self.unfinished and (self._quiet.reached or all(map(self.is_log, self.changes())))

    def copy_at_rest(self, scratch: Path, now: float) -> Copy | None:
        """All of the changes, or None if the folder was not at rest throughout."""
        if not self.poll(now):
            return None
        copy = self._copy(self._seen, scratch, link=False)
        moved = _differing(self.scan(), self._seen) | _differing(copy.baseline, self._seen)
        return copy if all(map(self.is_log, moved)) and not self._open_files() else None

    def copy_finished(self, scratch: Path, link: bool) -> Copy:
        """Leaves files that are being written for the next time. `link` is for files that never change."""
        self._seen = self.scan()
        self.unfinished = self._open_files()
        return self._copy(self._seen, scratch, link)

    def _open_files(self) -> list[str]:
        found = being_written(self.root)
        self._logs -= {path for path in self._opened.keys() - found.keys() if path not in self._appended}
        self._appended |= {path for path, appends in found.items() if appends}
        self._opened = {path: self._opened.get(path, (self._now, self._quiet.saves)) for path in found}
        for path, (since, saves) in self._opened.items():
            text = path.lower().endswith(".txt") and self._now - since > _LONGEST_TEXT_WRITE
            # What stays open while saves come and go is no part of one.
            lasting = self._quiet.saves >= saves + 3 and self._now - since > _LONGEST_SHARED_WRITE
            (self._logs.add if found[path] or text or lasting else self._logs.discard)(path)
        return [path for path in found if not self.is_log(path)]

    def _copy(self, listing: Listing, scratch: Path, link: bool) -> Copy:
        written: dict[str, tuple[Stamp, Path | None]] = {}
        for path, stamp in listing.items():
            if stamp.link and self.baseline.get(path) != stamp:
                written[path] = stamp, None
            elif self.baseline.get(path) != stamp and path not in self.unfinished:
                source, target = self.root / path, scratch / uuid.uuid4().hex
                try:
                    (os.link if link else shutil.copyfile)(source, target)
                    after = source.stat()
                except FileNotFoundError:
                    continue
                if self.is_log(path) or Stamp(after.st_size, after.st_mtime_ns) == stamp:
                    written[path] = stamp._replace(size=target.stat().st_size), target
        kept = {path: stamp for path, stamp in self.baseline.items() if path in listing}
        removed = {self._highest_missing(path) for path in self.baseline.keys() - listing.keys()}
        return Copy(written, tuple(sorted(removed)), kept | {path: stamp for path, (stamp, _) in written.items()})

    def _highest_missing(self, path: str) -> str:
        """Removing a subfolder also removes what other nodes wrote in it, as it would on a shared disk."""
        parents = reversed(Path(path).parents[:-1])
        return next((str(parent) for parent in parents if not (self.root / parent).is_dir()), path)


def _differing(one: Listing, other: Listing) -> set[str]:
    return {path for path, _ in one.items() ^ other.items()}
