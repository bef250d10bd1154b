"""Carries out the driver's orders to store and restore a node's files, one order at a time.

In restart mode it also polls the files between orders, and tells the driver when the script has finished writing a
checkpoint. `inplace_files.py` builds on this for a script that calls `init()`. The work on disk is in `filesync/`.
"""

from __future__ import annotations

import asyncio
import contextlib
import shutil
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from elastic_agent import retries
from elastic_agent.filesync.node import NodeFiles
from elastic_agent.filesync.restore import Restorer
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.errors import DamagedCheckpoint, StorageError
from elastic_agent.protocol.versions import Tree

T = TypeVar("T")

ORDERS = (m.Restore, m.Capture, m.Verdict, m.StoreLast, m.TreeGiven, m.FilesNoted)
_POLL = 0.1
_LOGS_EVERY = 30.0
_WARN_IF_UNSETTLED_FOR = 120.0


class FileSync:
    def __init__(
        self, node: NodeFiles, send: Callable[[m.Message], None], worker_ended: Callable[[bool], Awaitable[None]]
    ) -> None:
        """`worker_ended` waits until the driver has been told of the worker's exit: see `AgentLoop._worker_ended`."""
        self.node, self.restorer, self._send, self._worker_ended = node, Restorer(node), send, worker_ended
        self.restored = asyncio.Event()
        self.latest_checkpoint: str | None = None
        self.failures = 0
        self._orders: asyncio.Queue[m.Message] = asyncio.Queue()
        self._given: asyncio.Queue[m.TreeGiven] = asyncio.Queue()
        self._tree, self._prefetching = Tree(), asyncio.Event()
        self._asking, self._uploading = asyncio.Lock(), asyncio.Lock()
        self._reported = (0, 0)
        self._watching = False
        self._activity: m.Activity | None = None
        self._stored_at = self._settled_at = time.monotonic()
        self._mentioned: set[str] = set()
        self._requests = self._newest_restore = 0

    def obey(self, order: m.Message) -> None:
        if isinstance(order, m.TreeGiven):
            self._given.put_nowait(order)
        elif isinstance(order, m.FilesNoted):
            self._tree = order.tree
            if order.prefetch:
                self._prefetching.set()
        else:
            if isinstance(order, m.Restore):
                self._newest_restore = order.number
                self.restored.clear()
            self._orders.put_nowait(order)

    async def run(self) -> None:
        pause, took = _POLL, 0.0
        order: m.Message | None = None
        while True:
            try:
                order = order or await asyncio.wait_for(self._orders.get(), pause if self._watching else None)
            except TimeoutError:
                began = time.monotonic()
                await self._poll()
                # Only two slow polls in a row lengthen the pause, since a checkpoint may be waiting to be stored.
                took_before, took = took, time.monotonic() - began
                pause = max(_POLL, 5 * min(took, took_before))
                continue
            self._activity, current, order = None, order, None
            if isinstance(current, m.Capture):
                order = await self._stage_round(current)
            elif isinstance(current, m.Restore):
                await self._restore(current)
            elif isinstance(current, m.StoreLast):
                await self._store_last(current)

    async def prefetch(self) -> None:
        """Downloads large files ahead of need, on the node that would take over from rank 0."""
        while await self._prefetching.wait():
            self._prefetching.clear()
            with contextlib.suppress(StorageError, DamagedCheckpoint, OSError):  # A later restore reports the error.
                await asyncio.to_thread(self.restorer.prefetch, self._tree)

    def stop_watching(self) -> None:
        self._watching = False

    async def ask_for_tree(self) -> m.TreeGiven:
        async with self._asking:
            self._requests += 1
            self._send(m.TreeWanted(request=self._requests))
            while (given := await self._given.get()).request != self._requests:
                pass
            return given

    async def report(self, position: m.Position) -> None:
        """Uploads the node's change sets up to this position, and tells the driver."""
        if position[1] and position > self._reported:
            async with self._uploading:
                if position > self._reported:
                    self._reported = stream, number = await self.persist(self.node.upload)
                    self._send(m.FilesStored(stream=stream, number=number))

    def is_noted(self, position: m.Position) -> bool:
        """Tells whether the driver has acknowledged the change sets up to this position, or has given them up."""
        return position[1] <= self._tree.spans.get(position[0], (0, 0))[1] or position[0] < self._tree.first_stream

    async def persist(self, action: Callable[[], T], through_disk_trouble: bool = True) -> T:
        """Runs the action in a thread until it succeeds. The driver hears of each failure, and has the deadline."""

        def failed(error: StorageError | OSError) -> None:
            self._report_failure(error)
            self.failures += 1

        errors = (StorageError, OSError) if through_disk_trouble else StorageError
        result = await retries.retry_async(lambda: asyncio.to_thread(action), errors, failed)
        self._report_skipped_files()
        return result

    async def _poll(self) -> None:
        now, settling = time.monotonic(), self.node.settling
        try:
            settled, changes = await asyncio.to_thread(self.node.poll)
        except OSError as error:
            self._report_failure(error)
            return await asyncio.sleep(1)
        written = [path for path in changes if not settling.is_log(path)]
        if settled:
            self._settled_at = now
        elif now - self._settled_at > _WARN_IF_UNSETTLED_FOR:
            self._settled_at, path = now, (settling.unfinished or written or ["."])[-1]
            trouble = f"No save was stored for {_WARN_IF_UNSETTLED_FOR:g} s: {path} is still being written."
            self._send(m.Warn(text=f"{trouble} If it is no part of a save, name it *.log or give it to --exclude."))
        due = written or (changes and now - self._stored_at > _LOGS_EVERY)
        activity = m.Activity(state="writing" if not settled else "settled" if due else "clean")
        if activity != self._activity and self._watching:
            self._send(activity)
            self._activity = activity

    async def _restore(self, order: m.Restore) -> None:
        answer, self.latest_checkpoint = m.Restored(number=order.number), None
        restarts = bool(order.tree.version or (order.tree.checkpoint and order.tree.checkpoint.serial))
        try:
            self.latest_checkpoint = await self.persist(lambda: self.restorer.before_launch(order), False)
        except DamagedCheckpoint as error:
            if not (restarts or order.tree.empty):
                # The worker may fall back on an older checkpoint, and fetches its files once it has loaded one.
                return await self._restore(order.model_copy(update={"tree": Tree()}))
            answer = m.Restored(number=order.number, damage=str(error))
        except OSError as error:
            answer = m.Restored(number=order.number, problem=m.StorageFailed.of_own_disk(error).reason)
        if not restarts:  # A job that recovers in place gets no --resume-args.
            self.latest_checkpoint = None
        self._watching, self._settled_at = order.watch, time.monotonic()
        self._send(answer.model_copy(update={"latest_save": self.latest_checkpoint}))
        if not (answer.damage or answer.problem) and order.number == self._newest_restore:
            self.restored.set()

    async def _stage_round(self, order: m.Capture) -> m.Message | None:
        """Stages the changes, and uploads them if the driver accepts. Returns any order that comes instead."""
        whole, draft = True, None
        try:
            if order.rank is not None:
                whole, draft = await asyncio.to_thread(self.node.draft_round, order, order.rank)
        except OSError as error:
            whole = False
            self._report_failure(error)
            await asyncio.sleep(1)
        # A file that was closed by its writer's death looks finished, so the driver must hear of that first.
        await self._worker_ended(False)
        self._report_skipped_files()
        found = {"changed": True, "saved": draft.saved, "has_save": draft.has_save} if draft else {}
        self._send(m.Captured(number=order.number, whole=whole).model_copy(update=found))
        verdict = await self._orders.get()
        if draft and isinstance(verdict, m.Verdict) and verdict.accepted:
            await self.persist(lambda: self.node.accept_round(draft))
            self._send(m.Uploaded(number=order.number, files=await self.persist(self.node.upload)))
            self._stored_at = self._settled_at = time.monotonic()
        elif draft:
            await asyncio.to_thread(shutil.rmtree, draft.folder, True)
        return None if isinstance(verdict, m.Verdict) else verdict

    async def _store_last(self, order: m.StoreLast) -> None:
        self._watching = False
        await self._worker_ended(True)
        position = 0, 0
        if self.restored.is_set():
            await self.persist(lambda: self.node.stage_last(order))
            position = await self.persist(self.node.upload)
        self._send(m.LastStored(files=position))

    def _report_failure(self, error: StorageError | OSError) -> None:
        if isinstance(error, StorageError):
            self._send(m.StorageFailed(reason=str(error)))
        else:
            self._send(m.StorageFailed.of_own_disk(error))

    def _report_skipped_files(self) -> None:
        """Tells the user, once for each, which files were not restored or are not stored."""
        scope = self.node.scope
        for names, text in (
            (self.restorer.overridden, "The job goes on with {} as submitted this time, not as it had written."),
            (scope.saved_in_data, "Not stored, since it is in a --data folder: {}. Save it elsewhere."),
            (scope.withheld, "Not stored, since it may hold a secret: {}."),
        ):
            if new := sorted(names - self._mentioned):
                self._mentioned.update(new)
                self._send(m.Warn(text=text.format(", ".join(new[:5]) + ", ..." * (len(new) > 5)), once=True))
        for folder in scope.datasets - self._mentioned if self.node.writes.training_since else ():
            self._mentioned.add(folder)
            text = f"What the script's set-up put in {folder}/ is taken for a dataset that each node fetches for itself"
            self._send(m.Warn(text=f"{text}, and is not stored. To store it, give --sync {folder}.", once=True))
