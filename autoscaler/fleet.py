"""The fleet actor, which asks Ray's autoscaler for the nodes of all jobs.

A cluster has one, since Ray keeps a single resource request, which outlives its caller.
"""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import logging
import time
from typing import Any

import ray
from ray.autoscaler.sdk import request_resources

from autoscaler import ray_private
from autoscaler.aws import launches
from autoscaler.billing import Product
from autoscaler.capacity import Plan, Planner
from autoscaler.demand import Demand, Grant
from autoscaler.node_types import TYPE_LABEL, gpu_model, read_node_types
from autoscaler.observation import LiveNode, Observation
from autoscaler.prices import PriceBook

# A driver that has not repeated its demand for this long is taken for dead.
_LEASE = 15.0
_PERIOD = 0.5
_LINGER = 30.0
_FIRST_ANSWER = 180.0
_FIRST_PRICES = 5.0


class Fleet:
    def __init__(self) -> None:
        self._node_types = read_node_types()
        self._planner = Planner(self._node_types)
        self._demands: dict[str, tuple[Demand, float]] = {}
        self._grants: dict[str, Grant] = {}
        self._request: object = None
        self._began, self._ray_logs = time.time(), ray_private.session_folder() / "logs"
        self._planning = asyncio.Lock()
        self._running: asyncio.Task[None] | None = None
        self._prices: PriceBook | None = None
        if aws := self._node_types.aws:
            self._prices = PriceBook(aws, self._node_types.working_nodes)
            self._prices.start(sorted({k.instance_type for k in self._node_types.types if k.zone and k.instance_type}))
            self._prices.has_looked.wait(_FIRST_PRICES)  # The first job's zone is chosen by price.
        if self._node_types.types:
            request_resources(bundles=[])  # After a restart, the drivers that still live say again what they need.

    async def report(self, demand: Demand) -> Grant:
        self._running = self._running or asyncio.create_task(self._run())
        changed = self._demands.get(demand.job, (None,))[0] != demand
        self._demands[demand.job] = demand, time.monotonic()
        if changed or demand.job not in self._grants:
            await self._plan()
        grant = self._grants.get(demand.job, Grant())
        restarted_at = at if (at := launches.restarted_at(self._ray_logs)) and at > self._began else None
        billing = self._prices.billing if self._prices else None
        return dataclasses.replace(grant, billing=billing, restarted_at=restarted_at)

    async def withdraw(self, job: str) -> None:
        self._demands.pop(job, None)
        await self._plan()

    async def _run(self) -> None:
        needed_at = time.monotonic()
        while self._demands or self._request or time.monotonic() - needed_at < _LINGER:
            await asyncio.sleep(_PERIOD)
            now = time.monotonic()
            self._demands = {job: entry for job, entry in self._demands.items() if now - entry[1] < _LEASE}
            needed_at = now if self._demands else needed_at
            try:
                await self._plan()
            except Exception:  # If this loop ended, a dead driver's nodes would be billed for ever.
                logging.exception("Planning failed, and will be tried again.")
        ray.kill(ray.get_runtime_context().current_actor)

    async def _plan(self) -> None:
        async with self._planning:
            seen = await asyncio.to_thread(self._observe)
            plan = self._planner.plan(seen, [demand for demand, _ in self._demands.values()], time.time())
            self._grants = plan.grants
            if (request := _request_for(plan, seen)) != (self._request or None):
                bundles, selectors = request or ([], None)
                await asyncio.to_thread(request_resources, bundles=bundles, bundle_label_selectors=selectors)
                self._request = request

    def _observe(self) -> Observation:
        listed = [node for node in ray.nodes() if node["Alive"]]
        leaving = ray_private.draining_nodes()
        status = ray_private.autoscaler_status() if self._node_types.types else None
        types = (
            {node.node_id: node.ray_node_type_name for node in status.active_nodes + status.idle_nodes}
            if status
            else {}
        )
        alive = tuple(
            LiveNode(
                id=node["NodeID"],
                type=types.get(node["NodeID"]),
                cpus=node["Resources"].get("CPU", 0),
                gpus=node["Resources"].get("GPU", 0),
                gpu_model=gpu_model(node["Resources"]),
            )
            for node in listed
        )
        nodes = tuple(node for node in alive if node.id not in leaving)
        if not status:
            return Observation(nodes)
        record = launches.read(self._ray_logs)
        offers = self._prices.offers if self._prices else {}
        products = {kind.name: Product(kind.instance_type or "", kind.zone) for kind in self._node_types.types}
        return Observation(
            nodes,
            leaving=tuple(node for node in alive if node.id in leaving),
            reasons=record.reasons,
            prices={name: offers[product] for name, product in products.items() if product in offers},
            failed_boots=tuple(boot for boot in record.failed_boots if boot.at >= self._began),
            proven=record.proven or not self._node_types.reports_boots,
            booting={node.instance_id: node.ray_node_type_name for node in status.pending_nodes},
            asked={each.ray_node_type_name: each.request_ts_s for each in status.pending_launches if each.request_ts_s},
            refused={
                each.ray_node_type_name: each.failed_ts_s or 0
                for each in sorted(status.failed_launches, key=lambda each: each.failed_ts_s or 0)
                if record.reasons.get(each.ray_node_type_name) != launches.HELD_BACK
            },
        )


def _request_for(plan: Plan, seen: Observation) -> tuple[list[dict[str, float]], list[dict[str, str]]] | None:
    """One bundle for each node that is missing. Live nodes need none: their agents hold them."""
    bundles, selectors = [], []
    not_live = {"ray.io/node-id": f"!in({','.join(sorted(node.id for node in seen.nodes))})"}
    for kind in plan.wanted.elements():
        bundles.append({name: amount for name, amount in (("CPU", kind.cpus), ("GPU", kind.gpus)) if amount})
        selectors.append(not_live | ({TYPE_LABEL: kind.label} if kind.label else {}))
    return (bundles, selectors) if bundles else None


class FleetLink:
    """A driver's connection to the fleet actor. It starts the actor if there is none."""

    def __init__(self, namespace: str) -> None:
        self._namespace = namespace
        self._actor: Any = None
        self._grant: Grant | None = None

    async def report(self, demand: Demand) -> Grant:
        """If the fleet is slow or restarting, the last grant stands."""
        deadline = time.monotonic() + _FIRST_ANSWER
        while True:
            try:
                self._actor = self._actor or await asyncio.to_thread(self._find)
                self._grant = await asyncio.wait_for(self._actor.report.remote(demand), 2 if self._grant else 60)
            except (ray.exceptions.RayError, TimeoutError):
                self._actor = None
                if not self._grant and time.monotonic() > deadline:
                    raise
            if self._grant:
                return self._grant
            await asyncio.sleep(_PERIOD)

    async def withdraw(self, job: str) -> None:
        with contextlib.suppress(ray.exceptions.RayError, TimeoutError):  # The job's demand expires anyway.
            if self._actor:
                await asyncio.wait_for(self._actor.withdraw.remote(job), 5)

    def _find(self) -> Any:
        return (
            ray.remote(Fleet)
            .options(
                name=" fleet",  # No job's name has a space.
                namespace=self._namespace,
                get_if_exists=True,
                lifetime="detached",
                max_restarts=-1,
                num_cpus=0,
                resources={ray_private.HEAD_RESOURCE: 0.001},
            )
            .remote()
        )
