"""The cloud and Ray's autoscaler: nodes are launched as the planner asks, and taken as the trace says."""

from __future__ import annotations

import random
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from autoscaler.node_types import NodeType, NodeTypes
from autoscaler.observation import LiveNode, Observation
from autoscaler.trace import Trace
from elastic_agent.simulator.clock import Clock
from elastic_agent.simulator.scenario import Scenario

# As in cluster.yaml.
_IDLE_TIMEOUT = 120.0
# This share of a tick keeps rounding from putting a look at the trace on the wrong side of the tick's edge.
_PAST_THE_EDGE = 1e-6


@dataclass(eq=False)
class SimulatedInstance:
    id: str
    kind: NodeType
    launched_at: float
    booted: bool = False
    deadline: float | None = None
    idle_since: float | None = None
    usable_since: float | None = None


class Cloud:
    def __init__(
        self,
        scenario: Scenario,
        clock: Clock,
        on_notice: Callable[[SimulatedInstance], None],
        on_loss: Callable[[SimulatedInstance], None],
    ) -> None:
        self._scenario, self._clock, self._on_notice, self._on_loss = scenario, clock, on_notice, on_loss
        room = 2 * scenario.most  # For replacements, as in cluster.yaml.
        zones = [f"zone {number + 1}" for number in range(len(scenario.traces))]
        self._pools = [
            NodeType(f"spot {zone}", 1, 1, room, False, zone, zone, "spot") for zone in zones
        ] * scenario.spot
        on_demand = [NodeType(f"on-demand {zone}", 1, 1, room, True, zone, zone, "on-demand") for zone in zones]
        self.node_types = NodeTypes((*self._pools, *on_demand), room, scenario.most)
        self.instances: dict[str, SimulatedInstance] = {}
        self.changed = True  # Whether anything has changed since `observe` was last called.
        self.usable, self.preemptions = 0.0, 0
        self._paid = dict.fromkeys(self.node_types.types, 0.0)  # In seconds.
        self._random, self._launches, self._capacity = random.Random(0), 0, dict.fromkeys(self._pools, 0)
        self._refused: dict[str, float] = {}
        self._prices = {pool.name: price for pool, price in zip(self._pools, scenario.spot_prices, strict=False)}
        for pool, trace in zip(self._pools, scenario.traces, strict=False):
            self._follow_trace(pool, trace)

    @property
    def paid_spot(self) -> tuple[float, ...]:
        return tuple(self._paid[pool] for pool in self._pools)

    @property
    def paid_on_demand(self) -> float:
        return sum(seconds for kind, seconds in self._paid.items() if kind.on_demand)

    @property
    def zones_with_room(self) -> set[str | None]:
        return {pool.zone for pool in self._pools if self._room(pool) > 0}

    def lasting_spot(self, zone: str | None) -> list[SimulatedInstance]:
        return [each for pool in self._pools if pool.zone == zone for each in self._unwarned(pool)]

    def observe(self) -> Observation:
        self.changed, every = False, self.instances.values()
        return Observation(
            tuple(LiveNode(each.id, each.kind.name, 1, 1) for each in every if each.booted),
            booting={each.id: each.kind.name for each in every if not each.booted},
            refused=self._refused,
            prices=self._prices,
        )

    def provide(self, wanted: Counter[NodeType]) -> None:
        booting = Counter(each.kind for each in self.instances.values() if not each.booted)
        for kind, count in (wanted - booting).items():
            granted = count if kind.on_demand else min(count, self._room(kind))
            if granted < count and self._refused.get(kind.name) != self._clock.now:
                self._refused[kind.name], self.changed = self._clock.now, True
            for _ in range(granted):
                self._launch(kind)

    def note_ready(self, instance: SimulatedInstance) -> None:
        if instance.usable_since is None:
            instance.usable_since = self._clock.now

    def note_idle(self, instance: SimulatedInstance) -> None:
        def time_out() -> None:
            if instance.idle_since == since:
                self._terminate(instance)

        since = instance.idle_since = self._clock.now
        self._clock.after(_IDLE_TIMEOUT, time_out)
        if instance.deadline is None:  # The rest of a notice is time that the job could have used.
            self._end_use(instance)

    def close(self) -> None:
        for instance in list(self.instances.values()):
            self._terminate(instance)

    def _follow_trace(self, pool: NodeType, trace: Trace) -> None:
        """As with `--replay`, a drop in capacity counts from when its notices go out."""
        notice, now = self._scenario.notice, self._clock.now
        at = now + _PAST_THE_EDGE * trace.gap
        capacity = trace.least_between(at, at + notice)
        self.changed |= capacity != self._capacity[pool]
        self._capacity[pool], unwarned = capacity, self._unwarned(pool)
        for instance in self._random.sample(unwarned, max(0, len(unwarned) - capacity)):
            instance.deadline = now + notice
            self._clock.at(instance.deadline, partial(self._preempt, instance))
            if notice:
                self._on_notice(instance)
        change = min(trace.next_change(at), trace.next_change(at + notice) - notice)
        self._clock.at(change, partial(self._follow_trace, pool, trace))

    def _unwarned(self, pool: NodeType) -> list[SimulatedInstance]:
        return [each for each in self.instances.values() if each.kind is pool and each.deadline is None]

    def _room(self, pool: NodeType) -> int:
        return self._capacity[pool] - len(self._unwarned(pool))

    def _launch(self, kind: NodeType) -> None:
        def boot() -> None:
            instance.booted = self.changed = True
            self.note_idle(instance)

        self._launches += 1
        instance = SimulatedInstance(str(self._launches), kind, self._clock.now)
        self.instances[instance.id], self.changed = instance, True
        self._clock.after(self._scenario.delays.boot, boot)

    def _preempt(self, instance: SimulatedInstance) -> None:
        self.preemptions += instance.id in self.instances
        self._terminate(instance)
        self._on_loss(instance)

    def _terminate(self, instance: SimulatedInstance) -> None:
        if self.instances.pop(instance.id, None):
            self._end_use(instance)
            self._paid[instance.kind] += self._clock.now - instance.launched_at
            self.changed = True

    def _end_use(self, instance: SimulatedInstance) -> None:
        if instance.usable_since is not None:
            self.usable += self._clock.now - instance.usable_since
            instance.usable_since = None
