"""Feeds events to the state machine and carries out its actions. It holds no policy, and needs no Ray."""

from __future__ import annotations

import asyncio
import time
import traceback
from collections.abc import Coroutine
from typing import Any, Protocol

from autoscaler.demand import Demand
from elastic_agent.cluster.channel import Channel, Invitation
from elastic_agent.cluster.recorder import Recorder
from elastic_agent.control import actions, events, machine, placement, view
from elastic_agent.control.state import State
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.errors import ElasticError
from elastic_agent.protocol.spec import Run
from elastic_agent.protocol.status import DriverStatus, JobStatus

_TICK = 0.05
_NODE_POLL = 0.5


class Pool(Protocol):
    """Where workers run."""

    async def survey(self, demand: Demand) -> events.NodesSeen:
        """Renews the job's demand for nodes, and says which exist."""

    async def withdraw(self) -> None: ...

    async def run_worker(self, order: actions.StartWorker, invitation: Invitation) -> str:
        """Returns why the worker ended."""

    async def stop_worker(self, worker: int) -> None: ...


class DriverLoop:
    def __init__(self, run: Run, pool: Pool, host: str, identity: DriverStatus) -> None:
        self._run, self._pool, self._identity = run, pool, identity
        self._state = State(run.spec, run.number)
        self._channel = Channel(host, self._handle)
        self._recorder = Recorder(run, self._handle)
        self.journal = self._recorder.journal
        self._tasks: set[asyncio.Task[None]] = set()
        self._stopping: set[asyncio.Task[None]] = set()
        self._decided = asyncio.Event()
        self._result: JobStatus | None = None
        self._shown_step = 0

    async def run(self) -> JobStatus:
        await self._channel.open()
        for duty in (self._tick(), self._poll_nodes(), self._narrate(), *self._recorder.duties()):
            self._spawn(duty)
        keeping_record = self._spawn(self._recorder.keep_record(self.status, self._decided))
        await self._decided.wait()
        self._channel.close()
        await asyncio.gather(*self._stopping, keeping_record, return_exceptions=True)
        async with self._recorder.committing:  # Lets the last pruning finish.
            for task in self._tasks:
                task.cancel()
        await self._pool.withdraw()
        self._show_progress()
        self._result = await self._recorder.store_result(self._view())
        return self._result

    def cancel(self) -> None:
        self._handle(events.CancelRequested())

    def scale(self, fewest: int, most: int, sizes: tuple[int, ...] = ()) -> None:
        self._handle(events.ScaleRequested(fewest, most, sizes))

    def status(self) -> JobStatus:
        """Shows the job as ended only once its workers are gone and its record is stored."""
        status = self._result or self._view()
        if status.ended and not self._result:
            return status.model_copy(update={"state": "stopping", "reason": "Releasing the workers."})
        return status

    def _view(self) -> JobStatus:
        known = {"driver": self._identity, "storage": self._run.storage, "updated": time.time()}
        return view.status(self._state, time.monotonic()).model_copy(update=known)

    def _handle(self, event: events.Event) -> None:
        if isinstance(event, events.Received) and (worker := self._state.workers.get(event.worker)):
            if isinstance(event.message, m.Output):
                for line in event.message.lines:
                    self.journal.add("output", line, worker.id, worker.script.rank, worker.script.generation)
            elif isinstance(event.message, m.FilesStored):
                self.journal.add_outputs(event.message.keys)
        try:
            for action in machine.decide(self._state, event, time.monotonic()):
                self._act(action)
        except Exception as error:
            self._crash(error)
        if self._state.outcome:
            self._decided.set()

    def _act(self, action: actions.Action) -> None:
        match action:
            case actions.StartWorker():
                self._spawn(self._run_worker(action, self._channel.invite(action.worker, max(1, int(action.cpus)))))
            case actions.ReleaseWorker():
                self._channel.drop(action.worker)
                stopping = self._spawn(self._pool.stop_worker(action.worker))
                self._stopping.add(stopping)
                stopping.add_done_callback(self._stopping.discard)
            case actions.Send():
                self._channel.send(action.workers, action.message)
            case actions.Commit() | actions.CommitVersion():
                self._recorder.orders.put_nowait(action)
            case actions.Report():
                self.journal.add_rows(action.rows)
            case actions.Record():
                self.journal.add(action.topic, action.text, generation=self._state.generations.number)

    def _spawn(self, duty: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        def done(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and (error := task.exception()):
                self._crash(error)

        task = asyncio.create_task(duty)
        self._tasks.add(task)
        task.add_done_callback(done)
        return task

    def _crash(self, error: BaseException) -> None:
        """A driver that limped on could hold its workers for ever."""
        if not self._state.outcome:
            trace = "The driver failed.\n" + "".join(traceback.format_exception(error))
            self._state.outcome = "failed", str(error) if isinstance(error, ElasticError) else trace
        while self._state.workers:
            self._act(actions.ReleaseWorker(self._state.workers.popitem()[0]))
        self._state.generations.roster.clear()
        self._decided.set()

    async def _run_worker(self, order: actions.StartWorker, invitation: Invitation) -> None:
        self._handle(events.WorkerGone(order.worker, await self._pool.run_worker(order, invitation)))

    async def _tick(self) -> None:
        while True:
            self._handle(events.Tick())
            await asyncio.sleep(_TICK)

    async def _poll_nodes(self) -> None:
        await self._recorder.read_versions()  # First, since no script may start without its files.
        while True:
            self._handle(await self._pool.survey(placement.demand(self._state, time.monotonic())))
            await asyncio.sleep(_NODE_POLL)

    async def _narrate(self) -> None:
        began, shown_at, shown_reason = time.monotonic(), 0.0, None
        while True:
            await asyncio.sleep(0.5)
            status, now = self._view(), time.monotonic()
            reason = status.reason if status.state in ("starting", "waiting") else self._state.grant.news
            if reason and reason != shown_reason:
                self.journal.add("info", reason)
            shown_reason = reason
            if now - shown_at >= min(30, max(1, (now - began) / 10)):  # Often at first, rarely overnight.
                shown_at = now
                self._show_progress()

    def _show_progress(self) -> None:
        state = self._state
        if state.step != self._shown_step and (state.reference or state.step):
            self._shown_step = state.step
            self.journal.add(
                "progress",
                m.Progress(step=state.step, metrics=state.metrics).describe(state.total_steps),
            )
