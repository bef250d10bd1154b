"""How long a folder must stand still before its changes count as a finished save."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Collection

from elastic_agent.protocol.file_kinds import kind_of

QUIET = 1.0
_REMEMBERED = 10.0


class Quiet:
    """One second, unless the script saves more often than that. Then it is half of the gap between saves."""

    def __init__(self) -> None:
        self._changed_at = self._polled_at = -math.inf
        self.saves = 0  # How often the same kind of file has come again after a pause.
        self._kinds: set[str] = set()
        self._gaps: deque[tuple[float, float, bool]] = deque()  # Its end, its length, and whether a save recurred.

    def note(self, now: float, changed: Collection[str], were_open: Collection[str]) -> None:
        if changed:
            kinds = {kind_of(path) for path in changed if path not in were_open}
            self._gaps.append(
                (now, self._polled_at - self._changed_at if self._kinds else 0, bool(kinds & self._kinds))
            )
            self.saves += self._gaps[-1][2] and self._gaps[-1][1] >= QUIET / 4
            self._kinds |= kinds
            self._changed_at = now
        self._polled_at = now
        while self._gaps and self._gaps[0][0] < now - _REMEMBERED:
            self._gaps.popleft()

    @property
    def reached(self) -> bool:
        frequent = sum(recurred for _, _, recurred in self._gaps) >= 2
        needed = min(QUIET, max(gap for _, gap, _ in self._gaps) / 2) if frequent else QUIET
        return self._polled_at - self._changed_at >= needed
