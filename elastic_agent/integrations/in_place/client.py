"""Connects a framework's worker to the driver's in-place mode. Its adapter goes on saving the checkpoints."""

from __future__ import annotations

from elastic_agent.protocol import messages as m
from elastic_agent.recovery import agent_client
from elastic_agent.recovery.restart_client import RestartClient


class FrameworkClient(agent_client.AgentClient):
    """The agent gives orders only on a worker's newest connection, so the adapter shares this one."""

    def __init__(self, adapter: RestartClient) -> None:
        self._adapter = adapter
        super().__init__(adapter.setup)
        adapter.connection = self._connection
        self.announce(m.Initialized(framework=True, joinable=adapter.trainings < 2))

    def _obey(self, order: m.Message) -> None:
        self._adapter.obey(order)
        super()._obey(order)
