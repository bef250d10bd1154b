"""A worker's part in storing the job's files. The driver's orders are carried out one at a time.

Between them it watches the files of a script that saves for itself. See script_files.py for one that calls `init()`.
"""

from __future__ import annotations

import asyncio
import contextlib
import errno
import shutil
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from elastic_agent import retries
from elastic_agent.filesync.node import Draft, NodeFiles
from elastic_agent.filesync.restore import Restorer
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.errors import DamagedCheckpoint, StorageError
from elastic_agent.protocol.versions import Tree

T = TypeVar("T")

ORDERS = (m.Restore, m.Capture, m.Verdict, m.StoreLast, m.TreeGiven, m.FilesNoted)
_POLL = 0.1
_LOGS_EVERY = 30.0
_RESTLESS = 120.0


class FileSync:
    def __init__(
        self, node: NodeFiles, send: Callable[[m.Message], None], script_ended: Callable[[bool], Awaitable[None]]
    ) -> None:
        """`script_ended` waits until the driver has been told of a script that has died, or if given True, of any."""
        self.node, self.restorer, self._send, self._script_ended = node, Restorer(node), send, script_ended
        self.restored = asyncio.Event()
        self.latest_save: str | None = None
        self.failures = 0
        self._orders: asyncio.Queue[m.Message] = asyncio.Queue()
        self._given: asyncio.Queue[m.TreeGiven] = asyncio.Queue()
        self._tree, self._prefetching = Tree(), asyncio.Event()
        self._asking, self._uploading = asyncio.Lock(), asyncio.Lock()
        self._reported = (0, 0)
        self._watching = False
        self._activity: m.Activity | None = None
        self._stored_at = self._rested_at = time.monotonic()
        self._said: set[str] = set()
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
                # One slow look on a busy machine says little of the next, and a save may be waiting.
                took_before, took = took, time.monotonic() - began
                pause = max(_POLL, 5 * min(took, took_before))
                continue
            self._activity, current, order = None, order, None
            if isinstance(current, m.Capture):
                order = await self._capture(current)
            elif isinstance(current, m.Restore):
                await self._restore(current)
            elif isinstance(current, m.StoreLast):
                await self._store_last(current)

    async def prefetch(self) -> None:
        while await self._prefetching.wait():
            self._prefetching.clear()
            with contextlib.suppress(StorageError, DamagedCheckpoint, OSError):  # A restore would meet it, and say so.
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

    async def report(self, position: tuple[int, int]) -> None:
        """Returns once the driver has been sent word that the stream is stored up to this set."""
        if position[1] and position > self._reported:
            async with self._uploading:
                if position > self._reported:
                    self._reported = stream, number = await self.persist(self.node.upload)
                    self._send(m.FilesStored(stream=stream, number=number))

    def is_noted(self, position: tuple[int, int]) -> bool:
        return position[1] <= self._tree.spans.get(position[0], (0, 0))[1] or position[0] < self._tree.first_stream

    async def persist(self, action: Callable[[], T], through_disk_trouble: bool = True) -> T:
        """The driver ends the job if the trouble lasts."""

        def failed(error: StorageError | OSError) -> None:
            if isinstance(error, StorageError):
                self._send(m.StorageFailed(reason=str(error)))
            else:
                self._send(m.StorageFailed(reason=_unusable(error), own_disk=True))
            self.failures += 1

        errors = (StorageError, OSError) if through_disk_trouble else StorageError
        result = await retries.retry_async(lambda: asyncio.to_thread(action), errors, failed)
        self._remark_on_choices()
        return result

    async def _poll(self) -> None:
        now, rest = time.monotonic(), self.node.rest
        try:
            at_rest, changes = await asyncio.to_thread(self.node.poll)
        except OSError as error:
            self._send(m.StorageFailed(reason=_unusable(error), own_disk=True))
            return await asyncio.sleep(1)
        saved = [path for path in changes if not rest.is_log(path)]
        if at_rest:
            self._rested_at = now
        elif now - self._rested_at > _RESTLESS:
            self._rested_at, path = now, (rest.unfinished or saved or ["."])[-1]
            trouble = f"No save was stored for {_RESTLESS:g} s: {path} is still being written."
            self._send(m.Warn(text=f"{trouble} If it is no part of a save, name it *.log or give it to --exclude."))
        due = saved or (changes and now - self._stored_at > _LOGS_EVERY)
        activity = m.Activity(state="writing" if not at_rest else "settled" if due else "clean")
        if activity != self._activity and self._watching:
            self._send(activity)
            self._activity = activity

    async def _restore(self, order: m.Restore) -> None:
        answer, self.latest_save = m.Restored(number=order.number), None
        try:
            self.latest_save = await self.persist(lambda: self.restorer.before_launch(order), False)
        except DamagedCheckpoint as error:
            if not (order.tree.version or order.tree.empty):
                # Which files count is settled once the script has its state. It may take an older checkpoint.
                return await self._restore(order.model_copy(update={"tree": Tree()}))
            answer = m.Restored(number=order.number, damage=str(error))
        except OSError as error:
            answer = m.Restored(number=order.number, problem=_unusable(error))
        if not order.tree.version:  # The job resumes the script's state, and its arguments stay as they are.
            self.latest_save = None
        self._watching, self._rested_at = order.watch, time.monotonic()
        self._send(answer.model_copy(update={"latest_save": self.latest_save}))
        if not (answer.damage or answer.problem) and order.number == self._newest_restore:
            self.restored.set()

    async def _capture(self, order: m.Capture) -> m.Message | None:
        """Gives the next order, if that came in place of a verdict."""
        whole, draft = True, None
        try:
            if order.rank is not None:
                whole, draft = await asyncio.to_thread(self._draft, order, order.rank)
        except OSError as error:
            whole = False
            self._send(m.StorageFailed(reason=_unusable(error), own_disk=True))
            await asyncio.sleep(1)
        # A file that was closed by its writer's death looks finished, so the driver must hear of that first.
        await self._script_ended(False)
        self._remark_on_choices()
        found = {"changed": True, "saved": draft.saved, "has_save": draft.has_save} if draft else {}
        self._send(m.Captured(number=order.number, whole=whole).model_copy(update=found))
        verdict = await self._orders.get()
        if draft and isinstance(verdict, m.Verdict) and verdict.accepted:
            await self.persist(lambda: self.node.accept_round(draft))
            self._send(m.Uploaded(number=order.number, files=await self.persist(self.node.upload)))
            self._stored_at = self._rested_at = time.monotonic()
        elif draft:
            await asyncio.to_thread(shutil.rmtree, draft.folder, True)
        return None if isinstance(verdict, m.Verdict) else verdict

    def _draft(self, order: m.Capture, rank: int) -> tuple[bool, Draft | None]:
        at_rest, with_saves = order.purpose == "at rest", order.purpose == "save"
        return self.node.draft_round(order.number, rank, at_rest, with_saves, order.datasets_too)

    async def _store_last(self, order: m.StoreLast) -> None:
        def capture() -> None:
            with self.node.held():
                position = self.node.state.position
                if order.stream > position.stream:
                    self.node.begin_stream(order.stream, order.datasets_too)
                else:
                    position.generation = max(position.generation, order.round)
                    self.node.capture_held(thorough=True)

        self._watching = False
        await self._script_ended(True)
        position = 0, 0
        if self.restored.is_set():
            await self.persist(capture)
            position = await self.persist(self.node.upload)
        self._send(m.LastStored(files=position))

    def _remark_on_choices(self) -> None:
        """Says once which files are not what the script last wrote, or are not stored."""
        if names := [name for name in self.restorer.overridden if name not in self._said]:
            self._said.update(names)
            listed = ", ".join(sorted(names)[:5]) + ", ..." * (len(names) > 5)
            self._send(m.Aside(text=f"The job goes on with {listed} as submitted this time, not as it had written."))
        if names := sorted(self.node.scope.withheld.copy() - self._said):
            self._said.update(names)
            listed = ", ".join(names[:5]) + ", ..." * (len(names) > 5)
            self._send(m.Aside(text=f"Not stored, since it may hold a secret: {listed}."))
        for folder in self.node.scope.datasets - self._said if self.node.writes.training_since else ():
            self._said.add(folder)
            self._send(
                m.Aside(
                    text=f"What the script's set-up put in {folder}/ is taken for a dataset that each node fetches for "
                    f"itself, and is not stored. To store it, give --sync {folder}."
                )
            )


def _unusable(error: OSError) -> str:
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return "has a full disk. Files are copied on it before they are stored, so enlarge it or use --exclude"
    return f"cannot use {error.filename} ({error.strerror})"
