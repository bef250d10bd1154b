"""Does the driver's work in storage: renews its lease, commits and prunes checkpoints, and stores the job's status."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Callable, Coroutine, Iterable, Mapping
from typing import Any

from elastic_agent.checkpoint import catalog, keeping
from elastic_agent.control import actions, events
from elastic_agent.filesync.catalog import Catalog
from elastic_agent.jobstore import gc, run_changes, runs, stored_code
from elastic_agent.jobstore.lease import LeasedStorage, LeaseLost
from elastic_agent.protocol.errors import DamagedCheckpoint, ElasticError, StorageError
from elastic_agent.protocol.spec import Run
from elastic_agent.protocol.status import JobStatus
from elastic_agent.storage import run_storage
from elastic_agent.telemetry.job_log import JobLog, TelemetryState

_RETRY = 1.0
# Added to the job's storage timeout, this is longer than any live write stays unfinished or unlisted.
_SWEEP_EVERY = 24 * 3600.0


class Committer:
    def __init__(
        self,
        run: Run,
        handle: Callable[[events.Event], None],
        marks: TelemetryState,
        earlier: Mapping[str, Iterable[Any]],
    ) -> None:
        self._run, self._handle = run, handle
        self.storage = LeasedStorage(run_storage(run), run.number, run.id)
        self._files = Catalog(self.storage, run.number)
        self.job_log = JobLog(self.storage, run, marks, earlier)
        self.orders: asyncio.Queue[actions.StorageAction] = asyncio.Queue()
        self.committing = asyncio.Lock()
        self.result_unstored = False
        self._has_saved = False

    def background_tasks(self) -> list[Coroutine[Any, Any, None]]:
        """These coroutines run until they are cancelled. An ElasticError from one of them ends the job."""
        return [self._commit(), self._renew(), self._sweep_now_and_then()]

    async def read_versions(self) -> None:
        for sentence in run_changes.of_start(self._run):
            self.job_log.add("resume", sentence)
        while True:
            try:
                return self._handle(await asyncio.to_thread(self._read_versions))
            except StorageError as error:
                self._handle(events.CommitFailed(f"the driver {error}"))
            await asyncio.sleep(_RETRY)

    async def keep_record(self, status: Callable[[], JobStatus], until: asyncio.Event) -> None:
        while not until.is_set():
            # Checkpoints report storage trouble, and the next round makes up for this one.
            with contextlib.suppress(StorageError):
                await self.job_log.store(status())
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(until.wait(), runs.STATUS_PERIOD)

    async def store_result(self, result: JobStatus) -> JobStatus:
        # Success is worth waiting for, since other commands go by the stored status.
        deadline = time.monotonic() + (self._run.spec.storage_timeout if result.state == "succeeded" else 0)
        while True:
            try:
                # The sweep comes first, since the next run may begin as soon as the result is stored.
                await asyncio.to_thread(self.storage.confirm)
                await self._sweep(None)
                self.job_log.publish()
                await self.job_log.store(result)
                return result
            except LeaseLost as error:
                result = result.model_copy(update={"state": "failed", "reason": str(error)})
                with contextlib.suppress(StorageError):
                    await asyncio.to_thread(runs.write_status, self.storage, self._run, result)
                return result
            except StorageError as error:
                self.result_unstored = time.monotonic() >= deadline
                if not self.result_unstored:
                    await asyncio.sleep(_RETRY)
                elif result.state == "succeeded":
                    return result.model_copy(update={"state": "failed", "reason": f"The driver {error}."})
                else:
                    return result

    async def _renew(self) -> None:
        """Renews the lease separately from the status, so that a slow log does not look like a dead driver."""
        while True:
            # An outage loses no lease: only another run's claim does.
            with contextlib.suppress(StorageError):
                await asyncio.to_thread(self.storage.renew)
            await asyncio.sleep(runs.STATUS_PERIOD)

    async def _sweep_now_and_then(self) -> None:
        left: gc.Orphans = set()
        while True:
            await asyncio.sleep(_SWEEP_EVERY + self._run.spec.storage_timeout)
            left = await self._sweep(left)

    async def _sweep(self, seen_before: gc.Orphans | None) -> gc.Orphans:
        try:
            if self._has_saved and seen_before is None:
                await asyncio.to_thread(keeping.prune, self.storage, self._run.spec.keep)
            return await asyncio.to_thread(runs.sweep, self.storage, self._run.number, seen_before)
        except StorageError as error:
            self.job_log.add("warning", f"What lost workers left in storage may stay there: the driver {error}.")
            return seen_before or set()

    async def _commit(self) -> None:
        while True:
            order = await self.orders.get()
            while not await self._try_commit(order):
                await asyncio.sleep(_RETRY)

    async def _try_commit(self, order: actions.StorageAction) -> bool:
        async with self.committing:
            try:
                await self.job_log.store_metrics()  # A resume from this checkpoint will not log those steps again.
                done = await asyncio.to_thread(self._store, order)
            except StorageError as error:
                self._handle(events.CommitFailed(f"the driver {error}"))
                return False
            self._handle(done)
            if isinstance(order, actions.ListCheckpoints | actions.StoreLock):
                return True
            try:
                if isinstance(order, actions.Commit):
                    # Waiting orders list their files from checkpoints that were the newest when they were made.
                    keep, self._has_saved = self._run.spec.keep + self.orders.qsize(), True
                    await asyncio.to_thread(keeping.prune, self.storage, keep, [order.tree.checkpoint])
                if isinstance(order, actions.CommitVersion) or not order.tree.empty:
                    await asyncio.to_thread(self._files.prune, order.tree)
            except StorageError as error:
                self.job_log.add("warning", f"Old checkpoints stay until the next save: the driver {error}.")
            return True

    def _store(self, order: actions.StorageAction) -> events.Event:
        if isinstance(order, actions.StoreLock):
            stored_code.store_lock(self.storage, order.lock)
            return events.LockStored()
        if isinstance(order, actions.ListCheckpoints):
            return events.CheckpointsListed(tuple(catalog.committed(self.storage)))
        try:
            if isinstance(order, actions.CommitVersion):
                self._files.commit(order.version, order.tree)
                return events.VersionCommitted(order)
            has_files = self._files.commit_with(order.manifest.checkpoint, order.tree)
        except DamagedCheckpoint as error:
            raise ElasticError(f"The list of the job's files cannot be read: {error}. Submit the job again.") from error
        catalog.commit(self.storage, order.manifest)
        return events.Committed(order.manifest.checkpoint, order.tree, has_files)

    def _read_versions(self) -> events.VersionsRead:
        versions, damage = self._files.versions()
        checkpoints, infos = catalog.committed(self.storage), [version.info for version in versions]
        return events.VersionsRead(infos, damage, next(iter(checkpoints), None), tuple(checkpoints[1:]))
