"""Decides which nodes to ask for, and each job's share of those that exist. It uses no Ray, clock or I/O.

Ray's autoscaler retries a refused node type for ever, so the choice of type is made here.
"""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from autoscaler.demand import Demand, Grant
from autoscaler.node_types import TYPE_LABEL, NodeType, NodeTypes
from autoscaler.packing import Room, seat, share_out

COOL_DOWN = 180.0
SLOW_LAUNCH = 90.0
# A node installs torch before it joins.
SLOW_BOOT = 900.0


@dataclass(frozen=True)
class LiveNode:
    id: str
    type: str | None
    cpus: float
    gpus: float


@dataclass(frozen=True)
class Observation:
    """`booting` gives each instance's type. `asked` and `refused` give a time by type, on the planner's clock."""

    nodes: tuple[LiveNode, ...] = ()
    booting: Mapping[str, str] = field(default_factory=dict)
    asked: Mapping[str, float] = field(default_factory=dict)
    refused: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Plan:
    """`wanted` is the nodes beyond those that are live, booting ones included."""

    wanted: Counter[NodeType]
    grants: dict[str, Grant]


class Planner:
    def __init__(self, node_types: NodeTypes) -> None:
        self._node_types = node_types
        self._types = {kind.name: kind for kind in node_types.types}
        self._failed_at: dict[str, float] = {}
        self._boots: dict[str, tuple[str, float]] = {}
        self._known: set[str] = set()
        self._arrivals: Counter[str] = Counter()
        self._short_since: dict[str, float] = {}

    def plan(self, seen: Observation, demands: Sequence[Demand], now: float) -> Plan:
        booting = self._healthy_boots(seen, now)
        gpus = int(any(node.gpus for node in seen.nodes) or any(kind.gpus for kind in self._types.values()))
        demands = [dataclasses.replace(each, gpus=gpus) if each.gpus is None else each for each in demands]
        demands.sort(key=lambda each: each.since)
        impossible = {each.job: self._impossible(each, seen) for each in demands}
        draining = frozenset(node for each in demands for node in each.draining)
        on_demand = frozenset(node.id for node in seen.nodes if (kind := self._type_of(node)) and kind.on_demand)
        spot = [node for node in seen.nodes if node.id not in draining | on_demand]
        # Replacements for nodes that then stayed can take the cluster past its limit.
        launched = sorted(filter(self._type_of, spot), key=lambda node: (-node.gpus, -node.cpus))
        extra = launched[self._node_types.working_nodes :]
        shares = share_out(_rooms([node for node in spot if node not in extra]), demands)
        overdue = self._overdue(demands, shares, now)

        order = _Order(self._node_types, seen, booting, self._preference(now))
        possible = [each for each in demands if not impossible[each.job]]
        # On-demand nodes come first, so that requests for spot nodes cannot use up the cluster's limit.
        soon = share_out(_rooms([*spot, *(kind for kind in booting if not kind.on_demand)]), demands)
        fallback = _rooms([node for node in seen.nodes if node.id in on_demand - draining])
        for each in possible:
            if each.job in overdue:
                seat(fallback, each, each.fewest - soon[each.job], lambda demand: order.add(demand, on_demand=True))
        room_for = self._node_types.working_nodes - len(launched)
        share_out(_rooms(spot), possible, lambda demand: order.add(demand, on_demand=False, limit=room_for))

        grants = {
            each.job: Grant(
                share=shares[each.job] if len(demands) > 1 or extra else None,
                gpus=each.gpus if self._types else None,
                nodes=frozenset(node.id for node in seen.nodes),
                on_demand_nodes=on_demand,
                may_use_on_demand=each.job in overdue,
                draining=draining,
                news=self._news(order.wanted, booting, now) if shares[each.job] < each.most else None,
                impossible=impossible[each.job],
                jobs=len(demands),
                embedded=bool(self._types) and not self._node_types.other_machines,
            )
            for each in demands
        }
        return Plan(order.wanted, grants)

    def _type_of(self, node: LiveNode) -> NodeType | None:
        return self._types.get(node.type or "")

    def _healthy_boots(self, seen: Observation, now: float) -> list[NodeType]:
        for name, at in seen.refused.items():
            self._failed_at[name] = max(at, self._failed_at.get(name, -math.inf))
        self._note_failed_boots(seen, now)
        self._boots = {key: self._boots.get(key, (name, now)) for key, name in seen.booting.items()}
        slow = {key for key, (_, since) in self._boots.items() if now - since > SLOW_BOOT}
        unanswered = [name for name, since in seen.asked.items() if now - since > SLOW_LAUNCH]
        self._failed_at |= dict.fromkeys([*unanswered, *(seen.booting[instance] for instance in slow)], now)
        return [self._types[name] for key, name in seen.booting.items() if key not in slow and name in self._types]

    def _note_failed_boots(self, seen: Observation, now: float) -> None:
        """Ray reports no error for a failed boot. The instance just stops booting, and no node of its type arrives."""
        booting = Counter(name for name, _ in self._boots.values())
        typed = {node.id: node.type for node in seen.nodes if node.type}
        self._arrivals = (self._arrivals + Counter(typed[node] for node in typed.keys() - self._known)) & booting
        self._known = set(typed)
        ended = Counter(name for key, (name, _) in self._boots.items() if key not in seen.booting)
        self._failed_at |= dict.fromkeys(ended - self._arrivals, now)
        self._arrivals -= ended

    def _cooling(self, now: float) -> dict[str, float]:
        return {name: at for name, at in self._failed_at.items() if now - at < COOL_DOWN}

    def _preference(self, now: float) -> list[NodeType]:
        """If every type has been refused, they take turns: the one refused longest ago is next."""
        cooling = self._cooling(now)
        return sorted(self._types.values(), key=lambda kind: cooling.get(kind.name, -math.inf))

    def _overdue(self, demands: Sequence[Demand], shares: Counter[str], now: float) -> set[str]:
        short = [each for each in demands if shares[each.job] < each.fewest]
        self._short_since = {each.job: self._short_since.get(each.job, now) for each in short}
        return {
            each.job
            for each in short
            if each.on_demand_after is not None and now - self._short_since[each.job] >= each.on_demand_after
        }

    def _impossible(self, demand: Demand, seen: Observation) -> str | None:
        if not self._types:
            return None  # Someone may add a node by hand.
        kinds = self._types.values()
        if len({kind.on_demand for kind in kinds}) > 1 and not all(kind.label for kind in kinds):
            return (
                f"Give each node type the label {TYPE_LABEL}: NAME, or Ray might launch on-demand nodes for spot ones."
            )
        largest_first = sorted(self._types.values(), key=lambda kind: -_workers_in(kind, demand))
        order = _Order(self._node_types, Observation(), [], largest_first, strict=False)
        limit, opted_in = self._node_types.working_nodes, demand.on_demand_after is not None

        def grow(demand: Demand) -> Room | None:
            return order.add(demand, False, limit) or (order.add(demand, True, limit) if opted_in else None)

        most = seat(_rooms([node for node in seen.nodes if not self._type_of(node)]), demand, demand.fewest, grow)
        if most == demand.fewest:
            return None
        if most:
            return f"The job needs {demand.fewest} workers, and this cluster can have {most}. Lower --workers."
        if not opted_in and order.add(demand, True):
            return "Only on-demand nodes fit a worker of this job. Allow them with --on-demand-after 0s."
        sizes = ", ".join(f"{kind.name} has {kind.cpus:g} CPUs and {kind.gpus:g} GPUs" for kind in self._types.values())
        return f"No node type fits a worker of this job: {sizes}. Lower --cpus-per-worker or --gpus-per-worker."

    def _news(self, wanted: Counter[NodeType], booting: list[NodeType], now: float) -> str | None:
        asking = [kind.name for kind in wanted - Counter(booting)]
        refused = [name for name in self._types if name in self._cooling(now)]
        if asking and set(asking) <= set(refused):
            return f"There is no capacity for {', '.join(refused)}. Still asking."
        if asking:
            return f"Asking for {', '.join(asking)}." + f" There was no capacity for {', '.join(refused)}." * bool(
                refused
            )
        return f"Booting {', '.join(kind.name for kind in wanted)}." if wanted else None


class _Order:
    """The nodes to ask for, added one at a time within the cluster's limits."""

    def __init__(
        self,
        node_types: NodeTypes,
        seen: Observation,
        booting: list[NodeType],
        preference: list[NodeType],
        strict: bool = True,
    ):
        self.wanted: Counter[NodeType] = Counter()
        self._working, self._strict = node_types.working_nodes, strict
        self._max_nodes, self._booting, self._preference = node_types.max_nodes, list(booting), preference
        names = {kind.name for kind in preference}
        self._counts = Counter(
            name for name in (*(n.type for n in seen.nodes), *seen.booting.values()) if name in names
        )

    def add(self, demand: Demand, on_demand: bool, limit: float = math.inf) -> Room | None:
        def suits(kind: NodeType) -> bool:
            # Nodes too small to add up to the minimum would fill the cluster and train nothing.
            fit = _workers_in(kind, demand)
            return (
                kind.on_demand == on_demand and fit > 0 and (fit * self._working >= demand.fewest or not self._strict)
            )

        if sum(count for kind, count in self.wanted.items() if kind.on_demand == on_demand) >= limit:
            return None
        if kind := next(filter(suits, self._booting), None):
            self._booting.remove(kind)
        else:
            # Ray launches nothing at all for a request that passes one of its limits.
            allowed = [kind for kind in self._preference if self._counts[kind.name] < kind.max_nodes]
            if self._counts.total() >= self._max_nodes or not (kind := next(filter(suits, allowed), None)):
                return None
            self._counts[kind.name] += 1
        self.wanted[kind] += 1
        return Room(kind.cpus, kind.gpus)


def _workers_in(kind: NodeType, demand: Demand) -> int:
    return seat(_rooms([kind]), demand, demand.fewest)


def _rooms(nodes: Sequence[LiveNode | NodeType]) -> list[Room]:
    return [Room(node.cpus, node.gpus) for node in nodes]
