"""Fits jobs' workers onto nodes, fairly."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Callable, Sequence

from autoscaler.demand import Demand, cpus_per_worker


class Room:
    """The CPUs and GPUs that are still free on one node."""

    def __init__(self, cpus: float, gpus: float, names: frozenset[str] = frozenset(), zone: str | None = None) -> None:
        self._size = self._free = cpus, gpus
        self.names, self.zone = names, zone

    def take(self, demand: Demand) -> bool:
        gpus = demand.gpus or 0
        left = self._free[0] - cpus_per_worker(demand.cpus, gpus, *self._size), self._free[1] - gpus
        if fits := min(left) >= 0 and demand.accepts(self.names, self.zone):
            self._free = left
        return fits


Grow = Callable[[Demand], Room | None]


def seat(rooms: list[Room], demand: Demand, workers: int, grow: Grow = lambda demand: None) -> int:
    """Places the workers in `rooms`, and returns how many fit. `grow` adds a node that fits a worker, if it can."""
    for seated in range(workers):
        while not any(room.take(demand) for room in rooms):
            if (room := grow(demand)) is None:
                return seated
            rooms.append(room)
    return workers


def share_out(rooms: list[Room], demands: Sequence[Demand], grow: Grow | None = None) -> Counter[str]:
    """Gives each job its minimum, oldest job first, and then one worker at a time to the job that has the fewest."""
    shares: Counter[str] = Counter()
    grow_or_not = grow or (lambda demand: None)
    # Part of a minimum trains nothing, so a job that cannot have all of it gets only what is left over.
    short = []
    for demand in demands:
        if grow or seat(list(map(copy.copy, rooms)), demand, demand.fewest) == demand.fewest:
            shares[demand.job] = seat(rooms, demand, demand.fewest, grow_or_not)
        else:
            short.append(demand)
    hungry = [demand for demand in demands if demand not in short]
    while hungry:
        demand = min(hungry, key=lambda demand: shares[demand.job])
        if shares[demand.job] < demand.most and seat(rooms, demand, 1, grow_or_not):
            shares[demand.job] += 1
        else:
            hungry.remove(demand)
    for demand in short:
        shares[demand.job] = seat(rooms, demand, demand.fewest)
    return shares
