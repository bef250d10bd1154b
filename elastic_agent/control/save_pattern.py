"""Which files make up one of the script's saves, so that a slow rank or a pause does not split one in two."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

# Files that come further apart than this belong to different saves.
LONGEST_PAUSE = 10.0

# A worker, and a kind of file that its node wrote.
Part = tuple[int, str]


@dataclass
class SavePattern:
    """A save is expected to have the parts of the one before. A part that fails to come is not expected again."""

    _captures: list[list[Part]] = field(default_factory=list)  # Of the newest save.
    _expected: set[Part] = field(default_factory=set)
    _optional: set[Part] = field(default_factory=set)
    _added_at: float = -math.inf

    @property
    def complete(self) -> bool:
        return self._expected <= self._optional.union(*self._captures)

    def overdue(self, now: float) -> bool:
        return now - self._added_at > LONGEST_PAUSE

    def begins_another(self, parts: list[Part], now: float) -> bool:
        return self.overdue(now) or not set().union(*self._captures).isdisjoint(parts)

    def end_save(self) -> None:
        self._optional |= self._expected.difference(*self._captures)

    def add(self, parts: list[Part], captured_at: float, now: float) -> None:
        """Each worker's `parts` are in the order of their writing."""
        if self.begins_another(parts, captured_at):
            self.end_save()
            self._expected, self._captures = _from_first_recurring(self._captures, set(parts)), []
        self._captures.append(parts)
        self._added_at = now


def _from_first_recurring(captures: list[list[Part]], recurring: set[Part]) -> set[Part]:
    """What came before that, such as a configuration file, was no part of a save."""
    for index, parts in enumerate(captures):
        if first := next((part for part in parts if part in recurring), None):
            earlier = {part for part in parts[: parts.index(first)] if part[0] == first[0]}
            return set[Part]().union(*captures[index:]) - earlier
    return set()
