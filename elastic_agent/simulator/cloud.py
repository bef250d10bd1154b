"""The cloud and Ray's autoscaler: nodes are launched as the planner asks, and taken as the trace says."""

from __future__ import annotations

import random
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from autoscaler.capacity import LiveNode, Observation
from autoscaler.node_types import NodeType, NodeTypes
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
        spot = NodeType("spot", 1, 1, room, label="spot")
        on_demand = NodeType("on-demand", 1, 1, room, on_demand=True, label="on-demand")
        self.node_types = NodeTypes((spot, on_demand) if scenario.spot else (on_demand,), room, scenario.most)
        self.instances: dict[str, SimulatedInstance] = {}
        self.changed = True  # Whether anything has changed since `observe` was last called.
        self.usable, self.preemptions = 0.0, 0
        self.paid = {False: 0.0, True: 0.0}  # Seconds, by whether the node is on demand.
        self._random, self._launches, self._capacity = random.Random(0), 0, 0
        self._refused: dict[str, float] = {}
        if scenario.spot:
            self._follow_trace()

    @property
    def lasting_spot(self) -> int:
        return sum(each.booted for each in self._unwarned())

    def observe(self) -> Observation:
        self.changed, every = False, self.instances.values()
        return Observation(
            tuple(LiveNode(each.id, each.kind.name, 1, 1) for each in every if each.booted),
            booting={each.id: each.kind.name for each in every if not each.booted},
            refused=self._refused,
        )

    def provide(self, wanted: Counter[NodeType]) -> None:
        booting = Counter(each.kind for each in self.instances.values() if not each.booted)
        room = self._capacity - len(self._unwarned())
        for kind, count in (wanted - booting).items():
            granted = count if kind.on_demand else min(count, room)
            if granted < count:
                self._refused[kind.name] = self._clock.now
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

    def _follow_trace(self) -> None:
        """As with `--replay`, a drop in capacity counts from when its notices go out."""
        trace, notice, now = self._scenario.trace, self._scenario.notice, self._clock.now
        at = now + _PAST_THE_EDGE * trace.gap
        capacity = trace.least_between(at, at + notice)
        self.changed |= capacity != self._capacity
        self._capacity, unwarned = capacity, self._unwarned()
        for instance in self._random.sample(unwarned, max(0, len(unwarned) - capacity)):
            instance.deadline = now + notice
            self._clock.at(instance.deadline, partial(self._preempt, instance))
            if notice:
                self._on_notice(instance)
        self._clock.at(min(trace.next_change(at), trace.next_change(at + notice) - notice), self._follow_trace)

    def _unwarned(self) -> list[SimulatedInstance]:
        return [each for each in self.instances.values() if not each.kind.on_demand and each.deadline is None]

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
            self.paid[instance.kind.on_demand] += self._clock.now - instance.launched_at
            self.changed = True

    def _end_use(self, instance: SimulatedInstance) -> None:
        if instance.usable_since is not None:
            self.usable += self._clock.now - instance.usable_since
            instance.usable_since = None
