"""Stores and fetches the files of a worker that recovers in place, at that worker's requests and every few seconds.

A framework's adapter makes the same requests for the files that go with its checkpoints.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import time
from collections.abc import Callable, Coroutine
from typing import Any

from elastic_agent.agent.file_sync import FileSync
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.errors import DamagedCheckpoint

# Between the worker's requests, files are stored this often, or less often if that would take much of the time.
_PERIOD, _MOST_BUSY = 2.0, 0.05
# Training waits for an upload for the timeout, plus the time that its bytes take at the slowest rate.
_TIMEOUT, _SLOWEST_RATE = 5.0, 5 * 2**20
_POLL = 0.005


class InPlaceFiles:
    def __init__(self, sync: FileSync, send: Callable[[m.Message], None], answer: Callable[[m.Message], None]) -> None:
        self._sync, self._send, self._answer = sync, send, answer
        self._tasks: set[asyncio.Task[None]] = set()
        self._failure: BaseException | None = None
        self._entered = self._overdue = False
        # The position of the node's stream before the last `job.every` call, and at the last checkpoint's step.
        self._before_call = self._at_checkpoint = (0, 0)
        self._last_held: asyncio.Task[None] | None = None

    def hear(self, request: m.StoreFiles | m.FetchFiles | m.UndoSetUp) -> None:
        match request:
            case m.StoreFiles():
                self._spawn(self._store(request))
            case m.FetchFiles():
                self._spawn(self._fetch(request))
            case m.UndoSetUp():
                self._spawn(self._undo_set_up())

    def hold(self, message: m.ShardSaved | m.Ended) -> None:
        """Passes the report on once the files of its step are stored, so that no checkpoint is committed earlier."""
        saved, before = message.saved if isinstance(message, m.Ended) else message, self._last_held
        position = self._at_checkpoint if saved and saved.checkpoint.call is None else self._before_call

        async def pass_on(report: m.Message) -> None:
            if saved:
                await self._sync.report(position)
                with_files = saved.model_copy(update={"files": position})
                report = with_files if report is saved else report.model_copy(update={"saved": with_files})
            if before:  # The driver must get the reports in order.
                await asyncio.wait([before])
            self._send(report)

        self._last_held = self._spawn(pass_on(message))

    async def finish(self) -> None:
        """Stores the last files of a worker that has succeeded. The agent reports the exit only after this."""
        if self._entered:
            await self._sync.report(await self._stage())

    def check(self) -> None:
        """Raises the exception of any background task that has failed."""
        if self._failure:
            raise self._failure

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        def done(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            self._failure = self._failure or (None if task.cancelled() else task.exception())

        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(done)
        return task

    async def _stage(self, label: str = "", call: tuple[int, int] | None = None, thorough: bool = True) -> m.Position:
        return (await self._sync.persist(lambda: self._sync.node.stage(label, call, thorough)))[0]

    async def _store(self, request: m.StoreFiles) -> None:
        position = await self._stage(
            str(request.call) if request.call else request.label, request.call, bool(request.label)
        )
        if request.call:
            self._before_call = position
        elif request.label:
            self._at_checkpoint = position
        if not self._sync.is_noted(position):
            unsent = await asyncio.to_thread(self._sync.node.unsent_bytes)
            reporting = self._spawn(self._sync.report(position))
            deadline, failures = time.monotonic() + _TIMEOUT + unsent / _SLOWEST_RATE, self._sync.failures
            while request.until != "copied" and not self._sync.is_noted(position):
                self._overdue |= time.monotonic() > deadline or self._sync.failures > failures
                if reporting.done() if request.until == "stored" else self._overdue:
                    break
                await asyncio.sleep(_POLL)
        if self._sync.is_noted(position):
            self._overdue = False
        self._answer(m.FilesDone(number=request.number))

    async def _fetch(self, request: m.FetchFiles) -> None:
        sync, first, needed = self._sync, not self._entered, request.undo or request.everything
        if not (first or needed):
            needed = (
                await sync.persist(lambda: sync.restorer.advance(request.generation, request.rank)) and request.moved
            )
        damaged = None
        while first or needed:
            given = await sync.ask_for_tree()
            try:
                await sync.persist(functools.partial(sync.restorer.update, given, request))
                break
            except DamagedCheckpoint as error:
                if given.tree == damaged:
                    return self._refuse(error)
                damaged = given.tree  # The tree may just have been pruned after a newer checkpoint, so ask again.
        if first:
            self._entered = True
            self._spawn(self._store_periodically())
        self._answer(m.FilesDone(number=request.number))

    async def _undo_set_up(self) -> None:
        try:
            await self._sync.persist(self._sync.restorer.undo_set_up)
        except DamagedCheckpoint as error:
            return self._refuse(error)
        self._answer(m.Proceed())

    async def _store_periodically(self) -> None:
        while True:
            began = time.monotonic()
            with contextlib.suppress(OSError):  # The next checkpoint reports what is wrong with the disk.
                position, size = await asyncio.to_thread(self._sync.node.stage, thorough=False)
                busy = time.monotonic() - began
                await self._sync.report(position)
                await asyncio.sleep(min(busy / _MOST_BUSY, 30) if not size else min(size / _SLOWEST_RATE, 30))
            await asyncio.sleep(max(0.0, began + _PERIOD - time.monotonic()))

    def _refuse(self, error: DamagedCheckpoint) -> None:
        reason = (
            f"The job's stored files are damaged: {error}. Restore that from a backup, go on without the file by "
            "naming it with --exclude, or start over under another --name."
        )
        self._send(m.Refused(reason=reason))
