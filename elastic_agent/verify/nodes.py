"""A pool of nodes for the driver without Ray. The real agents run in this process, and start real worker processes."""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from autoscaler.demand import Demand, Grant
from autoscaler.notices import Notice
from elastic_agent.agent.loop import AgentLoop, Host
from elastic_agent.agent.supervisor import Launcher, Process
from elastic_agent.control.actions import StartAgent
from elastic_agent.control.events import Node, NodesSeen
from elastic_agent.protocol.spec import Invitation, Run

LOOPBACK = "127.0.0.1"


class LocalNodes(ABC):
    """Each node has a private folder, and room for one worker unless `slots` says more. All nodes share one `gpu`."""

    def __init__(self, folder: Path, gpu: str | None = None) -> None:
        self.folder, self.gpu = folder, gpu
        self.slots: dict[str, int] = {}
        self.processes: defaultdict[str, list[Process]] = defaultdict(list)
        self.notices: defaultdict[str, Notice] = defaultdict(Notice)
        self.grant = Grant()
        self.demand: Demand | None = None

    @abstractmethod
    def _launch(self, command: list[str], env: dict[str, str], folder: Path) -> Process: ...

    @abstractmethod
    def _environment(self, node: str) -> dict[str, str]: ...

    @abstractmethod
    def _host(self, node: str, launcher: Launcher, folder: Path) -> Host: ...

    def _begin(self, run: Run, nodes: Iterable[str]) -> None:
        self._run, self._nodes = run, set(nodes)
        self._agents: dict[int, asyncio.Task[None]] = {}
        self._tasks: defaultdict[str, list[asyncio.Task[None]]] = defaultdict(list)

    def _working_dir(self, node: str) -> Path:
        return self.folder / "nodes" / node

    def _kill(self, nodes: Iterable[str]) -> None:
        for node in nodes:
            self._nodes.discard(node)
            for worker in self.processes[node]:
                worker.kill()
            for task in self._tasks[node]:
                task.cancel()

    async def adopt(self) -> list[int]:
        return [agent for agent, task in self._agents.items() if not task.done()]

    async def withdraw(self) -> None:
        self.demand = None

    async def survey(self, demand: Demand) -> NodesSeen:
        self.demand = demand
        gpus = int(bool(self.gpu))
        cpus = {node: self.slots.get(node, 1) for node in sorted(self._nodes)}
        return NodesSeen(tuple(Node(node, LOOPBACK, n, gpus, n, gpus) for node, n in cpus.items()), self.grant)

    async def run_agent(self, order: StartAgent, invitation: Invitation) -> str:
        def launch(command: list[str], env: dict[str, str], folder: Path) -> Process:
            self.processes[order.node].append(worker := self._launch(command, env, folder))
            return worker

        if order.node not in self._nodes:
            return "no such node"
        (folder := self._working_dir(order.node)).mkdir(parents=True, exist_ok=True)
        host = self._host(order.node, launch, folder)
        agent = AgentLoop(self._run, self._environment(order.node), invitation, host)
        task = self._agents[order.agent] = asyncio.create_task(agent.run())
        self._tasks[order.node].append(task)
        await asyncio.wait([task])
        return "killed" if task.cancelled() else task.result() or "ended"

    async def stop_agent(self, agent: int) -> None:
        if task := self._agents.get(agent):
            await asyncio.wait([task], timeout=3)
            task.cancel()
            await asyncio.wait([task])
