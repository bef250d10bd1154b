"""The driver actor: one per job, on the head. Ray restarts it if it dies, and it goes on from its journal."""

from __future__ import annotations

import asyncio
import contextlib
import os
import tempfile
from collections.abc import AsyncIterator, Iterable, Mapping
from pathlib import Path
from typing import Any

import ray

from autoscaler import ray_private
from autoscaler.node_types import read_node_types
from elastic_agent import debug
from elastic_agent.agent.payload import PART_BYTES, Payload, returned_name
from elastic_agent.driver.journal import Journal, JournalRecord
from elastic_agent.driver.loop import DriverLoop
from elastic_agent.driver.ray_pool import RayPool
from elastic_agent.driver.requirements import Requirements
from elastic_agent.driver.tenancy import Tenancy
from elastic_agent.filesync import transfer
from elastic_agent.jobstore import download, runs, stored_code
from elastic_agent.protocol.errors import ElasticError, StorageError
from elastic_agent.protocol.messages import Row
from elastic_agent.protocol.spec import Submission
from elastic_agent.protocol.status import DriverStatus, JobStatus, LogEntry
from elastic_agent.storage import job_storage, run_storage
from elastic_agent.storage.environment import adopt_aws_settings, default_storage
from elastic_agent.storage.locations import on_own_disk
from elastic_agent.telemetry import prometheus

# Time for a reader to collect the result.
_LINGER = 60.0
_START_TIMEOUT = 60.0


class Driver:
    def __init__(self, submission: Submission, has_payload: bool) -> None:
        """Ray keeps these arguments for a restart, so the journal holds no secret of the user's."""
        context = ray.get_runtime_context()
        self._tenancy = Tenancy(submission, context.gcs_address)
        adopt_aws_settings(submission.env)
        debug.configure(submission.env)
        self._submission, self._actor = submission, context.current_actor
        self._identity = DriverStatus(pid=os.getpid(), node=context.get_node_id())
        self._journal = Journal(ray_private.session_folder() / f"driver-{context.get_actor_id()}")
        self._payload: asyncio.Future[Payload] = asyncio.Future()
        self._loop: DriverLoop | None = None
        self._readers = 0
        self._requirements = Requirements(submission, Path.cwd())
        if not has_payload:
            self._payload.set_result({})
        if found := self._journal.read():
            self._drive(*found)
        else:  # The client may die before it calls `start`, or this may be a restart whose journal is lost.
            self._ending = self._end_in(_START_TIMEOUT / (4 if context.was_current_actor_reconstructed else 1))

    async def start(self, payload: Payload) -> str | None:
        """Returns why the job cannot start, if it cannot. A restarted driver only takes the payload."""
        if not self._payload.done():
            self._payload.set_result(payload)
        if self._loop:
            return None
        self._ending.cancel()
        try:
            return await self._start(payload)
        finally:
            if not self._loop:
                self._ending = self._end_in(_START_TIMEOUT / 4)

    async def forget(self) -> None:
        """Removes the journal, once the job has ended and its client has read the result."""
        self._journal.remove()

    async def _start(self, payload: Payload) -> str | None:
        submission, spec = self._submission, self._submission.spec
        location, changes = spec.storage or default_storage(), []
        if not location.startswith("s3://"):
            location = str(Path(location).expanduser())
            if read_node_types().other_machines and on_own_disk(Path(location)):
                return (
                    f"{location} is on the head's own disk, which workers cannot see. Use --storage s3://BUCKET/PREFIX."
                )
        try:
            await asyncio.to_thread(self._tenancy.check, location)
            storage = await asyncio.to_thread(job_storage, location, spec.name)
            run = await asyncio.to_thread(runs.claim_run, storage, spec, location)
            before = await asyncio.to_thread(runs.read_run_status, storage, run.number - 1)
            if not payload:  # A function's arguments may be huge, and its code is in the program that submits it.
                changes = await asyncio.to_thread(stored_code.store, run_storage(run), run, submission, Path.cwd())
            await asyncio.to_thread(self._tenancy.begin, location)
            packages = await asyncio.to_thread(self._requirements.packages, storage)
        except StorageError as error:
            return f"The driver {error}. Check that it exists and that the head may use it, or give another --storage."
        except ElasticError as error:
            return str(error)
        record = JournalRecord.first(run, ray.util.get_node_ip_address(), before)
        record.driver_state.state.packages = packages
        loop = self._drive(record)
        for warning in self._requirements.warnings:
            loop.job_log.add("warning", warning)
        for sentence in changes:
            loop.job_log.add("resume", sentence)
        self._tenancy.announce(loop.job_log)
        return None

    async def poll(self, after: int) -> tuple[JobStatus, list[LogEntry]] | None:
        """The status and the log entries after that number, or None until the job has started."""
        return (self._loop.status(), self._loop.job_log.after(after)) if self._loop else None

    async def rows(self, after: int) -> tuple[list[Row], int]:
        assert self._loop
        return self._loop.job_log.rows_after(after)

    async def returned_checksum(self) -> str | None:
        """The checksum of the file that holds what the job's function returned."""
        assert self._loop
        return self._loop.returned

    async def read_returned(self) -> AsyncIterator[bytes]:
        assert self._loop and self._loop.returned
        self._readers += 1
        with tempfile.TemporaryDirectory() as scratch:
            files = await asyncio.to_thread(next, download.newest_files(self._storage, print))
            returned = {"returned": files[returned_name(self._loop.returned)]}
            await asyncio.to_thread(transfer.download, self._storage, returned, Path(scratch))
            with Path(scratch, "returned").open("rb") as file:
                while part := file.read(PART_BYTES):
                    yield part

    async def scale(self, fewest: int, most: int, sizes: tuple[int, ...]) -> None:
        if self._loop:
            self._loop.scale(fewest, most, sizes)

    async def stacks(self) -> str:
        return await self._loop.stacks() if self._loop else "No script is running."

    async def cancel(self) -> None:
        if self._loop:
            self._loop.cancel()

    def _end_in(self, seconds: float) -> asyncio.TimerHandle:
        return asyncio.get_running_loop().call_later(seconds, ray.kill, self._actor)

    def _drive(self, record: JournalRecord, earlier: Mapping[str, Iterable[Any]] | None = None) -> DriverLoop:
        self._storage = run_storage(record.run)
        pool = RayPool(record.run, self._submission.env | self._requirements.logins, self._payload)
        self._loop = DriverLoop(
            record, self._journal, pool, self._identity, earlier, self._submission.notify, self._tenancy
        )
        self._running = asyncio.create_task(self._run(self._loop))
        return self._loop

    async def _run(self, loop: DriverLoop) -> None:
        with contextlib.ExitStack() as stack:
            stack.callback(ray.kill, self._actor)
            stack.callback(self._journal.remove)
            stack.callback(asyncio.create_task(prometheus.keep_exporting(loop.status)).cancel)
            await loop.run()
            await asyncio.sleep(_LINGER)
            while self._readers:  # A client that reads the returned value owns this actor, and ends it itself.
                await asyncio.sleep(_LINGER)
