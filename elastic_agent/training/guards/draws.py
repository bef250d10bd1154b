"""Stops a script whose inner loop draws from a random generator of its own.

Tracking that generator would not help: a micro-batch's draws would still depend on which other micro-batches the same
worker took.
"""

from __future__ import annotations

import torch

from elastic_agent.protocol.errors import UsageError
from elastic_agent.training.guards.late_state import refusal
from elastic_agent.training.guards.watched import WatchedGenerator
from elastic_agent.training.variables import Place

_STEPS = 4


class Draws:
    """Compares the script's generators before and after the inner loop, in a process's first few steps."""

    def __init__(self, generators: list[WatchedGenerator]) -> None:
        self._generators, self._steps = generators, 0
        self._before: list[object] = []
        self._ends: dict[str, tuple[object, int | None]] = {}

    def step_ends(self) -> None:
        self._steps += 1
        if self._steps == _STEPS:
            self._generators = []

    def inner_loop_starts(self) -> None:
        self._before = [each.mark() for each in self._generators]

    def inner_loop_ends(self) -> None:
        for watched, before in zip(self._generators, self._before, strict=True):
            if (state := watched.mark()) == before:
                continue
            seed = watched.value.initial_seed() if isinstance(watched.value, torch.Generator) else None
            last_state, last_seed = self._ends.setdefault(watched.place.name, (state, seed))
            # A generator that the script reseeds each time does not depend on earlier draws.
            if last_state != state and last_seed == seed:
                raise drawn_from(watched.place)


def drawn_from(place: Place) -> UsageError:
    return refusal(
        place,
        "is a random generator that the inner loop or the dataset draws from",
        "Draw from the global generators of torch, NumPy or Python, which are seeded for each micro-batch",
    )
