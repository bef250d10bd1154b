"""Lists a job's nodes, and starts and stops its agent actors, on Ray."""

from __future__ import annotations

import asyncio
import contextlib
import math
import time
from collections.abc import Collection
from typing import Any

import ray

from autoscaler import ray_private
from autoscaler.billing import Instance
from autoscaler.demand import Demand
from autoscaler.fleet import FleetLink
from autoscaler.node_types import MARKET_LABEL, ZONE_LABEL, gpu_model
from elastic_agent.agent.actor import AgentActor, actor_names
from elastic_agent.agent.payload import Payload
from elastic_agent.control.actions import StartAgent
from elastic_agent.control.events import Node, NodesSeen
from elastic_agent.protocol.history import Machine
from elastic_agent.protocol.spec import SIGTERM_GRACE, Invitation, Run
from elastic_agent.storage.environment import NAMESPACE

# Time for an agent to end its worker and remove its files before it is killed.
_STOP_GRACE = 3.0
# The driver of a job that was submitted from Python is not detached, so its code would go with its last agent.
_KEEP_CODE_FOR = 1800


class RayPool:
    def __init__(self, run: Run, env: dict[str, str], payload: asyncio.Future[Payload]) -> None:
        self._run, self._env, self._payload = run, env, payload
        self._fleet = FleetLink(NAMESPACE)
        self._instances: dict[str | None, Instance] = {}  # By address.
        self._agents: dict[int, Any] = {}
        self._prefix = f"{run.spec.name} {run.id} worker "  # No job's name has a space.
        self._code_kept_at = -math.inf

    async def survey(self, demand: Demand) -> NodesSeen:
        if time.monotonic() - self._code_kept_at > _KEEP_CODE_FOR / 6:
            self._code_kept_at = time.monotonic()
            await asyncio.to_thread(ray_private.keep_own_code, _KEEP_CODE_FOR)
        nodes = await asyncio.to_thread(self._nodes)
        grant = await self._fleet.report(demand)
        if grant.billing and grant.billing.instances:
            self._instances = {instance.address: instance for instance in grant.billing.instances}
        # A node that the fleet has not seen yet might be an on-demand one.
        return NodesSeen(tuple(node for node in nodes if node.id in grant.nodes or node.drains_in is not None), grant)

    async def withdraw(self) -> None:
        await self._fleet.withdraw(self._run.spec.name)

    def _nodes(self) -> tuple[Node, ...]:
        listed, free, now = ray.nodes(), ray_private.free_resources(), time.time()
        draining = {node: at - now if at else SIGTERM_GRACE for node, at in ray_private.draining_nodes().items()}
        return tuple(
            Node(
                id=node["NodeID"],
                address=node["NodeManagerAddress"],
                cpus=node["Resources"].get("CPU", 0),
                gpus=node["Resources"].get("GPU", 0),
                free_cpus=free[node["NodeID"]].get("CPU", 0),
                free_gpus=free[node["NodeID"]].get("GPU", 0),
                drains_in=draining.get(node["NodeID"]),
                machine=describe_machine(self._instances.get(node["NodeManagerAddress"]), node.get("Labels", {})),
                gpu_model=gpu_model(node["Resources"]),
            )
            for node in listed
            if node["Alive"] and node["NodeID"] in free
        )

    async def run_agent(self, order: StartAgent, invitation: Invitation) -> str:
        actor: Any = (
            ray.remote(AgentActor)
            .options(
                name=f"{self._prefix}{order.agent}",
                namespace=NAMESPACE,
                lifetime="detached",
                num_cpus=order.cpus,
                num_gpus=order.gpus,
                scheduling_strategy=ray_private.on_node_or_fail(order.node),
            )
            .remote()
        )
        self._agents[order.agent] = actor
        try:
            await actor.run.remote(self._run, self._env, invitation, await asyncio.shield(self._payload))
        except ray.exceptions.RayError as error:
            return str(error).strip().rpartition("\n")[2].rstrip(".")
        return "its actor ended"

    async def stop_agent(self, agent: int) -> None:
        if actor := self._agents.pop(agent, None):
            with contextlib.suppress(ray.exceptions.RayError, TimeoutError):
                await asyncio.wait_for(actor.wait.remote(), _STOP_GRACE)
            await asyncio.to_thread(ray.kill, actor)

    async def adopt(self) -> Collection[int]:
        await asyncio.to_thread(self._find_agents)
        return list(self._agents)

    def _find_agents(self) -> None:
        for name in actor_names():
            if name.startswith(self._prefix):
                with contextlib.suppress(ValueError):  # It has just ended.
                    self._agents[int(name.removeprefix(self._prefix))] = ray.get_actor(name, NAMESPACE)


def describe_machine(instance: Instance | None, labels: dict[str, str]) -> Machine:
    """What a node is, from the fleet's list of instances on AWS, or else from its Ray labels."""
    if instance:
        kind, spot = instance.product.instance_type, instance.product.spot_zone is not None
        return Machine(instance_type=kind, zone=instance.zone, spot=spot, launched=instance.launched)
    market = (labels.get(MARKET_LABEL) or labels.get("ray.io/market-type") or "").lower()
    zone = labels.get(ZONE_LABEL) or labels.get("ray.io/availability-zone")
    return Machine(zone=zone, spot={"spot": True, "on-demand": False}.get(market))
