"""Measures what a run spends: its share of each of the cluster's instances, at the prices of the time.

See docs/reference/spot.md.
"""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Mapping, Set
from dataclasses import dataclass, field

from autoscaler.billing import Billing, Instance, Product, Quote
from elastic_agent.control.budget import time_to_stop
from elastic_agent.control.events import Node, SpendSeen
from elastic_agent.control.state import Agent, State
from elastic_agent.protocol.status import Spending

# Beyond these ages, a list of instances or a spot price would be a guess.
_STALE_LIST, _STALE_PRICE = 120.0, 3600.0
# A change of price may be published late, so the newest time is priced again at each reading.
_FIRM_AFTER = 900.0
# Ray counts a released agent's resources as used for a few seconds.
_RELEASE_LAG = 10.0
# For a new instance to be listed, and for Ray to act on an idle one.
_REACTION = 60.0


@dataclass
class InstanceTime:
    """Instance time, kept as such until its price is firm. A price that comes late thus loses nothing."""

    firm: float = 0.0
    open: dict[Product, list[tuple[float, float, float]]] = field(default_factory=dict)  # Start, end, instances.

    def add(self, product: Product, start: float, end: float, instances: float) -> None:
        if end > start and instances:
            uses = self.open.setdefault(product, [])
            if uses and uses[-1][1:] == (start, instances):
                start = uses.pop()[0]
            uses.append((start, end, instances))

    def settle(self, quotes: Mapping[Product, Quote]) -> None:
        # A set's order would vary, and round equal bills differently.
        for product in [each for each in self.open if each in quotes]:
            quote = quotes[product]
            until = quote.as_of - _FIRM_AFTER
            for start, end, instances in self.open.pop(product):
                if quote.changes[0][0] <= start < until:
                    self.firm += instances * quote.cost(start, min(end, until))
                    start = until
                self.add(product, start, end, instances)

    def total(self, quotes: Mapping[Product, Quote]) -> tuple[float, set[Product]]:
        """The dollars that are known, and the products that lack a price for some of their time."""
        dollars, unpriced = self.firm, set()
        for product, uses in self.open.items():
            quote = quotes.get(product)
            for start, end, instances in uses:
                dollars += instances * quote.cost(start, end) if quote else 0
                if not quote or start < quote.changes[0][0] or end > quote.as_of + _STALE_PRICE:
                    unpriced.add(product)
        return dollars, unpriced


@dataclass
class Meter:
    before: Spending | None = None  # What the earlier runs spent.
    billing: Billing | None = None
    elsewhere: bool = False  # The cluster is neither local nor on AWS, so its cost is unknown.
    began: float | None = None
    paid: InstanceTime = field(default_factory=InstanceTime)
    on_demand: InstanceTime = field(default_factory=InstanceTime)
    _read_at: float = 0.0
    _reserve: float | None = None
    _shares: dict[str, float] = field(default_factory=dict)  # By instance, at the last reading.
    _last_use: dict[str, tuple[float, float]] = field(default_factory=dict)  # The share then, and when it was ours.
    _closed: bool = False
    # The totals at the last reading, since the status is asked for far more often.
    _paid: tuple[float, Set[Product]] = (0.0, frozenset())
    _on_demand: tuple[float, Set[Product]] = (0.0, frozenset())

    def read(self, state: State, time: float) -> SpendSeen:
        if not self._closed:
            self.began = time if self.began is None else self.began
            if state.surveyed:
                self._learn(state.grant.billing)
                self.elsewhere = not (self.billing or state.grant.embedded)
            if self.billing:
                self._charge(state, self.billing, time)
            self._read_at, self._closed = time, state.outcome is not None
        unpriced = state.surveyed and not self.billing
        return SpendSeen(self.spending, self._problem(), unpriced)

    @property
    def spending(self) -> Spending | None:
        """The spend over all runs, or None if none of them has had anything to count."""
        before = self.before or Spending()
        if self.elsewhere:
            return before.model_copy(update={"whole": False, "on_demand": None})
        if not self.billing or (self.billing.listed_at is None and not self._problem()):
            return self.before
        on_demand, unpriced = self._on_demand
        return Spending(
            known=before.known + self._paid[0],
            whole=before.whole and not self._problem(),
            on_demand=None if before.on_demand is None or unpriced or self._blind() else before.on_demand + on_demand,
            reserve=before.reserve if self._reserve is None else self._reserve,
        )

    def _learn(self, billing: Billing | None) -> None:
        """A restarted fleet begins with no list and no prices."""
        if billing and (known := self.billing):
            newest = known if billing.listed_at is None else billing
            billing = dataclasses.replace(newest, quotes={**known.quotes, **billing.quotes}, problem=billing.problem)
        self.billing = billing or self.billing

    def _charge(self, state: State, billing: Billing, time: float) -> None:
        assert self.began is not None
        nodes = {node.address: node for node in state.nodes.values()}
        agents: dict[str, list[Agent]] = defaultdict(list)
        for agent in state.agents.values():
            agents[agent.node.address].append(agent)
        uses: dict[tuple[float, float, Product], float] = defaultdict(float)
        shares = {}
        for each in billing.instances:
            address = each.address or ""
            shares[each.id] = self._share(state, each, nodes.get(address), agents[address], time)
            start = self._read_at if each.id in self._shares else max(each.launched, self.began)
            # Nobody is left to see the job's nodes idle until Ray ends them.
            end = time + billing.idle_timeout if state.outcome and not each.head else time
            uses[start, end, each.product] += shares[each.id]
        on_demand: dict[tuple[float, float, Product], float] = defaultdict(float)
        for (start, end, product), instances in uses.items():
            self.paid.add(product, start, end, instances)
            on_demand[start, end, product.on_demand] += instances
        for (start, end, product), instances in on_demand.items():
            self.on_demand.add(product, start, end, instances)
        self.paid.settle(billing.quotes)
        self.on_demand.settle(billing.quotes)
        self._paid, self._on_demand = self.paid.total(billing.quotes), self.on_demand.total(billing.quotes)
        self._shares = shares
        self._last_use = {key: use for key, use in self._last_use.items() if key in shares}
        if not state.outcome:
            self._note_reserve(state, billing)

    def _share(self, state: State, instance: Instance, node: Node | None, ours: list[Agent], time: float) -> float:
        """Jobs share a busy node by their use of it, an idle one as they last used it, and any other evenly."""
        evenly = 1 / state.grant.jobs
        if instance.head:
            return evenly
        share, ours_at = self._last_use.get(instance.id, (evenly, -math.inf))
        if node and ours:
            gpus, cpus = len(ours) * (state.gpus_per_worker or 0), sum(agent.cpus for agent in ours)
            if all_gpus := max(gpus, node.gpus - node.free_gpus):
                self._last_use[instance.id] = gpus / all_gpus, time
            else:
                self._last_use[instance.id] = cpus / max(cpus, node.cpus - node.free_cpus), time
        elif node and node.free_cpus < node.cpus and state.grant.jobs > 1 and time - ours_at > _RELEASE_LAG:
            self._last_use[instance.id] = 0.0, ours_at
        else:
            return share
        return self._last_use[instance.id][0]

    def _note_reserve(self, state: State, billing: Billing) -> None:
        """What stopping may cost at most, with the nodes that the job may get meanwhile."""
        ours = [each for each in billing.instances if self._shares[each.id] and each.product in billing.quotes]
        prices = {each: billing.quotes[each.product].price for each in ours}
        if not (nodes := [price for each, price in prices.items() if not each.head]):
            return
        coming = min(state.most_workers - max(len(state.agents), len(nodes)), billing.most_nodes - len(nodes))
        hourly = sum(price * self._shares[each.id] for each, price in prices.items()) + max(0, coming) * max(nodes)
        self._reserve = hourly * (time_to_stop(state) + billing.idle_timeout + _REACTION) / 3600

    def _blind(self) -> bool:
        assert self.billing and self.began is not None
        if self.billing.listed_at is None:
            return bool(self.billing.problem) or self._read_at - self.began > _STALE_LIST
        return self._read_at - self.billing.listed_at > _STALE_LIST

    def _problem(self) -> str | None:
        """Why this run's spend on AWS is not known."""
        if not self.billing:
            return None
        if self._blind():
            return self.billing.problem or "EC2 does not say which instances the cluster has"
        if unpriced := self._paid[1]:
            return self.billing.problem or f"there is no price for {min(map(str, unpriced))}"
        return None
