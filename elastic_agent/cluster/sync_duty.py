"""A worker's part in syncing folders. Orders are carried out one at a time, and the folder is watched between them."""

from __future__ import annotations

import asyncio
import tempfile
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TypeVar

from elastic_agent.protocol import messages as m
from elastic_agent.protocol.errors import DamagedCheckpoint, StorageError
from elastic_agent.protocol.spec import Run
from elastic_agent.storage import Storage
from elastic_agent.sync import transfer
from elastic_agent.sync.folder import Copy, SyncedFolder
from elastic_agent.sync.node import NodeFolders

T = TypeVar("T")

_POLL = 0.1
_LOGS_EVERY = 30.0
_RESTLESS = 120.0


class SyncDuty:
    def __init__(
        self,
        run: Run,
        storage: Storage,
        node: NodeFolders,
        send: Callable[[m.Message], None],
        report_ending: Callable[[], Awaitable[None]],
    ) -> None:
        self._run, self._storage, self._node = run, storage, node
        self._send, self._report_ending = send, report_ending
        self.orders: asyncio.Queue[m.Message] = asyncio.Queue()
        self._watched: SyncedFolder | None = None
        self._reported: m.Activity | None = None
        self._stored_at = self._rested_at = time.monotonic()

    async def run(self) -> None:
        pause = _POLL
        order: m.Message | None = None
        while True:
            try:
                order = order or await asyncio.wait_for(self.orders.get(), pause if self._watched else None)
            except TimeoutError:
                began = time.monotonic()
                await self._poll()
                pause = max(_POLL, min(3 * (time.monotonic() - began), 0.5))
                continue
            self._reported = None
            if isinstance(order, m.Capture):
                order = await self._capture(order)
            else:
                order = await self._restore(order) if isinstance(order, m.Restore) else None

    def stop_watching(self) -> None:
        self._watched = None

    async def _poll(self) -> None:
        if not (folder := self._watched):
            return
        now = time.monotonic()
        try:
            at_rest = await asyncio.to_thread(folder.poll, now)
        except OSError as error:
            self._send(m.StorageFailed(reason=_unusable(error)))
            await asyncio.sleep(1)
            return
        changes = folder.changes()
        saved = [path for path in changes if not folder.is_log(path)]
        if at_rest:
            self._rested_at = now
        elif now - self._rested_at > _RESTLESS:
            self._rested_at, path = now, folder.root / (folder.unfinished or saved or ["."])[-1]
            trouble = f"Nothing was synced for {_RESTLESS:g} s: {path} is still being written."
            self._send(m.Remark(text=f"{trouble} If it is a log, name it *.log or open it in append mode."))
        due = saved or (changes and now - self._stored_at > _LOGS_EVERY)
        activity = m.Activity(state="writing" if not at_rest else "settled" if due else "clean")
        if activity != self._reported:
            self._send(activity)
            self._reported = activity

    async def _restore(self, order: m.Restore) -> m.Message | None:
        answer = m.Restored(request=order.request)
        try:
            if order.in_charge:
                for aside in await self._persist(lambda: self._node.restore(order.folders)):
                    self._send(m.Remark(text=f"Files that are not in the job's stored version were moved to {aside}."))
        except DamagedCheckpoint as error:
            answer = m.Restored(request=order.request, damage=str(error))
        except OSError as error:
            answer = m.Restored(request=order.request, problem=_unusable(error))
        sync = self._run.spec.sync
        self._watched = self._node.folders.get(sync) if sync and order.in_charge else None
        self._rested_at = time.monotonic()
        self._send(answer)
        return None

    async def _capture(self, order: m.Capture) -> m.Message | None:
        """Gives the next order, if that came in place of a verdict."""
        copies: dict[str, Copy] | None = {}
        with tempfile.TemporaryDirectory(prefix="elastic-train-") as scratch:
            try:
                if order.in_charge:
                    copies = await asyncio.to_thread(self._node.copy, order.folders, Path(scratch), order.at_rest)
            except OSError as error:
                self._send(m.StorageFailed(reason=_unusable(error)))
                copies = None
                await asyncio.sleep(1)
            # A file that was closed by its writer's death looks finished, so the driver must hear of that first.
            await self._report_ending()
            changed = {name: copy for name, copy in (copies or {}).items() if copy.written or copy.removed}
            self._send(
                m.Captured(
                    number=order.number, whole=copies is not None, changed=bool(changed), saved=self._saved(changed)
                )
            )
            if not isinstance(verdict := await self.orders.get(), m.Verdict):
                return verdict
            if verdict.accepted and changed:
                await self._upload(order.number, changed)
        return None

    def _saved(self, copies: dict[str, Copy]) -> tuple[str, ...]:
        if not (sync := self._run.spec.sync) or sync not in copies:
            return ()
        folder = self._node.folders[sync]
        return tuple(path for path in folder.changes() if path in copies[sync].written and not folder.is_log(path))

    async def _upload(self, number: int, copies: dict[str, Copy]) -> None:
        def upload() -> m.Uploaded:
            changes = {
                name: transfer.upload(self._storage, each, self._run.number, number) for name, each in copies.items()
            }
            return m.Uploaded(number=number, changes=changes)

        for name, copy in copies.items():
            self._node.folders[name].baseline = copy.baseline
        self._send(await self._persist(upload))
        self._stored_at = self._rested_at = time.monotonic()

    async def _persist(self, action: Callable[[], T]) -> T:
        pause = 0.25
        while True:
            try:
                return await asyncio.to_thread(action)
            except StorageError as error:
                self._send(m.StorageFailed(reason=str(error)))
            await asyncio.sleep(pause := min(2 * pause, 30))


def _unusable(error: OSError) -> str:
    return f"cannot use {error.filename} ({error.strerror})"
