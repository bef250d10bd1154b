"""One process of the script, as its worker sees it: its messages, its output and its files."""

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

import psutil

from elastic_agent.agent import activity, stacks
from elastic_agent.agent.file_sync import FileSync
from elastic_agent.agent.inplace_files import ScriptFiles
from elastic_agent.agent.log_tail import LogTail
from elastic_agent.filesync import writes
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.spec import SETUP_VARIABLE, ScriptSetup

_POLL = 0.025
# A script that has reported an exception gets this long for its own exit handlers.
_EXIT_GRACE = 5.0


class Process(Protocol):
    logs: list[Path]

    def script_pid(self) -> int | None: ...

    def exit_code(self) -> int | None: ...

    def traceback(self) -> str | None: ...

    def kill(self) -> None: ...


Launcher = Callable[[list[str], dict[str, str], Path], Process]


class ScriptRun:
    """The process starts as a spare, and runs the script once it is sent a Launch."""

    def __init__(self, setup: ScriptSetup, sync: FileSync, send: Callable[[m.Message], None]) -> None:
        self._setup, self._sync, self._send = setup, sync, send
        self._files = ScriptFiles(sync, send, self._tell)
        self._held: list[m.Message] = []  # The launch and what follows it, until the files are in place.
        self.pid: int | None = None
        self.launched_at: float | None = None
        self.started_at: float | None = None
        self.elastic = self.sharded = False
        self._writers: list[asyncio.StreamWriter] = []  # `init()` opens a second one.
        self._launch: m.Launch | None = None
        self._failing = self._lost_peer = False
        self._kill_at: float | None = None
        self._finished = False  # It was killed after its main module had returned.
        self._activity = activity.ActivityMeter()
        self._stack_orders: asyncio.Queue[m.ShowStacks] = asyncio.Queue()
        self._stacks_due = 0
        self._terminate_by: float | None = None
        self._terminated_mid_save: bool | None = None

    async def run(self, launcher: Launcher, env: dict[str, str]) -> m.Exited:
        spec = self._setup.run.spec
        with (
            tempfile.TemporaryDirectory(prefix="elastic-train-", ignore_cleanup_errors=True) as scratch,
            # Not in the scratch folder, whose path may be too long for a socket.
            tempfile.TemporaryDirectory(prefix="et-", dir="/tmp") as private,
        ):
            setup = self._setup.model_copy(update={"socket": f"{private}/link", "stacks_file": f"{private}/stacks"})
            server = await asyncio.start_unix_server(self._serve, setup.socket, limit=m.MAX_MESSAGE_BYTES)
            command = [*["-m"] * spec.module, spec.script, *spec.args]
            process = launcher(command, env | {SETUP_VARIABLE: setup.to_json().decode()}, Path(scratch))
            self._tail = LogTail(process.logs)
            helpers = [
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
                for helper in helpers:
                    helper.cancel()
                server.close()
                for writer in self._writers:
                    writer.close()

    def obey(self, order: m.Message) -> None:
        if isinstance(order, m.Kill):
            self._kill_at = time.monotonic() + _EXIT_GRACE * self._failing
            self._finished = order.as_finished
            if order.show_stack:
                self.obey(m.ShowStacks())
        elif isinstance(order, m.ShowStacks):
            self._stacks_due += 1
            self._stack_orders.put_nowait(order)
        elif isinstance(order, m.Terminate):
            self._terminate_by = time.monotonic() + order.patience
        elif isinstance(order, m.Launch):
            self.launched_at, self._held = time.monotonic(), [order]
        elif self._held:
            self._held.append(order)
        else:
            self._tell(order)

    @property
    def idle(self) -> float:
        return self._activity.idle

    def state(self) -> str:
        """One of psutil's."""
        with contextlib.suppress(psutil.NoSuchProcess):
            return psutil.Process(self.pid).status() if self.pid else psutil.STATUS_RUNNING
        return psutil.STATUS_DEAD

    async def _watch(self, process: Process) -> int:
        while (code := process.exit_code()) is None:
            self.pid = self.pid or process.script_pid()
            self._files.check()
            if self._held and self._sync.restored.is_set():
                self._begin()
            if self._kill_at is not None and time.monotonic() >= self._kill_at and not self._stacks_due:
                await asyncio.to_thread(self._kill, process)
            elif self._terminate_by is not None and self.pid and self._terminated_mid_save is None:
                await asyncio.to_thread(self._terminate, self.pid, time.monotonic() >= self._terminate_by)
            if self._launch:
                self._forward_output()
            await self._pause()
        while self._writers or self._stacks_due:  # Until its last messages have been read.
            await asyncio.sleep(_POLL / 5)
        while self._forward_output(ended=True):
            await asyncio.sleep(0)
        if self._finished:
            code, self._kill_at = 0, None
        if code >= 0 and self.pid:  # It may have ended with `os._exit`.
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
            if self._launch and self.pid and self.state() not in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD):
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
                self._send(m.Output(lines=("\n".join(lines),)))  # As one entry, so that it is shown in one piece.
            self._stacks_due -= 1

    async def _pause(self) -> None:
        """A launch must not wait for the next look."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_POLL):
                await (self._sync.restored.wait() if self._held else asyncio.Event().wait())

    def _begin(self) -> None:
        (launch, *others), self._held = self._held, []
        assert isinstance(launch, m.Launch)
        latest = self._sync.latest_save
        args = [each.replace("{latest}", latest) for each in self._setup.run.spec.resume_args] if latest else []
        self._launch = m.Launch(env=launch.env | {m.RESUME_ARGS_VARIABLE: json.dumps(args)})
        for order in (self._launch, *others):
            self._tell(order)

    def _kill(self, process: Process) -> None:
        """Of a script that is stopped first, it is known which files are unfinished."""
        with contextlib.suppress(psutil.NoSuchProcess):
            if self.pid and self._launch and self.state() not in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD):
                (script := psutil.Process(self.pid)).suspend()
                self._note_end(script)
        process.kill()

    def _terminate(self, pid: int, insist: bool) -> None:
        """SIGTERM in the middle of a write would leave half a file that looks finished."""
        with contextlib.suppress(psutil.NoSuchProcess):
            (script := psutil.Process(pid)).suspend()  # Or it could open one between the look and the signal.
            writing = self._sync.node.is_saving(_family(script))
            if insist or not writing:
                self._terminated_mid_save = writing
                if not writing:
                    self._note_end(script)
                script.terminate()
            script.resume()

    def _note_end(self, script: psutil.Process) -> None:
        node = self._sync.node
        for path, appends in writes.open_for_writing(_family(script)).items():
            if not (appends or node.rest.is_log(node.scope.name_of(path))):
                writes.append(node.log, script.pid, "torn", path)
        writes.append(node.log, script.pid, "ends")

    def _ended_tidily(self, code: int) -> bool:
        if self._failing or self._terminated_mid_save:
            return False
        return code >= 0 or self._lost_peer or (code == -signal.SIGTERM and self._terminated_mid_save is False)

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
        self._send(message)

    def _forward_output(self, ended: bool = False) -> bool:
        if lines := self._tail.read(ended):
            self._send(m.Output(lines=tuple(lines)))
        return not self._tail.caught_up


def _family(script: psutil.Process) -> list[int]:
    return [script.pid, *(child.pid for child in script.children(recursive=True))]
