"""Whether a script that saves for itself has finished a save: its files are closed, and have stopped changing."""

from __future__ import annotations

from collections.abc import Callable

from elastic_agent.filesync.quiet import Quiet
from elastic_agent.filesync.scope import Listing
from elastic_agent.protocol.file_kinds import named_like_a_log

# A file that is not named like a save is a log once it has been open, or has kept changing, for this long.
_LONGEST_WRITE = 5.0
_LONGEST_SHARED_WRITE = 10.0


class Rest:
    """Logs never stand still, so they hold nothing up and are taken as they are."""

    def __init__(self, looks_like_a_save: Callable[[str], bool], listing: Listing) -> None:
        self._looks_like_a_save = looks_like_a_save
        self.unfinished: list[str] = []
        self._seen, self._quiet = listing, Quiet()
        self._logs: set[str] = set()
        self._open_logs: set[str] = set()  # These are logs only while they stay open.
        self._opened: dict[str, tuple[float, int]] = {}  # When, and after how many saves.
        self._changing: dict[str, tuple[float, float]] = {}  # Since when, and when last.

    def is_log(self, path: str) -> bool:
        return path in self._logs or path in self._open_logs or named_like_a_log(path)

    @property
    def quiet(self) -> bool:
        return self._quiet.reached

    def note(self, now: float, listing: Listing, open_files: dict[str, bool]) -> None:
        """`open_files` says of each file that is open for writing whether it is only appended to."""
        were_open, changed = self.unfinished, differing(listing, self._seen)
        self._note_open(now, open_files)
        self._changing = {path: times for path, times in self._changing.items() if now - times[1] < 2}
        for path in changed:
            since = self._changing.get(path, (now, now))[0]
            self._changing[path] = since, now
            if now - since > _LONGEST_WRITE and path not in open_files and not self._looks_like_a_save(path):
                self._logs.add(path)
        self.unfinished = [path for path in open_files if not self.is_log(path)]
        self._quiet.note(now, [path for path in changed if not self.is_log(path)], were_open)
        self._seen = listing

    def _note_open(self, now: float, open_files: dict[str, bool]) -> None:
        self._logs |= {path for path, appends in open_files.items() if appends}
        self._opened = {path: self._opened.get(path, (now, self._quiet.saves)) for path in open_files}
        self._open_logs = {
            path
            for path, (since, saves) in self._opened.items()
            if (now - since > _LONGEST_WRITE and (path.lower().endswith(".txt") or not self._looks_like_a_save(path)))
            # What stays open while saves come and go is no part of one.
            or (self._quiet.saves >= saves + 3 and now - since > _LONGEST_SHARED_WRITE)
        }


def differing(one: Listing, other: Listing) -> set[str]:
    return set() if one == other else {path for path, _ in one.items() ^ other.items()}
