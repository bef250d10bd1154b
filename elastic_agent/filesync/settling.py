"""Decides when a script has finished writing a checkpoint of its own: its files are closed and no longer change."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Collection

from elastic_agent.filesync.scope import Listing
from elastic_agent.protocol.file_kinds import kind_of, named_like_a_log

QUIET = 1.0
_GAPS_REMEMBERED_FOR = 10.0
# A file that is not named like a checkpoint is taken for a log once it has been open or changing for this long.
_LONGEST_WRITE = 5.0
_LONGEST_SHARED_WRITE = 10.0


class SettleDetector:
    """Follows the listings of a folder. Logs never stop changing, so they hold nothing up and are stored as is."""

    def __init__(self, is_checkpoint: Callable[[str], bool], listing: Listing) -> None:
        self._is_checkpoint = is_checkpoint
        self.unfinished: list[str] = []
        self._seen = listing
        self._changed_at = self._polled_at = -math.inf
        self._kinds: set[str] = set()
        self._checkpoints = 0  # How often the same kind of file has been written again after a pause.
        self._gaps: deque[tuple[float, float, bool]] = deque()  # Each pause's end, its length, and if a kind recurred.
        self._logs: set[str] = set()
        self._open_logs: set[str] = set()  # These are logs only while they stay open.
        self._opened: dict[str, tuple[float, int]] = {}  # When each file was opened, and after how many checkpoints.
        self._changing: dict[str, tuple[float, float]] = {}  # When each file began to change, and last changed.

    def is_log(self, path: str) -> bool:
        return path in self._logs or path in self._open_logs or named_like_a_log(path)

    @property
    def quiet(self) -> bool:
        """Whether nothing has changed for a second, or for half the pause of a script that saves more often."""
        frequent = sum(recurred for _, _, recurred in self._gaps) >= 2
        needed = min(QUIET, max(gap for _, gap, _ in self._gaps) / 2) if frequent else QUIET
        return self._polled_at - self._changed_at >= needed

    def note(self, now: float, listing: Listing, open_files: dict[str, bool]) -> None:
        """`open_files` says of each file that is open for writing whether it is only appended to."""
        were_open, changed = self.unfinished, differing(listing, self._seen)
        self._note_open(now, open_files)
        self._changing = {path: times for path, times in self._changing.items() if now - times[1] < 2}
        for path in changed:
            since = self._changing.get(path, (now, now))[0]
            self._changing[path] = since, now
            if now - since > _LONGEST_WRITE and path not in open_files and not self._is_checkpoint(path):
                self._logs.add(path)
        self.unfinished = [path for path in open_files if not self.is_log(path)]
        self._note_gap(now, [path for path in changed if not self.is_log(path)], were_open)
        self._seen = listing

    def _note_gap(self, now: float, changed: Collection[str], were_open: Collection[str]) -> None:
        if changed:
            kinds = {kind_of(path) for path in changed if path not in were_open}
            gap, recurred = self._polled_at - self._changed_at if self._kinds else 0, bool(kinds & self._kinds)
            self._gaps.append((now, gap, recurred))
            self._checkpoints += recurred and gap >= QUIET / 4
            self._kinds |= kinds
            self._changed_at = now
        self._polled_at = now
        while self._gaps and self._gaps[0][0] < now - _GAPS_REMEMBERED_FOR:
            self._gaps.popleft()

    def _note_open(self, now: float, open_files: dict[str, bool]) -> None:
        self._logs |= {path for path, appends in open_files.items() if appends}
        self._opened = {path: self._opened.get(path, (now, self._checkpoints)) for path in open_files}
        self._open_logs = {
            path
            for path, (since, checkpoints) in self._opened.items()
            if (now - since > _LONGEST_WRITE and (path.lower().endswith(".txt") or not self._is_checkpoint(path)))
            # A file that stays open while several checkpoints come and go is no part of any.
            or (self._checkpoints >= checkpoints + 3 and now - since > _LONGEST_SHARED_WRITE)
        }


def differing(one: Listing, other: Listing) -> set[str]:
    return set() if one == other else {path for path, _ in one.items() ^ other.items()}
