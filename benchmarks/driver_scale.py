"""The real driver loop, journal and channel, with 1,000 light agents on as many nodes. It needs no Ray.

python -m benchmarks.driver_scale [WORKERS]
"""

from __future__ import annotations

import asyncio
import json
import multiprocessing
import random
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Collection
from multiprocessing.connection import Connection
from pathlib import Path

from autoscaler.demand import Demand, Grant
from benchmarks import light_workers
from elastic_agent.control.actions import StartAgent
from elastic_agent.control.events import Node, NodesSeen
from elastic_agent.control.state import JobPhase
from elastic_agent.driver.journal import Journal, JournalRecord
from elastic_agent.driver.loop import DriverLoop
from elastic_agent.jobstore import runs
from elastic_agent.protocol.spec import Invitation, JobSpec
from elastic_agent.protocol.status import DriverStatus
from elastic_agent.storage import job_storage

_DEADLINE = 900.0


def measure(workers: int = 1000, seconds: float = 10, losses: int = 5) -> dict[str, list[float]]:
    """`cores` is the driver's processor time for each second's worth of messages, checkpoints included.

    `pace` is the share of real time that the workers kept up. Well below 1, the machine was busy: trust only the
    processor times then. A loss is timed from a connection's closing until every other worker has its new generation,
    and a regroup until all have had each other's addresses and have told the driver so.
    """
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    ours, theirs = multiprocessing.Pipe()
    crowd = multiprocessing.get_context("spawn").Process(target=light_workers.serve, args=(theirs,), daemon=True)
    crowd.start()
    theirs.close()
    try:
        with tempfile.TemporaryDirectory() as folder:
            return asyncio.run(asyncio.wait_for(Bench(Path(folder), ours, workers).run(seconds, losses), _DEADLINE))
    finally:
        crowd.kill()
        crowd.join()


class Bench:
    def __init__(self, folder: Path, crowd: Connection, workers: int) -> None:
        self._crowd, self._nodes = crowd, {f"{number:056x}" for number in range(workers)}
        # Beats are as frequent as by default. The long timeout keeps a busy machine from costing workers.
        spec = JobSpec(name="job", script="job.py", max_workers=workers, checkpoint_every=10, heartbeat_timeout=60)
        location = str(folder / "storage")
        record = JournalRecord.first(runs.claim_run(job_storage(location, spec.name), spec, location), "127.0.0.1")
        self._state = record.driver_state.state
        self._driver = DriverLoop(record, Journal(folder / "journal"), self, DriverStatus(pid=0, node="head"))

    async def run(self, seconds: float, losses: int) -> dict[str, list[float]]:
        driving = asyncio.create_task(self._driver.run())
        try:
            began = time.process_time()
            await self._until(self._all_train)
            figures: dict[str, list[float]] = {"workers": [len(self._nodes)]}
            figures["start_cpu_seconds"] = [time.process_time() - began]
            each = [await self._watch(seconds) | await self._lose_one(rest=min(1, seconds)) for _ in range(losses)]
            return figures | {name: [loss[name] for loss in each] for name in each[0]}
        finally:
            driving.cancel()

    async def _watch(self, seconds: float) -> dict[str, float]:
        first, began, began_cpu, played = await self._ask("beats"), time.monotonic(), time.process_time(), 0.0
        while played < seconds:
            await asyncio.sleep(min(1, seconds))
            played = (await self._ask("beats") - first) * light_workers.BEAT_PERIOD / len(self._nodes)
        return {"cores": (time.process_time() - began_cpu) / played, "pace": played / (time.monotonic() - began)}

    async def _lose_one(self, rest: float) -> dict[str, float]:
        await asyncio.sleep(random.uniform(rest / 2, rest))  # So that it falls anywhere between two ticks.
        victim, began, began_cpu = self._state.mode.members[0], time.monotonic(), time.process_time()
        self._nodes.remove(victim.node.id)
        figures = {"loss_seconds": await self._ask(victim.id), "loss_cpu_seconds": time.process_time() - began_cpu}
        await self._until(self._all_train)
        figures |= {"regroup_seconds": time.monotonic() - began, "regroup_cpu_seconds": time.process_time() - began_cpu}
        return figures

    def _all_train(self) -> bool:
        return self._state.phase is JobPhase.TRAINING and self._state.announced_size == len(self._nodes)

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            if self._state.outcome:
                raise RuntimeError(f"The job has ended: {self._state.outcome}")
            await asyncio.sleep(0.05)

    async def _ask(self, command: int | str) -> float:
        self._crowd.send(command)
        return float(await asyncio.to_thread(self._crowd.recv))

    # The driver's Pool.

    async def survey(self, demand: Demand) -> NodesSeen:
        nodes = tuple(Node(node, "127.0.0.1", 4, 1, 4, 1) for node in self._nodes)
        return NodesSeen(nodes, Grant(nodes=frozenset(self._nodes)))

    async def run_agent(self, order: StartAgent, invitation: Invitation) -> str:
        if order.node not in self._nodes:  # The driver tries a lost node until a survey no longer lists it.
            return "its node is gone"
        self._crowd.send(invitation)
        return await asyncio.Future()

    async def withdraw(self) -> None:
        pass

    async def stop_agent(self, agent: int) -> None:
        pass

    async def adopt(self) -> Collection[int]:
        return ()


if __name__ == "__main__":
    print(json.dumps(measure(*map(int, sys.argv[1:2])), indent=2))
