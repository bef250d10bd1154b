"""Decides which nodes to ask for, and each job's share of those that exist. It uses no Ray, clock or I/O.

Ray's autoscaler retries a refused node type for ever, so the choice of type and zone is made here.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from autoscaler.demand import Demand, Grant
from autoscaler.feasibility import impossible
from autoscaler.node_types import NodeType, NodeTypes, gpu_names
from autoscaler.observation import BootTracker, LiveNode, Observation
from autoscaler.order import Order, room_on, workers_on
from autoscaler.packing import Grow, Room, ceded, seat, share_out
from autoscaler.refusals import LaunchHistory
from autoscaler.zones import Prospects, Stay


@dataclass(frozen=True)
class Plan:
    """`wanted` is the nodes beyond those that are live, booting ones included."""

    wanted: Counter[NodeType]
    grants: dict[str, Grant]


@dataclass(frozen=True)
class _Stock:
    """The nodes of one moment that are not draining, and the pools in order of preference."""

    spot: list[LiveNode]
    on_demand: list[LiveNode]
    booting: list[NodeType]
    preference: list[NodeType]

    @property
    def coming_spot(self) -> list[LiveNode | NodeType]:
        return [*self.spot, *(kind for kind in self.booting if not kind.on_demand)]

    @property
    def coming_on_demand(self) -> list[LiveNode | NodeType]:
        return [*self.on_demand, *(kind for kind in self.booting if kind.on_demand)]


class Planner:
    def __init__(self, node_types: NodeTypes) -> None:
        self._node_types = node_types
        self._types = {kind.name: kind for kind in node_types.types}
        self._history = LaunchHistory(backs_off=node_types.other_machines)
        self._boots = BootTracker(node_types, self._history)
        self._stays: dict[str, Stay] = {}
        self._short_since: dict[str, float] = {}

    def plan(self, seen: Observation, demands: Sequence[Demand], now: float) -> Plan:
        gpus = int(any(node.gpus for node in seen.nodes) or any(kind.gpus for kind in self._types.values()))
        demands = [replace(each, gpus=gpus) if each.gpus is None else each for each in demands]
        demands.sort(key=lambda each: each.since)
        by_hand = [node for node in seen.nodes if not self._type_of(node)]
        problems = {d.job: impossible(self._node_types, replace(d, zone=None), self._rooms(by_hand)) for d in demands}
        draining = frozenset(node for each in demands for node in each.draining)
        stock = self._take_stock(seen, draining, now)
        demands = self._choose_zones(demands, stock, seen, now)

        # Nodes in a zone that no job uses are on their way out, and take no place from others.
        zones = {None, *(each.zone for each in demands)}
        launched = [node for node in stock.spot if (kind := self._type_of(node)) and kind.zone in zones]
        # Replacements for nodes that then stayed can take the cluster past its limit.
        needed = self._needed(launched, demands) if len(demands) > 1 else set()
        ranked = sorted(launched, key=lambda node: (node not in needed, -node.gpus, -node.cpus))
        extra = set(ranked[self._node_types.working_nodes :])
        shares = share_out(rooms := self._rooms(node for node in stock.spot if node not in extra), demands)
        self._short_since = {d.job: self._short_since.get(d.job, now) for d in demands if shares[d.job] < d.fewest}
        self._history.urgent_since = max(self._short_since.values(), default=-math.inf)

        possible = [each for each in demands if not problems[each.job]]
        room_for = self._node_types.working_nodes - len(launched)
        order = self._order(possible, stock, seen, room_for, self._node_types.working_nodes - len(needed), now)
        grants = {
            each.job: Grant(
                share=shares[each.job] if len(demands) > 1 or extra else None,
                gpus=each.gpus if self._types else None,
                nodes=frozenset(node.id for node in seen.nodes),
                on_demand_nodes=frozenset(n.id for n in seen.nodes if (kind := self._type_of(n)) and kind.on_demand),
                may_use_on_demand=self._is_overdue(each, now),
                draining=draining,
                news=self._news(each, order, now)
                if shares[each.job] < each.most and (room_for > 0 or order.wanted)
                else None,
                impossible=problems[each.job],
                hopeless=self._hopeless(each, stock, seen, order, len(demands))
                if each.job in self._short_since
                else None,
                zone=each.zone,
                unsuitable=self._unsuitable(each, seen.nodes + seen.leaving, ceded(rooms, each, demands)),
                booting=any(self._suits(kind, each) for kind in set(stock.booting)),
                jobs=len(demands),
                embedded=bool(self._types) and not self._node_types.other_machines,
            )
            for each in demands
        }
        return Plan(order.wanted, grants)

    def _needed(self, nodes: list[LiveNode], demands: list[Demand]) -> set[LiveNode]:
        """The nodes that the jobs' minimums take."""
        largest_first = sorted(nodes, key=lambda node: (-node.gpus, -node.cpus))
        rooms = self._rooms(largest_first)
        share_out(list(rooms), [replace(each, most=each.fewest) for each in demands])
        return {node for node, room in zip(largest_first, rooms, strict=True) if room.jobs}

    def _take_stock(self, seen: Observation, draining: frozenset[str], now: float) -> _Stock:
        booting, spot, on_demand = self._boots.update(seen, now), list[LiveNode](), list[LiveNode]()
        for node in seen.nodes:
            kind = self._type_of(node)
            if node.id not in draining:
                (on_demand if kind and kind.on_demand else spot).append(node)
            elif kind:
                self._history.note_reclaim(kind, now)
        listed = list(dict.fromkeys(kind.title for kind in self._types.values()))

        def rank(kind: NodeType) -> tuple[float, int, float]:
            """If every pool has been refused, they take turns: the one refused longest ago is next."""
            return self._history.troubled_at(kind, now), listed.index(kind.title), seen.prices.get(kind.name, math.inf)

        return _Stock(spot, on_demand, booting, sorted(self._types.values(), key=rank))

    def _choose_zones(self, demands: list[Demand], stock: _Stock, seen: Observation, now: float) -> list[Demand]:
        if not (zones := [kind.zone for kind in stock.preference if kind.zone]):
            return [replace(each, zone=None) for each in demands]
        self._stays = {each.job: stay for each in demands if (stay := self._stays.get(each.job))}
        for each in demands:
            if each.job not in self._stays:
                best = next((kind.zone for kind in self._pools(replace(each, zone=None), stock.preference, now)), None)
                self._stays[each.job] = Stay(each.zone if each.zone in zones else best or zones[0], now)
        for each in demands:
            placed = [replace(other, zone=self._stays[other.job].zone) for other in demands]
            self._stays[each.job].review(self._prospects(replace(each, zone=None), placed, stock, seen, now), now)
        return [replace(each, zone=self._stays[each.job].zone) for each in demands]

    def _prospects(self, demand: Demand, jobs: list[Demand], stock: _Stock, seen: Observation, now: float) -> Prospects:
        def workers_by_zone(nodes: list[LiveNode | NodeType], jobs: list[Demand]) -> Counter[str]:
            found: Counter[str] = Counter()
            occupied = sorted({room.zone for room in self._rooms(nodes) if room.zone} | {self._stays[demand.job].zone})
            for zone in occupied:
                moved = [replace(each, zone=zone) if each.job == demand.job else each for each in jobs]
                found[zone] = share_out(self._rooms(nodes), moved)[demand.job]
            return found

        pools = self._pools(demand, stock.preference, now)
        fresh = [kind for kind in pools if self._history.troubled_at(kind, now) == -math.inf]
        askable = [kind for kind in pools if self._history.allowance(kind, stock.booting, now)]
        # A node that is only at risk may train for hours, so it is not left for a zone that has fewer.
        at_risk = [node for node in seen.nodes if node.id in demand.at_risk]
        overdue = [replace(each, most=each.fewest) for each in jobs if self._is_overdue(each, now)]
        largest = max((workers_on(kind, demand) for kind in pools), default=0)
        return Prospects(
            fewest=demand.fewest,
            most=min(demand.most, largest * self._node_types.working_nodes),
            spot=workers_by_zone([*stock.coming_spot, *at_risk], jobs),
            on_demand=workers_by_zone(stock.coming_on_demand, overdue),
            untried=_zones_of(kind for kind in fresh if not kind.on_demand),
            untried_on_demand=_zones_of(kind for kind in fresh if kind.on_demand),
            unanswered=set(_zones_of(self._types[name] for name in seen.asked if name in self._types)),
            next_pools=_zones_of(fresh or askable[:1]),
            meets_quota=self._history.meets_quota(pools),
            movable=demand.movable,
        )

    def _order(
        self, demands: list[Demand], stock: _Stock, seen: Observation, room_for: int, room_for_minimums: int, now: float
    ) -> Order:
        names = [*(node.type for node in seen.nodes), *seen.booting.values()]
        order = Order(
            self._node_types,
            stock.preference,
            existing=[self._types[name] for name in names if name in self._types],
            booting=stock.booting,
            allowance=lambda kind: self._history.allowance(kind, stock.booting, now),
            most_booting=self._history.most_booting(seen.proven, now) - (len(seen.booting) - len(stock.booting)),
        )

        def add(demand: Demand, on_demand: bool = False) -> Room | None:
            return order.add(lambda kind: kind.on_demand == on_demand and self._suits(kind, demand))

        def within(limit: int) -> Grow:
            return lambda each: (
                add(each) if sum(n for k, n in order.wanted.items() if not k.on_demand) < limit else None
            )

        # On-demand nodes come first, so that requests for spot nodes cannot use up the cluster's limit.
        soon, fallback = share_out(self._rooms(stock.coming_spot), demands), self._rooms(stock.on_demand)
        for each in demands:
            if self._is_overdue(each, now):
                seat(fallback, each, each.fewest - soon[each.job], lambda demand: add(demand, on_demand=True))
        # A job that can use none of a full cluster's nodes gets its minimum, and the others then give as many up.
        minimums = [replace(each, most=each.fewest) for each in demands]
        if len(demands) > 1 and self._fit(minimums, stock, room_for_minimums):
            share_out(self._rooms(stock.spot), minimums, within(room_for_minimums))
        added = [kind for kind in order.wanted.elements() if not kind.on_demand]
        share_out(rooms := self._rooms([*stock.spot, *added]), demands, within(room_for))
        for each in demands:
            if (stay := self._stays.get(each.job)) and stay.trial:
                seat(rooms, replace(each, zone=stay.trial), stay.enough, add)
        return order

    def _fit(self, minimums: list[Demand], stock: _Stock, limit: int) -> bool:
        """Whether the jobs could all have their minimums with no more than `limit` new spot nodes."""
        order = Order(self._node_types, [kind for kind in stock.preference if not kind.on_demand])
        share_out(self._rooms(stock.spot), minimums, lambda each: order.add(lambda k: self._suits(k, each)))
        return order.wanted.total() <= limit

    def _hopeless(self, demand: Demand, stock: _Stock, seen: Observation, order: Order, jobs: int) -> str | None:
        """Only a job that has nothing booting, and no other type to try, is given up."""
        own = self._rooms([*stock.spot, *stock.on_demand])
        if stock.booting or seat(own, demand, demand.fewest) == demand.fewest:
            return None
        anywhere, opted_in = replace(demand, zone=None), demand.on_demand_after is not None
        kinds = [k for k in stock.preference if self._suits(k, anywhere) and (opted_in or not k.on_demand)]
        # Other nodes count against the quota, and waiting will free it.
        launched = list(filter(self._type_of, seen.nodes))
        others = any(jobs > 1 or node.id in demand.draining or not self._accepts(demand, node) for node in launched)
        left = [kind for kind in kinds if order.new[kind] or order.has_room_for(kind)]
        return self._history.verdict(left, self._short_since[demand.job], shares_quota=others)

    def _news(self, demand: Demand, order: Order, now: float) -> str | None:
        pools = self._pools(replace(demand, zone=None), self._types.values(), now)
        trouble = self._history.news(pools)
        booting = [kind for kind in order.wanted - order.new if self._suits(kind, demand)]
        if booting and not order.new:
            return f"Booting {_titles(booting)}{f' in {demand.zone}' * bool(demand.zone)}."
        # A pool that is only asked again is not named, so that the news stays the same while pools take turns.
        first_tries = [kind for kind in order.new if kind in pools and not self._history.news([kind])]
        asking = f"Asking for {_titles(first_tries)}." if first_tries else "Still asking." * bool(trouble)
        return " ".join(filter(None, [asking, trouble] if first_tries else [trouble, asking])) or None

    def _pools(self, demand: Demand, kinds: Iterable[NodeType], now: float) -> list[NodeType]:
        """The pools that the job may be given a node of now."""
        on_demand = self._is_overdue(demand, now)
        return [kind for kind in kinds if self._suits(kind, demand) and (on_demand or not kind.on_demand)]

    def _suits(self, kind: NodeType, demand: Demand) -> bool:
        # Nodes too small to add up to the minimum would fill the cluster and train nothing.
        return workers_on(kind, demand) * self._node_types.working_nodes >= demand.fewest

    def _is_overdue(self, demand: Demand, now: float) -> bool:
        """Whether spot nodes have been short of the job's minimum for long enough to use on-demand ones."""
        since = self._short_since.get(demand.job)
        return since is not None and demand.on_demand_after is not None and now - since >= demand.on_demand_after

    def _type_of(self, node: LiveNode) -> NodeType | None:
        return self._types.get(node.type or "")

    def _unsuitable(self, demand: Demand, nodes: Sequence[LiveNode], others: set[frozenset[str]]) -> frozenset[str]:
        rooms = zip(nodes, self._rooms(nodes), strict=True)
        return frozenset(n.id for n, room in rooms if room.names in others or not demand.accepts(room.names, room.zone))

    def _accepts(self, demand: Demand, node: LiveNode) -> bool:
        (room,) = self._rooms([node])
        return demand.accepts(room.names, room.zone)

    def _rooms(self, nodes: Iterable[LiveNode | NodeType]) -> list[Room]:
        def room(node: LiveNode) -> Room:
            kind, names = self._type_of(node), gpu_names(node.gpu_model)
            return Room(node.cpus, node.gpus, names | kind.gpu_names if kind else names, kind.zone if kind else None)

        return [room_on(node) if isinstance(node, NodeType) else room(node) for node in nodes]


def _zones_of(kinds: Iterable[NodeType]) -> list[str]:
    return list(dict.fromkeys(kind.zone for kind in kinds if kind.zone))


def _titles(kinds: Iterable[NodeType]) -> str:
    return ", ".join(dict.fromkeys(kind.title for kind in kinds))
