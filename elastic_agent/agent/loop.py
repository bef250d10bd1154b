"""The agent's main loop: sends heartbeats and notices, and runs a worker when the driver says so. It needs no Ray.

Heartbeats come from the agent and not from the worker, so a script that holds the GIL is not taken for dead.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import socket
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from autoscaler.notices import Notice
from elastic_agent import debug
from elastic_agent.agent import node_environment
from elastic_agent.agent.driver_client import DriverClient
from elastic_agent.agent.file_sync import ORDERS, FileSync
from elastic_agent.agent.last_checkpoint import LastCheckpoint
from elastic_agent.agent.node_data import NodeData
from elastic_agent.agent.node_folder import node_folder, remove_abandoned
from elastic_agent.agent.probes import Prober
from elastic_agent.agent.redaction import Secrets
from elastic_agent.agent.supervisor import Launcher, Supervisor
from elastic_agent.filesync.node import NodeFiles
from elastic_agent.jobstore import runs
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.errors import StorageError
from elastic_agent.protocol.spec import RUN_ID_VARIABLE, Invitation, Run, ScriptSetup
from elastic_agent.protocol.versions import OUTPUTS, SAVES
from elastic_agent.storage import Storage, run_storage

_log = logging.getLogger(__name__)

# A spare's imports would slow the running script's start, so it waits until after training begins, or for a while.
_SPARE_AFTER_START, _SPARE_AFTER_LAUNCH = 2.0, 30.0


@dataclass(frozen=True)
class Host:
    """Describes the node to the agent, so that `verify` and the tests can stand in for Ray."""

    node: str
    address: str
    device: str | None
    torch: str = ""
    launcher: Launcher | None = None
    problem: str | None = None
    watch: Callable[[], Notice] = Notice
    working_dir: Path = field(default_factory=Path.cwd)  # The submitted folder. Workers run in a copy of it.
    driver_exists: Callable[[], bool | None] = lambda: None
    scratch: Path = field(default_factory=lambda: Path(tempfile.gettempdir()))


class AgentLoop:
    def __init__(self, run: Run, env: dict[str, str], invitation: Invitation, host: Host) -> None:
        self._run, self._invitation, self._host = run, invitation, host
        self._env = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(invitation.threads))
        self._env |= {RUN_ID_VARIABLE: run.lasting_id} | env
        if "PYTHONPATH" in env:  # The value that Ray has set is how workers find this package.
            self._env["PYTHONPATH"] = os.pathsep.join(filter(None, [env["PYTHONPATH"], os.environ.get("PYTHONPATH")]))
        self._secrets = Secrets(env, host.working_dir)
        self._driver = DriverClient(invitation, host.driver_exists)
        self._last = LastCheckpoint(run.number)
        self._worker: Supervisor | None = None
        self._spare: Supervisor | None = None
        self._children: set[asyncio.Task[None]] = set()
        self._watching = asyncio.Lock()
        self._gpu_checked = False
        self._reported_on = 1  # The number of the connection that last carried the notice.

    async def run(self) -> None:
        """Runs until the agent is dismissed or cut off from its driver, and then kills its workers."""
        debug.configure(self._env)
        debug.send_to("agent", lambda line: self._send(m.Output(lines=(line,), from_agent=True)))
        with Prober(self._host.address, self._send) as self._prober:
            await self._serve()

    async def _serve(self) -> None:
        problem = self._host.problem or await asyncio.to_thread(self._open_storage)
        self._notice = await asyncio.to_thread(self._host.watch)
        self._send(
            m.Hello(
                agent=self._invitation.worker,
                pid=os.getpid(),
                torch=self._host.torch,
                device=self._host.device,
                free_port=self._free_port(),
                probe_port=self._prober.port,
                problem=problem,
                notice=_message_of(self._notice),
            )
        )
        if problem:
            await self._driver.run(self._obey)
            return
        with node_folder(self._run, self._host.node, self._host.scratch) as shared:
            node = NodeFiles(self._storage, self._run, self._host.working_dir, shared)
            self._sync = sync = FileSync(node, self._send, self._worker_ended)
            if paths := self._env.get("PYTHONPATH", os.environ.get("PYTHONPATH")):  # Ray lists the submitted folder.
                copied = (str(node.root) if path == str(node.submitted) else path for path in paths.split(os.pathsep))
                self._env["PYTHONPATH"] = os.pathsep.join(copied)
            async with asyncio.TaskGroup() as self._tasks:
                loops = (
                    self._beat(),
                    self._watch(),
                    self._keep_spare(),
                    sync.run(),
                    sync.prefetch(),
                    self._prober.run(),
                )
                self._children.update(map(self._tasks.create_task, loops))
                if self._run.spec.data:
                    self._children.add(self._tasks.create_task(self._provide_data(node.root)))
                if not (dismissed := await self._driver.run(self._obey)):
                    await self._save_without_driver()
                for child in self._children:
                    child.cancel()
        if not (dismissed or self._driver.connections):
            raise ConnectionError(f"it cannot reach port {self._invitation.port} of the head. Open all TCP ports to it")

    async def _provide_data(self, working_dir: Path) -> None:
        await asyncio.to_thread(remove_abandoned, self._host.node, self._host.scratch)
        await NodeData(self._run, working_dir, self._send).provide()

    async def _install(self, order: m.Install) -> None:
        await asyncio.to_thread(remove_abandoned, self._host.node, self._host.scratch)
        report, variables = await node_environment.provide(order, self._sync.node, self._env, self._send)
        self._env = self._env | variables
        if variables:
            await self._discard_spare()  # It has imported from the node's own Python.
        self._send(report)

    async def _discard_spare(self) -> None:
        if stale := self._spare:
            stale.obey(m.Kill())
            while self._spare is stale:
                await asyncio.sleep(0.02)

    async def _save_without_driver(self) -> None:
        outcome = await self._last.save(self._storage, self._obey)
        print(f"Worker {self._invitation.worker} is cut off from its driver, and stops. {outcome}", file=sys.stderr)

    def _obey(self, order: m.Message) -> None:
        if isinstance(order, m.Launch):
            debug.set_context_from(order)
        elif isinstance(order, m.Generation):
            debug.set_context(generation=order.number, rank=order.rank)
        debug.log_message(_log, "order", order)
        self._last.note(order)
        if isinstance(order, ORDERS):
            self._sync.obey(order)
            if isinstance(order, m.StoreLast) and self._worker:
                self._worker.obey(m.Kill())
        elif isinstance(order, m.Probe):
            self._prober.orders.put_nowait(order)
        elif isinstance(order, m.Install):
            self._children.add(self._tasks.create_task(self._install(order)))
        elif isinstance(order, m.Launch):
            self._worker, self._spare = self._spare or self._start_process(), None
            self._worker.obey(m.Launch(env=order.env | _interfaces(self._host) | self._env))
        elif self._worker:
            self._worker.obey(order)

    def _start_process(self) -> Supervisor:
        gpu = self._host.device and self._env.get("CUDA_VISIBLE_DEVICES", self._host.device)
        setup = ScriptSetup(
            run=self._run,
            address=self._host.address,
            gpu=bool(gpu),
            unchecked_gpu=None if self._gpu_checked else gpu,
            working_dir=str(root := self._sync.node.root),
            saves_dir=str(root / SAVES),
            output_dir=str(root / OUTPUTS),
        )
        worker = Supervisor(setup, self._sync, self._send)
        self._children.add(task := self._tasks.create_task(self._run_process(worker)))
        task.add_done_callback(self._children.discard)
        return worker

    async def _run_process(self, worker: Supervisor) -> None:
        assert self._host.launcher
        exited = await worker.run(self._host.launcher, self._env)
        if worker is not self._worker:
            self._spare = None
            return
        if self._host.device and worker.doubts_gpu(exited.code):
            self._gpu_checked = False  # The next process checks it again.
            await self._discard_spare()
        await self._report_notice()  # If the whole node got SIGTERM, then exit code 0 is no success.
        self._worker = None
        self._send(exited.model_copy(update={"free_port": self._free_port()}))

    async def _keep_spare(self) -> None:
        while True:
            if not self._spare and self._wants_spare():
                self._spare = self._start_process()
            await asyncio.sleep(0.5)

    def _wants_spare(self) -> bool:
        if not (worker := self._worker):
            return True
        if self._host.device and not self._gpu_checked:
            return False  # Its check would compete with the script for the GPU's memory.
        assert worker.launched_at
        due = worker.started_at + _SPARE_AFTER_START if worker.started_at else worker.launched_at + _SPARE_AFTER_LAUNCH
        return (worker.sharded or not worker.elastic) and time.monotonic() >= due

    async def _worker_ended(self, even_if_alive: bool) -> None:
        """If the worker has died, or `even_if_alive`, waits until its exit has been reported to the driver."""
        while self._worker and (even_if_alive or self._worker.is_dead()):
            await asyncio.sleep(0.02)

    async def _beat(self) -> None:
        while True:
            # A worker that SIGSTOP has frozen holds up its peers just as a silent node does, so it gets no heartbeat.
            if not (self._worker and self._worker.is_stopped()):
                pid, idle = (self._worker.pid, self._worker.idle) if self._worker else (None, 0.0)
                self._send(m.Beat(script_pid=pid, received=self._driver.exchange.received, idle=idle))
            await asyncio.sleep(min(0.25, self._run.spec.heartbeat_timeout / 6))

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(0.25)
            await self._report_notice()

    async def _report_notice(self) -> None:
        async with self._watching:
            notice = await asyncio.to_thread(self._host.watch)
            # After a reconnection the notice is reported afresh, since the time left in a resent one is out of date.
            if notice != self._notice or (notice.deadline and self._reported_on < self._driver.connections):
                self._notice, self._reported_on = notice, self._driver.connections
                self._send(_message_of(notice))

    def _send(self, message: m.Message) -> None:
        debug.log_message(_log, "report", message)
        self._last.note(message)
        self._gpu_checked |= isinstance(message, m.GpuChecked)
        self._driver.send(self._secrets.hide(message))

    def _open_storage(self) -> str | None:
        try:
            self._storage: Storage = run_storage(self._run)
            runs.check_access(self._storage, self._run)
        except StorageError as error:
            if self._run.storage.startswith("s3://"):
                return f"{error}. Give the worker nodes credentials for that bucket, such as an instance profile."
            return f"{error}. Use --storage s3://BUCKET/PREFIX, or a folder that every node shares."
        return None

    def _free_port(self) -> int:
        with socket.create_server((self._host.address, 0)) as server:
            return int(server.getsockname()[1])


def _interfaces(host: Host) -> dict[str, str]:
    """Names the interface with the node's address, unless the node has a setting of its own.

    Gloo would use what the host name resolves to, often loopback, and NCCL the first interface, which may be a bridge.
    """
    chosen = {}
    for interface, addresses in psutil.net_if_addrs().items():
        if [each.address for each in addresses if each.family == socket.AF_INET][:1] == [host.address]:
            chosen["GLOO_SOCKET_IFNAME"] = interface
            # NCCL takes a name without "=" for a prefix, and what follows a colon for a port.
            if host.device and ":" not in interface and not _is_in_nccl_files("NCCL_SOCKET_IFNAME"):
                chosen["NCCL_SOCKET_IFNAME"] = f"={interface}"
            break
    return {name: value for name, value in chosen.items() if name not in os.environ}


def _is_in_nccl_files(setting: str) -> bool:
    for file in (os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf"), "/etc/nccl.conf"):
        with contextlib.suppress(OSError):
            if any(line.startswith(f"{setting}=") for line in Path(file).read_text(errors="replace").splitlines()):
                return True
    return False


def _message_of(notice: Notice) -> m.NoticeReport:
    """Reports the time left and not the deadline, since the driver has another clock."""
    left = None if notice.deadline is None else notice.deadline - time.time()
    return m.NoticeReport(seconds_left=left, source=notice.source, rebalance=notice.rebalance, blind=notice.blind)
