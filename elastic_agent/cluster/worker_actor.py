"""The worker actor: one per GPU, or per --cpus-per-worker."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import os
import signal
import time

import ray

from autoscaler.notices import NodeWatcher, Sighting
from elastic_agent.cluster import payload
from elastic_agent.cluster.channel import Invitation
from elastic_agent.cluster.environment import SUBMISSION_VARIABLE, adopt_aws_settings
from elastic_agent.cluster.node_folder import node_folder
from elastic_agent.cluster.worker_loop import Host, WorkerLoop
from elastic_agent.protocol.spec import SIGTERM_GRACE, Run


class Worker:
    """Not an async actor: only the main thread can catch SIGTERM."""

    def __init__(self) -> None:
        self._terminated_at: float | None = None

    def run(self, run: Run, env: dict[str, str], invitation: Invitation, objects: payload.Payload) -> None:
        os.environ.pop(SUBMISSION_VARIABLE, None)
        adopt_aws_settings(env)
        signal.signal(signal.SIGTERM, self._note_sigterm)
        context = ray.get_runtime_context()
        gpus = context.get_accelerator_ids().get("GPU")
        host = _inspect(context.get_node_id(), ray.util.get_node_ip_address(), str(gpus[0]) if gpus else None)
        with node_folder(run, host.node) as folder, contextlib.closing(NodeWatcher(host.node)) as watcher:
            if objects:
                payload.fetch(objects, folder)
                env = env | {payload.PAYLOAD_VARIABLE: str(folder)}
            host = dataclasses.replace(host, watch=lambda: self._watch(watcher))
            asyncio.run(WorkerLoop(run, env, invitation, host).run())

    def _watch(self, watcher: NodeWatcher) -> Sighting:
        if self._terminated_at:
            return Sighting(deadline=self._terminated_at + SIGTERM_GRACE, source="SIGTERM")
        return watcher.poll()

    def _note_sigterm(self, *_: object) -> None:
        self._terminated_at = self._terminated_at or time.time()


def _inspect(node: str, address: str, device: str | None) -> Host:
    try:
        # Imported here since the driver imports this module, and the head needs no torch.
        from elastic_agent.cluster import script_process
    except ImportError as error:
        return Host(
            node, address, device, problem=f"cannot import torch ({error}). Install torch on every worker node."
        )
    return Host(node, address, device, script_process.TORCH_VERSION, script_process.ScriptProcess)
