"""Learns which files make up one of the script's saves, so that a slow rank does not split a save in two."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field

from elastic_agent.protocol.file_kinds import is_of_one_rank, kind_of, numbers_of

# Files that come further apart than this belong to different saves.
_LONGEST_PAUSE = 10.0

# A node's rank, and a kind of file that it wrote.
Part = tuple[int, str]


@dataclass
class SavePattern:
    """A save is expected to have the parts of the one before."""

    nodes: int = 1
    # What an earlier worker group showed, for the first save of this one. That group had other ranks on other nodes.
    _on_every_node: bool = False
    _inherited: set[Part] = field(default_factory=set)
    _saves: int = 0
    _captures: list[list[Part]] = field(default_factory=list)  # The parts of the newest save, by round.
    _expected: set[Part] = field(default_factory=set)
    _optional: set[Part] = field(default_factory=set)
    _added_at: float = -math.inf
    _ended: bool = False

    @property
    def complete(self) -> bool:
        parts = set[Part]().union(*self._captures)
        if self._ended or not parts:
            return True
        if self._expected:
            return self._expected <= parts | self._optional
        everywhere = self.sharded or (self._on_every_node and self._saves == 1)
        if everywhere and len({node for node, _ in parts}) < self.nodes:
            return False
        return self._inherited.isdisjoint(parts) or self._inherited <= parts

    @property
    def sharded(self) -> bool:
        return any(is_of_one_rank(kind) for parts in self._captures for _, kind in parts)

    def for_next_group(self, nodes: int) -> SavePattern:
        parts = (self._expected or self._inherited.union(*self._captures)) - self._optional
        everywhere = any(node for node, _ in parts) if self.nodes > 1 and self._saves else self._on_every_node
        return SavePattern(nodes, everywhere, {part for part in parts if not (part[0] or is_of_one_rank(part[1]))})

    def overdue(self, now: float) -> bool:
        return now - self._added_at > _LONGEST_PAUSE

    def postpone(self, later: Callable[[float], float]) -> None:
        if self._captures:
            self._added_at = later(self._added_at)

    def begins_another(self, parts: list[Part], now: float) -> bool:
        return self.overdue(now) or not set().union(*self._captures).isdisjoint(parts)

    def end_save(self) -> None:
        """Parts that have not come, such as the best model so far, are not waited for again."""
        self._optional |= self._expected.difference(*self._captures)
        self._ended = True

    def add(self, parts: list[Part], captured_at: float, now: float) -> None:
        """Each node's `parts` are in the order of their writing."""
        if self.begins_another(parts, captured_at):
            self.end_save()
            self._expected, self._captures = _from_first_recurring(self._captures, set(parts)), []
            self._saves, self._ended = self._saves + 1, False
        self._captures.append(parts)
        self._optional -= {part for part in parts if part[0]}  # That node was only late.
        self._added_at = now


def by_save(written: list[tuple[int, str]]) -> list[list[Part]]:
    """Splits (node, path) pairs by save: a slow rank's part of one may come with a quick rank's part of the next."""
    series = {path: re.sub(r"\d+", "#", path) for _, path in written if is_of_one_rank(kind_of(path))}
    newest = {series[path]: numbers_of(path) for path in sorted(series, key=numbers_of)}
    late = {path for path in series if numbers_of(path) < newest[series[path]]}
    saves = (
        [(node, kind_of(path)) for node, path in written if (path in late) == is_late] for is_late in (True, False)
    )
    return [parts for parts in saves if parts]


def _from_first_recurring(captures: list[list[Part]], recurring: set[Part]) -> set[Part]:
    """The parts from the first that recurs. Earlier ones, such as a configuration file, were no part of a save."""
    for index, parts in enumerate(captures):
        if first := next((part for part in parts if part in recurring), None):
            earlier = {part for part in parts[: parts.index(first)] if part[0] == first[0]}
            return set[Part]().union(*captures[index:]) - earlier
    return set()
