"""Connects a framework's worker to the driver's in-place mode. Its adapter goes on saving the checkpoints."""

from __future__ import annotations

import functools
import os

from elastic_agent.comm import nccl
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.spec import SETUP_VARIABLE
from elastic_agent.recovery import agent_client, gpu_check, metrics, watchdog
from elastic_agent.recovery.restart_client import RestartClient


class FrameworkClient(agent_client.AgentClient):
    """The agent gives orders only on a worker's newest connection, so the adapter shares this one."""

    def __init__(self, adapter: RestartClient) -> None:
        self._adapter = adapter
        super().__init__(adapter.setup)
        adapter.connection, agent_client.current = self._connection, self
        os.environ.pop(SETUP_VARIABLE, None)
        nccl.survive_losses(functools.partial(gpu_check.restart, self.send))
        self.send(m.Initialized(framework=True, joinable=adapter.trainings < 2))
        self.treat_sigterm_as_notice()
        metrics.send_through(self.send)
        watchdog.Watchdog(self.send).start()

    def _obey(self, order: m.Message) -> None:
        self._adapter.obey(order)
        super()._obey(order)
