"""The agent's Ray actor, of which there is one per GPU or per --cpus-per-worker. The logic is in `loop.py`."""

from __future__ import annotations

import asyncio
import contextlib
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
from elastic_agent.agent.worker_process import WorkerProcess
from elastic_agent.protocol.spec import SIGTERM_GRACE, Invitation, Run
from elastic_agent.storage.environment import NAMESPACE, SUBMISSION_VARIABLE, adopt_aws_settings

_ORDER_TIMEOUT = 60.0
# The actor outlives its loop by this long, so that the driver can learn why the loop ended.
_LINGER = 2.0


def actor_names() -> list[str]:
    return [each["name"] for each in ray.util.list_named_actors(all_namespaces=True) if each["namespace"] == NAMESPACE]


class AgentActor:
    """Runs one `AgentLoop`. It is not an async actor, since only the main thread can catch SIGTERM.

    The actor is detached so that it outlives a driver that dies. It therefore kills itself when it has nothing to do.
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
        """Returns once `run` has returned, since Ray runs an actor's calls one at a time."""

    def _run(self, run: Run, env: dict[str, str], invitation: Invitation, objects: payload.Payload) -> None:
        os.environ.pop(SUBMISSION_VARIABLE, None)
        adopt_aws_settings(env)
        signal.signal(signal.SIGTERM, self._note_sigterm)
        context = ray.get_runtime_context()
        gpus = context.get_accelerator_ids().get("GPU")
        node, scratch = context.get_node_id(), ray_private.session_folder()
        try:
            torch, problem = importlib.metadata.version("torch"), None
        except importlib.metadata.PackageNotFoundError:
            torch, problem = "", "has no torch. Install it on every worker node."
        with node_folder(run, node, scratch) as folder, contextlib.closing(NodeWatcher(node)) as watcher:
            if objects:
                payload.fetch(objects, folder)
                env = env | {payload.PAYLOAD_VARIABLE: str(folder)}
            host = Host(
                node,
                ray.util.get_node_ip_address(),
                str(gpus[0]) if gpus else None,
                torch,
                WorkerProcess,
                problem,
                watch=lambda: self._watch(watcher),
                driver_exists=lambda: self._driver_exists(run.spec.name),
                scratch=scratch,
            )
            asyncio.run(AgentLoop(run, env, invitation, host).run())

    def _end_in(self, seconds: float) -> threading.Timer:
        timer = threading.Timer(seconds, ray.kill, [self._actor])
        timer.daemon = True
        timer.start()
        return timer

    def _driver_exists(self, job: str) -> bool | None:
        """Answers from a recent lookup of the driver's name, since a lookup takes a minute if the head is lost."""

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
