"""What the driver knows about which nodes reach each other."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

Pair = tuple[str, str]  # Two nodes, in sorted order.


@dataclass
class ProbeRound:
    number: int
    asked: dict[int, str]  # Agents, with their nodes.
    complete: bool  # Every node tries all the others.
    answers: dict[int, tuple[int, ...]] = field(default_factory=dict)


@dataclass
class Network:
    cut: set[Pair] = field(default_factory=set)
    excluded: dict[str, float] = field(default_factory=dict)  # Nodes, and since when.
    round: ProbeRound | None = None
    rounds: int = 0
    began_at: float = -math.inf
    # The result of the last round:
    failed: set[Pair] = field(default_factory=set)
    was_complete: bool = False
    ended_at: float = -math.inf
    # What may make the next round due:
    step: int | None = None
    moved_at: float = 0.0
    trouble_at: float | None = None
