"""The worker actor: one per GPU, or per --cpus-per-worker."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import importlib.metadata
import math
import os
import signal
import threading
import time

import ray

from autoscaler import ray_private
from autoscaler.notices import NodeWatcher, Notice
from elastic_agent.agent import payload
from elastic_agent.agent.driver_client import CUT_OFF_AFTER
from elastic_agent.agent.loop import AgentLoop, Host
from elastic_agent.agent.node_folder import node_folder
from elastic_agent.agent.script_process import ScriptProcess
from elastic_agent.protocol.spec import SIGTERM_GRACE, Invitation, Run
from elastic_agent.storage.environment import NAMESPACE, SUBMISSION_VARIABLE, adopt_aws_settings

_ORDER_TIMEOUT = 60.0
# Time for the driver to learn why it ended.
_LINGER = 2.0


def actor_names() -> list[str]:
    return [each["name"] for each in ray.util.list_named_actors(all_namespaces=True) if each["namespace"] == NAMESPACE]


class AgentActor:
    """Not an async actor: only the main thread can catch SIGTERM.

    It is detached, to outlive its driver, so it ends itself when it has nothing to do.
    """

    def __init__(self) -> None:
        self._terminated_at: float | None = None
        self._actor = ray.get_runtime_context().current_actor
        self._ending = self._end_in(_ORDER_TIMEOUT)
        self._looking: threading.Thread | None = None
        self._seen = -math.inf, True

    def run(self, run: Run, env: dict[str, str], invitation: Invitation, objects: payload.Payload) -> None:
        self._ending.cancel()
        try:
            self._run(run, env, invitation, objects)
        finally:
            self._end_in(_LINGER)

    def wait(self) -> None:
        """Calls take turns, so this returns once `run` has."""

    def _run(self, run: Run, env: dict[str, str], invitation: Invitation, objects: payload.Payload) -> None:
        os.environ.pop(SUBMISSION_VARIABLE, None)
        adopt_aws_settings(env)
        signal.signal(signal.SIGTERM, self._note_sigterm)
        context = ray.get_runtime_context()
        gpus = context.get_accelerator_ids().get("GPU")
        host = _inspect(context.get_node_id(), ray.util.get_node_ip_address(), str(gpus[0]) if gpus else None)
        host = dataclasses.replace(host, scratch=ray_private.session_folder())
        with node_folder(run, host.node, host.scratch) as folder, contextlib.closing(NodeWatcher(host.node)) as watcher:
            if objects:
                payload.fetch(objects, folder)
                env = env | {payload.PAYLOAD_VARIABLE: str(folder)}
            host = dataclasses.replace(
                host, watch=lambda: self._watch(watcher), driver_exists=lambda: self._driver_exists(run.spec.name)
            )
            asyncio.run(AgentLoop(run, env, invitation, host).run())

    def _end_in(self, seconds: float) -> threading.Timer:
        timer = threading.Timer(seconds, ray.kill, [self._actor])
        timer.daemon = True
        timer.start()
        return timer

    def _driver_exists(self, job: str) -> bool | None:
        """From a recent look, since one at a lost head takes a minute. A driver keeps its name through a restart."""

        def look() -> None:
            with contextlib.suppress(ray.exceptions.RayError):
                exists = job in actor_names()
                self._seen = time.monotonic(), exists
            time.sleep(1)

        if not (self._looking and self._looking.is_alive()):
            self._looking = threading.Thread(target=look, daemon=True)
            self._looking.start()
        return self._seen[1] if time.monotonic() - self._seen[0] < CUT_OFF_AFTER else None

    def _watch(self, watcher: NodeWatcher) -> Notice:
        if self._terminated_at:
            return Notice(deadline=self._terminated_at + SIGTERM_GRACE, source="SIGTERM")
        return watcher.poll()

    def _note_sigterm(self, *_: object) -> None:
        self._terminated_at = self._terminated_at or time.time()


def _inspect(node: str, address: str, device: str | None) -> Host:
    try:
        return Host(node, address, device, importlib.metadata.version("torch"), ScriptProcess)
    except importlib.metadata.PackageNotFoundError:
        return Host(node, address, device, problem="has no torch. Install it on every worker node.")
