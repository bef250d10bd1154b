"""The driver actor: one per job, detached, on the head."""

from __future__ import annotations

import asyncio
import contextlib
import os
import tempfile
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import ray

from autoscaler import ray_private
from autoscaler.demand import Demand
from autoscaler.fleet import FleetLink
from autoscaler.node_types import read_node_types
from elastic_agent.cluster import record, stored_code
from elastic_agent.cluster.channel import Invitation
from elastic_agent.cluster.driver_loop import DriverLoop
from elastic_agent.cluster.environment import adopt_aws_settings, default_storage, on_own_disk
from elastic_agent.cluster.payload import PART_BYTES, Payload
from elastic_agent.cluster.worker_actor import Worker
from elastic_agent.control.actions import StartWorker
from elastic_agent.control.events import Node, NodesSeen
from elastic_agent.protocol.errors import ElasticError, StorageError
from elastic_agent.protocol.messages import Row
from elastic_agent.protocol.spec import SIGTERM_GRACE, Run, Submission
from elastic_agent.protocol.status import DriverStatus, JobStatus, LogEntry
from elastic_agent.storage import job_storage, run_storage

NAMESPACE = "elastic-train"
# Time for a worker to end its script and remove its files before it is killed.
_STOP_GRACE = 3.0
# Time for a reader to collect the result.
_LINGER = 60.0


class RayPool:
    def __init__(self, run: Run, env: dict[str, str], payload: Payload) -> None:
        self._run, self._env, self._payload = run, env, payload
        self._fleet = FleetLink(NAMESPACE)
        self._workers: dict[int, tuple[Any, asyncio.Future[Any]]] = {}

    async def survey(self, demand: Demand) -> NodesSeen:
        nodes = await asyncio.to_thread(self._nodes)
        grant = await self._fleet.report(demand)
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
            )
            for node in listed
            if node["Alive"] and node["NodeID"] in free
        )

    async def run_worker(self, order: StartWorker, invitation: Invitation) -> str:
        actor: Any = (
            ray.remote(Worker)
            .options(
                num_cpus=order.cpus,
                num_gpus=order.gpus,
                scheduling_strategy=ray_private.on_node_or_fail(order.node),
            )
            .remote()
        )
        running = asyncio.ensure_future(actor.run.remote(self._run, self._env, invitation, self._payload))
        self._workers[order.worker] = actor, running
        try:
            await running
        except ray.exceptions.RayError as error:
            return str(error).strip().rpartition("\n")[2].rstrip(".")
        return "its actor ended"

    async def stop_worker(self, worker: int) -> None:
        if started := self._workers.pop(worker, None):
            actor, running = started
            await asyncio.wait([running], timeout=_STOP_GRACE)
            ray.kill(actor)


class Driver:
    """Its worker actors are its own, so Ray ends them if it dies."""

    def __init__(self) -> None:
        self._loop: DriverLoop | None = None
        self._readers = 0

    async def start(self, submission: Submission, payload: Payload) -> str | None:
        """Returns why the job cannot start, if it cannot."""
        spec = submission.spec
        adopt_aws_settings(submission.env)
        location = spec.storage or default_storage()
        if not location.startswith("s3://"):
            location = str(Path(location).expanduser())
            if read_node_types().other_machines and on_own_disk(Path(location)):
                return (
                    f"{location} is on the head's own disk, which workers cannot see. Use --storage s3://BUCKET/PREFIX."
                )
        try:
            run = await asyncio.to_thread(lambda: record.claim_run(job_storage(location, spec.name), spec, location))
            if not payload:  # A function's arguments may be huge, and its code is in the program that submits it.
                await asyncio.to_thread(stored_code.store, run_storage(run), run, submission, Path.cwd())
        except StorageError as error:
            return f"The driver {error}. Check that it exists and that the head may use it, or give another --storage."
        except ElasticError as error:
            return str(error)
        identity = DriverStatus(pid=os.getpid(), node=ray.get_runtime_context().get_node_id())
        self._storage = run_storage(run)
        self._loop = DriverLoop(run, RayPool(run, submission.env, payload), ray.util.get_node_ip_address(), identity)
        self._running = asyncio.create_task(self._run(self._loop))
        return None

    async def poll(self, after: int) -> tuple[JobStatus, list[LogEntry]] | None:
        """None until the job has started."""
        return (self._loop.status(), self._loop.journal.after(after)) if self._loop else None

    async def rows(self, after: int) -> tuple[list[Row], int]:
        assert self._loop
        return self._loop.journal.rows_after(after)

    async def returned_checksum(self) -> str | None:
        """Of the file that holds what the job's function returned."""
        assert self._loop
        return self._loop.journal.returned[0] if self._loop.journal.returned else None

    async def read_returned(self) -> AsyncIterator[bytes]:
        assert self._loop and self._loop.journal.returned
        self._readers += 1
        with tempfile.TemporaryDirectory() as scratch:
            await asyncio.to_thread(self._storage.download, self._loop.journal.returned[1], Path(scratch, "returned"))
            with Path(scratch, "returned").open("rb") as file:
                while part := file.read(PART_BYTES):
                    yield part

    async def scale(self, fewest: int, most: int, sizes: tuple[int, ...]) -> None:
        if self._loop:
            self._loop.scale(fewest, most, sizes)

    async def cancel(self) -> None:
        if self._loop:
            self._loop.cancel()

    async def _run(self, loop: DriverLoop) -> None:
        with contextlib.ExitStack() as stack:
            stack.callback(ray.kill, ray.get_runtime_context().current_actor)
            await loop.run()
            await asyncio.sleep(_LINGER)
            while self._readers:  # It ends this actor itself, as its owner.
                await asyncio.sleep(_LINGER)
