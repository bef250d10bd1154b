"""Builds the list of nodes to ask Ray for, one node at a time, within the cluster's limits."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from autoscaler.demand import Demand
from autoscaler.node_types import NodeType, NodeTypes
from autoscaler.packing import Room, seat


class Order:
    """`existing` lists the live and booting nodes, and `booting` those of the latter that may yet join."""

    def __init__(
        self,
        node_types: NodeTypes,
        preference: Sequence[NodeType],
        existing: Iterable[NodeType] = (),
        booting: Sequence[NodeType] = (),
        allowance: Callable[[NodeType], float] = lambda kind: math.inf,
        most_booting: float = math.inf,
    ) -> None:
        self.wanted: Counter[NodeType] = Counter()
        self.new: Counter[NodeType] = Counter()  # Those of them that are not booting yet.
        self._max_nodes, self._preference, self._booting = node_types.max_nodes, preference, list(booting)
        self._allowance, self._most_new = allowance, most_booting - len(booting)
        self._counts = Counter(kind.title for kind in existing)

    def add(self, suits: Callable[[NodeType], bool]) -> Room | None:
        """Adds the best node that suits, and returns the room on it."""
        if kind := next(filter(suits, self._booting), None):
            self._booting.remove(kind)
        elif kind := self._best_new(suits):
            self._counts[kind.title] += 1
            self.new[kind] += 1
        else:
            return None
        self.wanted[kind] += 1
        return room_on(kind)

    def has_room_for(self, kind: NodeType) -> bool:
        # Ray launches nothing at all for a request that passes one of its limits.
        return self._counts[kind.title] < kind.max_nodes and self._counts.total() < self._max_nodes

    def _best_new(self, suits: Callable[[NodeType], bool]) -> NodeType | None:
        if self.new.total() >= self._most_new:
            return None
        # If the best pool may be asked for only one node, the others wait for its answer.
        best = next((k for k in self._preference if suits(k) and self.has_room_for(k) and self._allowance(k)), None)
        return best if best and self.new[best] < self._allowance(best) else None


def room_on(kind: NodeType) -> Room:
    return Room(kind.cpus, kind.gpus, kind.gpu_names, kind.zone)


@functools.lru_cache(maxsize=1024)
def workers_on(kind: NodeType, demand: Demand) -> int:
    return seat([room_on(kind)], demand, int(kind.cpus) or demand.fewest)
