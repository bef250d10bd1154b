"""Keeps each job in one zone, since traffic between zones can cost many times what the GPUs do. It uses no I/O.

EC2 tells how many nodes a zone has only by launching them. So a job that its zone leaves short makes a trial: it asks
another zone for enough nodes to be worth a move. If they are launched it moves, and otherwise they idle out.
"""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, field

# A job that can train moves only for this many times its workers, when it has been short and in place for a while.
MANY_MORE, SHORT_FOR, IN_PLACE_FOR = 1.5, 600.0, 1800.0
# A zone answers within seconds, unless the cluster's limits keep it from being asked.
_LONGEST_ANSWER = 120.0
# A trial that launches too few nodes has cost their boots, so that zone is left alone for a time that doubles.
FIRST_REST, _LONGEST_REST, _LONGEST_REST_BELOW_MIN = 900.0, 4 * 3600.0, 3600.0
_ON_DEMAND = "on demand in "  # A zone's on-demand pools rest apart from its spot pools.


@dataclass(frozen=True)
class Prospects:
    """What the zones hold for one job. Workers are counted on nodes that are live or booting, and not draining."""

    fewest: int
    most: int  # As far as the cluster's limits allow.
    spot: Counter[str]  # The workers that it would have on spot nodes in each zone.
    on_demand: Counter[str]
    untried: list[str]  # The zones with a spot pool that has not failed lately, best first.
    untried_on_demand: list[str]  # Likewise, once the job may have on-demand nodes.
    unanswered: set[str]  # Those with a launch under way.
    next_pools: list[str]  # The zones that are worth asking for any node that the job may have, best first.
    meets_quota: bool
    movable: bool


@dataclass
class Stay:
    """A job's zone, and its search for a better one."""

    zone: str
    since: float
    trial: str | None = None
    enough: int = 0  # The workers that would make a move worthwhile.
    _trial_since: float = 0.0
    _short: tuple[bool, float] | None = None  # Whether the job is below its minimum, and since when.
    _wasted: dict[str, tuple[float, int]] = field(default_factory=dict)  # When a zone's trial last failed, how often.

    def review(self, seen: Prospects, now: float) -> None:
        held = seen.spot[self.zone]
        below = held < seen.fewest
        if held + seen.on_demand[self.zone] >= seen.fewest:
            self._wasted = {key: value for key, value in self._wasted.items() if not key.startswith(_ON_DEMAND)}
        if held >= seen.most:
            self.trial = self._short = None
            return
        if not self._short or self._short[0] != below:
            self._short = below, now
        waited = now - self._short[1]
        self.enough = seen.fewest if below else math.ceil(MANY_MORE * held)
        settled = waited >= SHORT_FOR and now - self.since >= IN_PLACE_FOR
        if not (below or (seen.movable and settled and self.enough <= seen.most)):
            self.trial = None
            return
        best = max(seen.spot, key=seen.spot.__getitem__, default=self.zone)
        empty = not (held or seen.on_demand[self.zone] or self.zone in seen.unanswered)
        exhausted = _has_answered(self.zone, seen)
        if seen.spot[best] >= self.enough and (exhausted or best == self.trial or (below and waited > _LONGEST_ANSWER)):
            self._move(best, now)
        elif empty:  # With nothing to leave behind, a move costs nothing.
            self.trial = None
            if seen.spot[best]:
                self._move(best, now)
            elif seen.next_pools and self.zone not in seen.next_pools:
                self.zone, self.since = seen.next_pools[0], now
        else:
            if self.trial and (_has_answered(self.trial, seen) or now - self._trial_since > _LONGEST_ANSWER):
                self._end_trial(self.trial, seen, below, now)
            if exhausted and not self.trial:
                rested = (zone for zone in seen.untried if now >= self._rests_until(zone, below))
                self.trial, self._trial_since = next(rested, None), now
            unserved = held + seen.on_demand[self.zone] < seen.fewest and self.zone not in seen.untried_on_demand
            if exhausted and unserved and not self.trial:
                self._follow_on_demand(seen, now)

    def _follow_on_demand(self, seen: Prospects, now: float) -> None:
        """The job cannot train on what its zone has, spot or on demand, so it loses nothing by trying another."""
        rested = (zone for zone in seen.untried_on_demand if now >= self._rests_until(_ON_DEMAND + zone, True))
        if zone := next(rested, None):
            for each in (self.zone, zone):
                self._waste(_ON_DEMAND + each, now)
            self.zone, self.since = zone, now

    def _end_trial(self, zone: str, seen: Prospects, below: bool, now: float) -> None:
        self.trial, got = None, seen.spot[zone]
        # The nodes that the job holds here count against the quota, and may be all that keeps it from its minimum.
        closer = got > seen.spot[self.zone] or seen.meets_quota
        if got and below and closer and not seen.on_demand[self.zone]:
            self._waste(self.zone, now)
            self.zone, self.since = zone, now
        elif got:
            self._waste(zone, now)

    def _waste(self, zone: str, now: float) -> None:
        self._wasted[zone] = now, self._wasted.get(zone, (now, 0))[1] + 1

    def _rests_until(self, zone: str, below: bool) -> float:
        at, times = self._wasted.get(zone, (-math.inf, 0))
        return at + min(FIRST_REST * 2.0 ** min(times - 1, 10), _LONGEST_REST_BELOW_MIN if below else _LONGEST_REST)

    def _move(self, zone: str, now: float) -> None:
        self.zone, self.since, self.trial, self._short = zone, now, None, None
        # A job that finds no on-demand node in a zone comes straight back, and must not set out again at once.
        self._wasted = {key: value for key, value in self._wasted.items() if key.startswith(_ON_DEMAND)}


def _has_answered(zone: str, seen: Prospects) -> bool:
    """Whether the zone has given all the spot nodes that it will for now."""
    return zone not in seen.untried and zone not in seen.unanswered
