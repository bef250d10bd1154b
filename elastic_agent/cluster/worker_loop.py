"""A worker: beats for its node, and runs the script when the driver says so. It needs no Ray.

Heartbeats come from here and not from the script, so a script that holds the GIL is not taken for dead.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass

from autoscaler.notices import Sighting
from elastic_agent.cluster import record
from elastic_agent.cluster.channel import Invitation
from elastic_agent.cluster.script_run import Launcher, ScriptRun
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.errors import StorageError
from elastic_agent.protocol.spec import Run
from elastic_agent.storage import Storage, run_storage


@dataclass(frozen=True)
class Host:
    address: str
    device: str | None
    torch: str = ""
    launcher: Launcher | None = None
    problem: str | None = None
    watch: Callable[[], Sighting] = Sighting


class WorkerLoop:
    def __init__(self, run: Run, env: dict[str, str], invitation: Invitation, host: Host) -> None:
        self._run, self._env, self._invitation, self._host = run, env, invitation, host
        self._script: ScriptRun | None = None

    async def run(self) -> None:
        """Ends, and ends the script, when the connection does: that is how a worker is dropped."""
        problem = self._host.problem or await asyncio.to_thread(self._open_storage)
        sighting = await asyncio.to_thread(self._host.watch)
        reader, self._writer = await asyncio.open_connection(
            self._invitation.host, self._invitation.port, limit=m.MAX_MESSAGE_BYTES
        )
        self._writer.write(self._invitation.secret.encode())
        self._send(
            m.Hello(
                worker=self._invitation.worker,
                pid=os.getpid(),
                torch=self._host.torch,
                device=self._host.device,
                free_port=self._free_port(),
                problem=problem,
                watch=_message_of(sighting),
            )
        )
        with contextlib.closing(self._writer):
            async with asyncio.TaskGroup() as tasks:
                children = [tasks.create_task(self._beat()), tasks.create_task(self._watch(sighting))]
                with contextlib.suppress(OSError, EOFError):
                    while True:
                        order = m.decode(await reader.readuntil())
                        if isinstance(order, m.Launch):
                            children[2:] = [tasks.create_task(self._run_script(self._prepare(order)))]
                        elif self._script:
                            self._script.obey(order)
                for child in children:
                    child.cancel()

    def _prepare(self, order: m.Launch) -> ScriptRun:
        env = order.env | self._env
        if "PYTHONPATH" in env:  # Ray's own value holds this package.
            env["PYTHONPATH"] = os.pathsep.join(filter(None, [env["PYTHONPATH"], os.environ.get("PYTHONPATH")]))
        self._script = ScriptRun(self._run, self._storage, env, self._host.address, bool(self._host.device), self._send)
        return self._script

    async def _run_script(self, script: ScriptRun) -> None:
        assert self._host.launcher
        code, detail = await script.run(self._host.launcher)
        self._script = None
        self._send(m.Exited(code=code, detail=detail, free_port=self._free_port()))

    async def _beat(self) -> None:
        while True:
            if not (self._script and self._script.frozen()):
                self._send(m.Beat(script_pid=self._script.pid if self._script else None))
            await asyncio.sleep(min(0.25, self._run.spec.heartbeat_timeout / 6))

    async def _watch(self, reported: Sighting) -> None:
        while True:
            await asyncio.sleep(0.25)
            if (sighting := await asyncio.to_thread(self._host.watch)) != reported:
                self._send(_message_of(reported := sighting))

    def _send(self, message: m.Message) -> None:
        if not self._writer.is_closing():
            self._writer.write(message.encode())

    def _open_storage(self) -> str | None:
        try:
            self._storage: Storage = run_storage(self._run)
            record.check_access(self._storage, self._run)
        except StorageError as error:
            if self._run.storage.startswith("s3://"):
                return f"{error}. Give the worker nodes credentials for that bucket, such as an instance profile."
            return f"{error}. Use --storage s3://BUCKET/PREFIX, or a folder that every node shares."
        return None

    def _free_port(self) -> int:
        with socket.create_server((self._host.address, 0)) as server:
            return int(server.getsockname()[1])


def _message_of(sighting: Sighting) -> m.Watch:
    """With the time left and not the deadline, since the driver has another clock."""
    left = None if sighting.deadline is None else sighting.deadline - time.time()
    return m.Watch(seconds_left=left, source=sighting.source, rebalance=sighting.rebalance, blind=sighting.blind)
