"""Supervises one worker process for the agent: passes on its messages and output, and stops it when told to."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import signal
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from elastic_agent import processes
from elastic_agent.agent import activity, stacks
from elastic_agent.agent.file_sync import FileSync
from elastic_agent.agent.inplace_files import InPlaceFiles
from elastic_agent.agent.log_tail import LogTail
from elastic_agent.filesync import writes
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.spec import SETUP_VARIABLE, ScriptSetup

_POLL = 0.025
# A worker that has reported an exception gets this long for the script's exit handlers.
_EXIT_GRACE = 5.0


class Process(Protocol):
    """A started worker: a `WorkerProcess` on Ray, and a forked process under `verify` and in tests."""

    logs: list[Path]

    def worker_pid(self) -> int | None: ...

    def exit_code(self) -> int | None: ...

    def traceback(self) -> str | None: ...

    def kill(self) -> None: ...


Launcher = Callable[[list[str], dict[str, str], Path], Process]


class Supervisor:
    """The worker starts as a spare, and runs the script once it is sent a `Launch`."""

    def __init__(self, setup: ScriptSetup, sync: FileSync, send: Callable[[m.Message], None]) -> None:
        self._setup, self._sync, self._send = setup, sync, send
        self._files = InPlaceFiles(sync, send, self._tell)
        self._held: list[m.Message] = []  # The launch and later orders wait here until the files are restored.
        self.pid: int | None = None
        self.launched_at: float | None = None
        self.started_at: float | None = None
        self.elastic = self.sharded = False
        self._writers: list[asyncio.StreamWriter] = []  # The worker's connections. `init()` opens a second one.
        self._launch: m.Launch | None = None
        self._failing = self._lost_peer = self._hung = self._cuda_failed = False
        self._kill_at: float | None = None
        self._finished = False  # The worker was killed after the script had returned, so it counts as a success.
        self._activity = activity.ActivityMeter()
        self._stack_orders: asyncio.Queue[m.ShowStacks] = asyncio.Queue()
        self._stacks_due = 0
        self._terminate_by: float | None = None
        self._terminated_mid_write: bool | None = None

    async def run(self, launcher: Launcher, env: dict[str, str]) -> m.Exited:
        spec = self._setup.run.spec
        with (
            tempfile.TemporaryDirectory(prefix="elastic-train-", ignore_cleanup_errors=True) as scratch,
            # The scratch folder's path may be too long for a Unix socket.
            tempfile.TemporaryDirectory(prefix="et-", dir="/tmp") as private,
        ):
            setup = self._setup.model_copy(update={"socket": f"{private}/link", "stacks_file": f"{private}/stacks"})
            server = await asyncio.start_unix_server(self._serve, setup.socket, limit=m.MAX_MESSAGE_BYTES)
            command = [*["-m"] * spec.module, spec.script, *spec.args]
            process = launcher(command, env | {SETUP_VARIABLE: setup.to_json().decode()}, Path(scratch))
            self._tail = LogTail(process.logs)
            tasks = [
                asyncio.create_task(self._measure(process.logs)),
                asyncio.create_task(self._show_stacks(setup.stacks_file)),
            ]
            try:
                code = await self._watch(process)
                detail = process.traceback() or "\n".join(self._tail.last_lines)
                return m.Exited(code=code, detail=detail, tidy=self._ended_tidily(code))
            finally:
                process.kill()
                self._files.close()
                for task in tasks:
                    task.cancel()
                server.close()
                for writer in self._writers:
                    writer.close()

    def obey(self, order: m.Message) -> None:
        if isinstance(order, m.Kill):
            self._kill_at = time.monotonic() + _EXIT_GRACE * self._failing
            self._finished = order.as_finished
            if order.show_stack:
                self._hung = not order.as_finished
                self.obey(m.ShowStacks())
        elif isinstance(order, m.ShowStacks):
            self._stacks_due += 1
            self._stack_orders.put_nowait(order)
        elif isinstance(order, m.Terminate):
            self._terminate_by = time.monotonic() + order.timeout
        elif isinstance(order, m.Launch):
            self.launched_at, self._held = time.monotonic(), [order]
        elif self._held:
            self._held.append(order)
        else:
            self._tell(order)

    @property
    def idle(self) -> float:
        return self._activity.idle

    def doubts_gpu(self, code: int) -> bool:
        """Whether the worker, which has exited with this code, ended in a way that a broken GPU would explain."""
        return self._hung or self._cuda_failed or (code < 0 and -code not in (signal.SIGKILL, signal.SIGTERM))

    def is_dead(self) -> bool:
        return self.pid is not None and processes.state(self.pid) in "ZX"

    def is_stopped(self) -> bool:
        return self.pid is not None and processes.state(self.pid) == "T"

    async def _watch(self, process: Process) -> int:
        while (code := process.exit_code()) is None:
            self.pid = self.pid or process.worker_pid()
            self._files.check()
            if self._held and self._sync.restored.is_set():
                self._begin()
            if self._kill_at is not None and time.monotonic() >= self._kill_at and not self._stacks_due:
                await asyncio.to_thread(self._kill, process)
            elif self._terminate_by is not None and self.pid and self._terminated_mid_write is None:
                await asyncio.to_thread(self._terminate, self.pid, time.monotonic() >= self._terminate_by)
            if self._launch:
                self._forward_output()
            await self._pause()
        while self._writers or self._stacks_due:  # The worker's last messages have yet to be read.
            await asyncio.sleep(_POLL / 5)
        while self._forward_output(ended=True):
            await asyncio.sleep(0)
        if self._finished:
            code, self._kill_at = 0, None
        if code >= 0 and self.pid:  # The worker cannot record this itself, since it may have called `os._exit`.
            writes.append(self._sync.node.log, self.pid, "ends")
        finishing = asyncio.create_task(self._files.finish())
        try:
            while code == 0 and self._kill_at is None and not finishing.done():
                await asyncio.wait([finishing], timeout=_POLL)
            if finishing.done():
                finishing.result()
        finally:
            finishing.cancel()
        return code

    async def _measure(self, logs: list[Path]) -> None:
        while True:
            await asyncio.sleep(activity.PERIOD)
            if self._launch and self.pid and not self.is_dead():
                await asyncio.to_thread(self._activity.look, self.pid, logs)
            else:
                self._activity.idle = 0.0

    async def _show_stacks(self, file: str) -> None:
        while order := await self._stack_orders.get():
            lines = await stacks.read(self.pid, Path(file), lambda: self._tell(m.ShowStacks()))
            if order.request:
                self._send(m.Stacks(request=order.request, text="\n".join(lines)))
            elif lines:
                self._forward_output()
                self._send(m.Output(lines=("\n".join(lines),)))  # One log entry keeps the stack in one piece.
            self._stacks_due -= 1

    async def _pause(self) -> None:
        """Sleeps until the next poll, or until the files that a held launch waits for are restored."""
        if not self._held:
            return await asyncio.sleep(_POLL)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_POLL):
                await self._sync.restored.wait()

    def _begin(self) -> None:
        (launch, *others), self._held = self._held, []
        assert isinstance(launch, m.Launch)
        latest = self._sync.latest_checkpoint
        args = [each.replace("{latest}", latest) for each in self._setup.run.spec.resume_args] if latest else []
        self._launch = m.Launch(env=launch.env | {m.RESUME_ARGS_VARIABLE: json.dumps(args)})
        for order in (self._launch, *others):
            self._tell(order)

    def _kill(self, process: Process) -> None:
        """Freezes the worker before killing it, so that the files it leaves unfinished can be recorded."""
        with contextlib.suppress(ProcessLookupError):
            if self.pid and self._launch and not self.is_dead():
                os.kill(self.pid, signal.SIGSTOP)
                self._sync.node.record_end(self.pid)
        process.kill()

    def _terminate(self, pid: int, insist: bool) -> None:
        """Sends SIGTERM between writes if it can, since half a checkpoint would look like a finished one."""
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGSTOP)  # Otherwise the worker could open a file between the check and the signal.
            writing = self._sync.node.is_writing(pid)
            if insist or not writing:
                self._terminated_mid_write = writing
                if not writing:
                    self._sync.node.record_end(pid)
                os.kill(pid, signal.SIGTERM)
            os.kill(pid, signal.SIGCONT)

    def _ended_tidily(self, code: int) -> bool:
        """Tells whether the worker is known to have left no file half-written."""
        if self._failing or self._terminated_mid_write:
            return False
        return code >= 0 or self._lost_peer or (code == -signal.SIGTERM and self._terminated_mid_write is False)

    def _tell(self, message: m.Message) -> None:
        if self._writers and not self._writers[-1].is_closing():
            self._writers[-1].write(message.encode())

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._writers.append(writer)
        if self._launch and len(self._writers) == 1:
            self._tell(self._launch)
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError, asyncio.CancelledError):
            try:
                while True:
                    self._hear(m.decode(await reader.readuntil()))
            finally:
                self._writers.remove(writer)

    def _hear(self, message: m.Message) -> None:
        match message:
            case m.ShardSaved() | m.Ended():
                return self._files.hold(message)
            case m.StoreFiles() | m.FetchFiles() | m.UndoSetUp():
                return self._files.hear(message)
            case m.Keep():
                for folder in message.folders:
                    writes.append(self._sync.node.log, 0, "keeps", os.path.realpath(self._sync.node.root / folder))
                return self._tell(m.Proceed())
            case m.Warm() if self.launched_at:
                return
            case m.Ready():
                self.sharded = message.sharded
            case m.Started() | m.Entered():
                self.started_at = self.started_at or time.monotonic()
            case m.Initialized():
                self.elastic = True
                self._sync.stop_watching()
            case m.Failing(broken=0) if not self.elastic:
                self._lost_peer = True
            case m.Failing() | m.Refused():
                self._failing = True
                self._forward_output()
        self._cuda_failed |= isinstance(message, m.Failing) and "CUDA" in message.traceback.upper()
        self._send(message)

    def _forward_output(self, ended: bool = False) -> bool:
        if lines := self._tail.read(ended):
            self._send(m.Output(lines=tuple(lines)))
        return not self._tail.caught_up
