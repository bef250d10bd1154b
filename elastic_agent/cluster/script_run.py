"""One process of the script, as its worker sees it: messages, output lines and output files."""

from __future__ import annotations

import asyncio
import contextlib
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import psutil

from elastic_agent.cluster.log_tail import LogTail
from elastic_agent.cluster.outputs import OutputFolder
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.errors import StorageError
from elastic_agent.protocol.spec import SETUP_VARIABLE, Run, ScriptSetup
from elastic_agent.storage import Storage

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
    def __init__(
        self,
        run: Run,
        storage: Storage,
        env: dict[str, str],
        address: str,
        gpu: bool,
        send: Callable[[m.Message], None],
    ) -> None:
        self._run, self._storage, self._env, self._send = run, storage, env, send
        self._address, self._gpu = address, gpu
        self.pid: int | None = None
        self._writer: asyncio.StreamWriter | None = None
        self._hung_up = asyncio.Event()
        self._failing = self._storage_failing = False
        self._kill_at: float | None = None
        self._held: asyncio.Queue[m.Message | None] = asyncio.Queue()

    async def run(self, launcher: Launcher) -> tuple[int, str]:
        """The exit code, and what explains it."""
        with tempfile.TemporaryDirectory(prefix="elastic-train-", ignore_cleanup_errors=True) as scratch:
            outputs = Path(scratch, "outputs")
            # Not in the scratch folder, whose path may be too long for a socket.
            with tempfile.TemporaryDirectory(prefix="et-", dir="/tmp") as private:
                setup = ScriptSetup(
                    run=self._run,
                    socket=f"{private}/link",
                    address=self._address,
                    output_dir=str(outputs),
                    gpu=self._gpu,
                )
                server = await asyncio.start_unix_server(self._serve, setup.socket, limit=m.MAX_MESSAGE_BYTES)
                env = self._env | {SETUP_VARIABLE: setup.to_json().decode()}
                process = launcher([self._run.spec.script, *self._run.spec.args], env, Path(scratch))
                self._tail = LogTail(process.logs)
                storing = asyncio.create_task(self._store_outputs(OutputFolder(self._storage, outputs)))
                try:
                    code = await self._watch(process, storing)
                    return code, process.traceback() or "\n".join(self._tail.last_lines)
                finally:
                    process.kill()
                    storing.cancel()
                    server.close()
                    if self._writer:
                        self._writer.close()

    def obey(self, order: m.Message) -> None:
        if isinstance(order, m.Kill):
            self._kill_at = time.monotonic() + _EXIT_GRACE * self._failing
        elif self._writer and not self._writer.is_closing():
            self._writer.write(order.encode())

    def frozen(self) -> bool:
        """A stopped script holds up its peers exactly as a silent node does."""
        with contextlib.suppress(psutil.NoSuchProcess):
            return self.pid is not None and psutil.Process(self.pid).status() == psutil.STATUS_STOPPED
        return False

    async def _watch(self, process: Process, storing: asyncio.Task[None]) -> int:
        while (code := process.exit_code()) is None:
            self.pid = self.pid or process.script_pid()
            if self._kill_at is not None and time.monotonic() >= self._kill_at:
                await asyncio.to_thread(process.kill)
            self._forward_output()
            await asyncio.sleep(_POLL)
        self.pid = None
        if self._writer:
            await self._hung_up.wait()
        while self._forward_output(ended=True):
            await asyncio.sleep(0)
        self._held.put_nowait(None)
        while code == 0 and self._kill_at is None and not storing.done():
            await asyncio.sleep(_POLL)
        if storing.done():
            storing.result()
        return code

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._writer = writer
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError, asyncio.CancelledError):
            try:
                while True:
                    self._hear(m.decode(await reader.readuntil()))
            finally:
                self._hung_up.set()

    def _hear(self, message: m.Message) -> None:
        # A checkpoint must not be committed before the files that were written ahead of it are stored.
        if isinstance(message, m.ShardSaved | m.Ended | m.OutputsChanged):
            self._held.put_nowait(message)
            self._excuse(message)
            return
        if isinstance(message, m.Failing | m.Refused):
            self._failing = True
            self._forward_output()
        self._send(message)

    async def _store_outputs(self, folder: OutputFolder) -> None:
        while True:
            messages = [await self._held.get()]
            messages += [self._held.get_nowait() for _ in range(self._held.qsize())]
            pause = 0.5
            while True:
                try:
                    keys = await asyncio.to_thread(folder.store_changes)
                    break
                except StorageError as error:
                    self._send(m.StorageFailed(reason=str(error)))
                    self._storage_failing = True
                    messages += [self._held.get_nowait() for _ in range(self._held.qsize())]
                    for message in messages:
                        self._excuse(message)
                    await asyncio.sleep(pause := min(2 * pause, 30))
            self._storage_failing = False
            if keys:
                self._send(m.FilesStored(keys=keys))
            for message in messages:
                if message is None:
                    return
                (self.obey if isinstance(message, m.OutputsChanged) else self._send)(message)

    def _excuse(self, message: m.Message | None) -> None:
        if self._storage_failing and isinstance(message, m.OutputsChanged) and not message.insist:
            self.obey(message)

    def _forward_output(self, ended: bool = False) -> bool:
        if lines := self._tail.read(ended):
            self._send(m.Output(lines=tuple(lines)))
        return bool(lines)
