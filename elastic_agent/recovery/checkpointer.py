"""Writes this rank's shards and reads checkpoints. Storage errors are retried until the driver gives up on the job."""

from __future__ import annotations

import contextlib
import os
import threading
import time
import traceback
from collections.abc import Callable, Collection
from typing import Protocol, TypeVar, cast

import torch

from elastic_agent import oom, retries, waits
from elastic_agent.checkpoint import frozen, shards
from elastic_agent.checkpoint.lending import Lender
from elastic_agent.checkpoint.shards import Snapshot, Superseded
from elastic_agent.checkpoint.staging import Staging
from elastic_agent.checkpoint.tree import FlatState
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.errors import ElasticError, StorageError
from elastic_agent.protocol.manifest import Best, CheckpointId, Marks
from elastic_agent.protocol.spec import ScriptSetup
from elastic_agent.recovery import files
from elastic_agent.recovery.lent_snapshot import DeferredChecks, LentSnapshot, Unsound
from elastic_agent.storage import Storage, run_storage

T = TypeVar("T")


class CheckpointClient(Protocol):
    """The worker's connection to its agent: an `AgentClient` in place, and a `RestartClient` in restart mode."""

    setup: ScriptSetup
    save_order: m.Save | None

    def send(self, message: m.Message) -> None: ...

    def capture_files(self, checkpoint: CheckpointId) -> None: ...


class Checkpointer:
    def __init__(self, client: CheckpointClient) -> None:
        self._client = client
        self._storage = run_storage(client.setup.run)
        self._upload: threading.Thread | None = None
        self._superseded = threading.Event()
        self.served = 0  # The last request for which this rank has taken a snapshot.
        self.loaded: CheckpointId | None = None  # The last checkpoint that this process has read.
        self.best: Callable[[], Best | None] = lambda: None  # Gives the best value of the state that is being saved.
        self.loop_ends: Callable[[], tuple[CheckpointId, ...]] = tuple
        self.lender = Lender()
        self._staging, self._saving_aside = Staging(), threading.Lock()
        self._frozen = frozen.FrozenStore(self._storage)

    def snapshot(self, state: FlatState, rank: int, world_size: int, rank_0_only: Collection[int] = ()) -> Snapshot:
        """All snapshots share one staging area, which bounds the memory. Each ends the upload of the one before."""
        # A save during a call races a notice's deadline, so it is allowed to finish.
        with waits.declared("waiting"), self._saving_aside:
            pass
        self.lender.recall()
        return shards.take_snapshot(state, rank, world_size, self._staging, rank_0_only, self._frozen.leave_out)

    def reserve(self, size: int, device: torch.device) -> None:
        """Touches and pins memory in the background for a share of about `size` bytes, so that no save has to."""

        def prepare() -> None:
            with contextlib.suppress(OSError, RuntimeError):  # A save will meet any real error itself.
                self._staging.reserve(min(size, frozen.room()), device)

        threading.Thread(target=prepare).start()

    def may_defer(self, request: int) -> bool:
        """Whether the snapshot for this request may be copied and checked after the boundary."""
        order = self._client.save_order
        return bool(order and order.request == request and not (order.halt or order.at_boundary))

    def is_milestone(self, step: int) -> bool:
        every = self._client.setup.run.spec.keep_every
        return bool(every and step and step % every == 0)

    def warn(self, text: str) -> None:
        self._client.send(m.Warn(text=text))

    def open_order(self) -> m.Save | None:
        """Returns the driver's request for a checkpoint, unless the last upload is still under way."""
        order = self._client.save_order
        busy = self._upload is not None and self._upload.is_alive()
        if not order or order.request <= self.served or busy:
            return None
        files.flush()  # The first of a node's ranks to pass the boundary copies the files of all of them.
        return order

    def save_in_background(self, checkpoint: CheckpointId, request: int, snapshot: Snapshot) -> None:
        self._client.capture_files(checkpoint)
        self._start_upload(checkpoint, request, self._marks(checkpoint), lambda: snapshot)
        # A framework's checkpoint cannot be taken again, so no step may change the rows that have no copy.
        if checkpoint.serial and not all(each.stored for each in snapshot.unstaged):
            self.wait_for_upload()

    def lend_and_save(
        self, checkpoint: CheckpointId, request: int, state: FlatState, place: tuple[int, int], checks: DeferredChecks
    ) -> None:
        """Copies, checks and uploads the share in the background. `place` is the rank and the world size."""
        self._client.capture_files(checkpoint)
        marks, lent = self._marks(checkpoint), LentSnapshot(state, *place, self.lender, checks)
        self._start_upload(checkpoint, request, marks, lambda: lent.take(self._staging, self._frozen.leave_out))
        if not self.lender.lends:
            self.lender.recall()

    def _start_upload(self, checkpoint: CheckpointId, request: int, marks: Marks, take: Callable[[], Snapshot]) -> None:
        # A framework's adapter may wait for this very checkpoint, so it cannot be dropped.
        droppable = (Unsound,) if checkpoint.serial else (Unsound, frozen.Changed)

        def upload() -> None:
            try:
                if saved := self._persist(self._writer(checkpoint, request, marks, take()), self._superseded):
                    self._client.send(saved)
            except Superseded:
                pass
            except droppable as error:
                self._client.send(m.SaveDropped(request=request, reason=str(error)))
            except Exception as error:
                if threading.main_thread().is_alive():  # An upload also breaks off when Python shuts down.
                    self._fail(error)

        self.served = max(self.served, request)
        self._upload = threading.Thread(target=upload, daemon=True)
        self._upload.start()

    def save_aside(self, checkpoint: CheckpointId, request: int, snapshot: Snapshot, too_late: threading.Event) -> None:
        """Saves during a call of the script's. The request stays open, in case a step boundary comes first."""
        with self._saving_aside, contextlib.suppress(frozen.Changed):
            if saved := self._persist(self._writer(checkpoint, request, self._marks(checkpoint), snapshot), too_late):
                self._client.send(saved)

    @waits.declared("waiting")
    def save_final(self, checkpoint: CheckpointId, snapshot: Snapshot) -> m.ShardSaved | None:
        self._superseded.set()
        self.wait_for_upload()
        self._client.capture_files(checkpoint)
        return self._persist(self._writer(checkpoint, 0, self._marks(checkpoint), snapshot), threading.Event())

    @waits.declared("waiting")
    def wait_for_upload(self) -> None:
        if self._upload:
            self._upload.join()

    def retrying(self, read: Callable[[Storage], T]) -> T:
        return cast(T, self._persist(lambda: read(self._storage), threading.Event()))

    def _fail(self, error: Exception) -> None:
        """Ends the worker as if its script had raised the error. The training thread may be waiting for the commit."""
        try:
            traceback.print_exception(error)
            refused = isinstance(error, ElasticError)
            self._client.send(m.Refused(reason=str(error)) if refused else oom.failing(error, None))
        finally:
            os._exit(1)

    def _marks(self, checkpoint: CheckpointId) -> Marks:
        """Call it at the boundary, since training goes on while the shard is written."""
        milestone = checkpoint.call is None and self.is_milestone(checkpoint.step)
        return Marks(time=time.time(), milestone=milestone, best=self.best(), loop_ends=self.loop_ends())

    def _writer(
        self, checkpoint: CheckpointId, request: int, marks: Marks, snapshot: Snapshot
    ) -> Callable[[], m.ShardSaved]:
        return lambda: m.ShardSaved(
            checkpoint=checkpoint,
            request=request,
            rank=snapshot.rank,
            world_size=snapshot.world_size,
            shard=self._frozen.write(checkpoint, snapshot),
            layout_digest=snapshot.layout.digest,
            layout=snapshot.layout if snapshot.rank == 0 else None,
            pause=snapshot.seconds,
            marks=marks,
            fingerprint=snapshot.fingerprint,
        )

    @waits.declared("waiting")
    def _persist(self, action: Callable[[], T], give_up: threading.Event) -> T | None:
        """Returns None if `give_up` is set, or if a newer snapshot has replaced the one being written."""

        def pause(seconds: float) -> None:
            if give_up.wait(seconds):
                raise Superseded

        def report(error: StorageError) -> None:
            self._client.send(m.StorageFailed(reason=str(error)))

        with contextlib.suppress(Superseded):
            return retries.retry(action, StorageError, report, sleep=pause)
        return None
