"""Fits jobs' workers onto nodes, fairly."""

from __future__ import annotations

import copy
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from autoscaler.demand import Demand, cpus_per_worker


class Room:
    """The CPUs and GPUs that are still free on one node."""

    def __init__(self, cpus: float, gpus: float, names: frozenset[str] = frozenset(), zone: str | None = None) -> None:
        self._size = self._free = cpus, gpus
        self.names, self.zone = names, zone
        self.jobs: frozenset[str] = frozenset()  # Those with a worker here.

    def take(self, demand: Demand) -> bool:
        gpus = demand.gpus or 0
        left = self._free[0] - cpus_per_worker(demand.cpus, gpus, *self._size), self._free[1] - gpus
        if fits := min(left) >= 0 and demand.accepts(self.names, self.zone):
            self._free, self.jobs = left, self.jobs | {demand.job}
        return fits


Grow = Callable[[Demand], Room | None]


def seat(rooms: list[Room], demand: Demand, workers: int, grow: Grow = lambda demand: None) -> int:
    """Places the workers in `rooms`, and returns how many fit. `grow` adds a node that fits a worker, if it can."""
    return sum(itertools.islice(_seats(rooms, demand, grow), max(0, workers)))


def _seats(rooms: list[Room], demand: Demand, grow: Grow) -> Iterator[int]:
    """Places one worker at a time. Rooms only fill up, so one that had no place is not tried again."""
    for index in itertools.count():
        if index == len(rooms):
            if (room := grow(demand)) is None:
                return
            rooms.append(room)
        while rooms[index].take(demand):
            yield 1


def share_out(rooms: list[Room], demands: Sequence[Demand], grow: Grow | None = None) -> Counter[str]:
    """Gives each job its minimum, oldest job first, and then one worker at a time to the job that has the fewest."""
    shares: Counter[str] = Counter()
    grow_or_not = grow or (lambda demand: None)
    # A job that can use any node leaves the others those that they depend on.
    rooms.sort(key=lambda room: sum(demand.accepts(room.names, room.zone) for demand in demands))
    # Part of a minimum trains nothing, so a job that cannot have all of it gets only what is left over.
    short = []
    for demand in demands:
        if grow or seat(list(map(copy.copy, rooms)), demand, demand.fewest) == demand.fewest:
            shares[demand.job] = seat(rooms, demand, demand.fewest, grow_or_not)
        else:
            short.append(demand)
    hungry = [demand for demand in demands if demand not in short]
    seats = {demand.job: _seats(rooms, demand, grow_or_not) for demand in hungry}
    while hungry:
        demand = min(hungry, key=lambda demand: shares[demand.job])
        if shares[demand.job] < demand.most and next(seats[demand.job], 0):
            shares[demand.job] += 1
        else:
            hungry.remove(demand)
    for demand in short:
        shares[demand.job] = seat(rooms, demand, demand.fewest)
    return shares


def ceded(rooms: Sequence[Room], demand: Demand, demands: Sequence[Demand]) -> set[frozenset[str]]:
    """The names of the types that a job must leave to others, which could not use the nodes that it has been given."""
    own = {(room.names, room.zone) for room in rooms if demand.job in room.jobs}
    choosy = {other.job for other in demands if not all(other.accepts(*each) for each in own)}
    theirs = {room.names for room in rooms if room.jobs & choosy and demand.accepts(room.names, room.zone)}
    return theirs - {names for names, _ in own}
