"""Feeds events to the state machine and carries out its actions. It holds no policy, and needs no Ray."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import logging
import math
import time
import traceback
from collections.abc import Collection, Coroutine, Iterable, Iterator, Mapping
from typing import Any, Protocol

from autoscaler.demand import Demand
from elastic_agent import debug
from elastic_agent.control import actions, events, placement
from elastic_agent.control.state import RUNNING, Agent
from elastic_agent.driver.committer import Committer
from elastic_agent.driver.journal import Journal, JournalRecord
from elastic_agent.driver.server import Channel
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.errors import ElasticError
from elastic_agent.protocol.spec import Invitation
from elastic_agent.protocol.status import DriverStatus, JobStatus
from elastic_agent.telemetry import status as view
from elastic_agent.telemetry.collector import MetricsCollector
from elastic_agent.telemetry.progress_log import ProgressLog

_log = logging.getLogger(__name__)

_TICK = 0.05
_STACKS_WITHIN = 5.0
_NODE_POLL, _METER_EVERY = 0.5, 2.0
_PUBLISH_EVERY, _CONFIRM_EVERY = 0.1, 1.0


class Pool(Protocol):
    """Where workers run. They outlive the driver."""

    async def survey(self, demand: Demand) -> events.NodesSeen:
        """Renews the job's demand for nodes, and says which exist."""

    async def withdraw(self) -> None: ...

    async def run_agent(self, order: actions.StartAgent, invitation: Invitation) -> str:
        """Returns why the worker ended."""

    async def stop_agent(self, agent: int) -> None: ...

    async def adopt(self) -> Collection[int]:
        """Finds the workers that earlier drivers of this run started."""


class DriverLoop:
    def __init__(
        self,
        record: JournalRecord,
        journal: Journal,
        pool: Pool,
        identity: DriverStatus,
        earlier: Mapping[str, Iterable[Any]] | None = None,
    ) -> None:
        """A restarted driver has `earlier`, which its journal gives with the memory."""
        self._record, self._journal, self._pool, self._identity = record, journal, pool, identity
        self._driver_state, self._state, self._restarted = (
            record.driver_state,
            record.driver_state.state,
            earlier is not None,
        )
        self._channel = Channel(record.door, record.driver_state.exchanges, self._keep, self._hear, self._note_closed)
        self._committer = Committer(record.run, self._handle, record.bookmarks, earlier or {})
        self.job_log = self._committer.job_log
        self._progress_log = ProgressLog(self._state, self.job_log)
        self._collector = MetricsCollector(record.run, self._state, self.job_log)
        self._held: list[actions.Action] = []  # Until the journal has them.
        self._keeping: asyncio.Handle | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._stopping: set[asyncio.Task[None]] = set()
        self._decided = asyncio.Event()
        self._over = False
        self._stacks: dict[int, dict[int, str]] = {}  # By request and worker.
        self._broken: set[str] = set()

    async def run(self) -> JobStatus:
        """To cancel it is to kill the driver."""
        debug.send_to("driver", lambda line: self.job_log.add("output", line))
        try:
            if self._record.result:
                return self._record.result
            await self._begin()
            keeping_record = self._spawn(self._committer.keep_record(self.status, self._decided))
            await self._decided.wait()
            await asyncio.gather(*self._stopping, keeping_record, return_exceptions=True)
            async with self._committer.committing:  # Lets the last pruning finish.
                self._stop_duties()
            with self._telemetry():
                self._collector.tick()
                self._collector.survey()
            self._read_meter()
            await self._pool.withdraw()
            with self._telemetry():
                self._progress_log.show_progress()
            self._keep()
            self._record.result = await self._committer.store_result(self._view())
            self._keep()
            return self._record.result
        finally:
            self._over = True
            self._stop_duties()
            self._journal.close()

    @property
    def returned(self) -> str | None:
        return self._state.returned

    @property
    def _agents(self) -> dict[int, Agent]:
        return self._state.closing.agents if self._state.closing else self._state.agents

    def cancel(self) -> None:
        self._handle(events.CancelRequested())
        self._keep()

    def scale(self, fewest: int, most: int, sizes: tuple[int, ...] = ()) -> None:
        self._handle(events.ScaleRequested(fewest, most, sizes))
        self._keep()

    async def stacks(self) -> str:
        """Of each running script. Workers that stand at the same place share a paragraph."""
        asked = {agent.id: str(agent) for agent in self._state.in_phase(*RUNNING)}
        answers = self._stacks[request := time.monotonic_ns()] = {}
        self._handle(events.StacksRequested(request))
        deadline = time.monotonic() + _STACKS_WITHIN
        while asked.keys() - answers.keys() and time.monotonic() < deadline:
            await asyncio.sleep(_TICK)
        del self._stacks[request]
        alike: dict[str, list[str]] = {}
        for number, name in asked.items():
            alike.setdefault(answers.get(number) or "It did not answer.", []).append(name)
        paragraphs = [f"=== {', '.join(names)}\n{text}" for text, names in alike.items()]
        return "\n\n".join(paragraphs) or "No script is running."

    def status(self) -> JobStatus:
        """Shows the job as ended only once its workers are gone and its record is stored."""
        status = self._record.result or self._view()
        if status.ended and not self._record.result:
            reason = "Storing the job's last files." if self._state.closing else "Releasing the workers."
            return status.model_copy(update={"state": "stopping", "reason": reason})
        return status

    async def _begin(self) -> None:
        try:
            if self._restarted:
                self._hold(self._driver_state.resume(time.monotonic()))
                for stray in set(await self._pool.adopt()) - self._agents.keys():
                    self._held.append(actions.ReleaseAgent(stray))
            await self._channel.open()
        except Exception as error:
            self._crash(error)
        for duty in (
            self._tick(),
            self._poll_nodes(),
            self._confirm(),
            self._narrate(),
            *self._committer.background_tasks(),
        ):
            self._spawn(duty)
        self._keep()

    def _stop_duties(self) -> None:
        self._channel.close()
        for task in self._tasks:
            task.cancel()

    def _view(self) -> JobStatus:
        known: dict[str, object] = {
            "driver": self._identity,
            "storage": self._record.run.storage,
            "updated": time.time(),
        }
        with self._telemetry():
            known |= self._collector.figures()
        return view.status(self._state, time.monotonic()).model_copy(update=known)

    @contextlib.contextmanager
    def _telemetry(self) -> Iterator[None]:
        """What only watches the job must never stop it."""
        try:
            yield
        except Exception as error:
            if (place := traceback.format_tb(error.__traceback__)[-1]) not in self._broken:
                self._broken.add(place)
                trace = "".join(traceback.format_exception(error)).rstrip()
                self.job_log.add("warning", f"The job's figures may be incomplete. Training goes on.\n{trace}")

    def _read_meter(self) -> events.SpendSeen:
        with self._telemetry():
            return self._collector.read_meter()
        return events.SpendSeen(None, problem="the cost meter has failed")

    async def _narrate(self) -> None:
        while True:
            await asyncio.sleep(0.5)
            with self._telemetry():
                self._progress_log.look()

    def _hear(self, sender: int, number: int, message: m.Message) -> None:
        if not self._driver_state.is_new(sender, number, message):
            return
        if isinstance(message, m.Output):
            worker = self._agents[sender].worker
            for line in message.lines:
                self.job_log.add("output", line, sender, worker.rank, worker.generation)
        elif isinstance(message, m.Stacks) and message.request in self._stacks:
            self._stacks[message.request][sender] = message.text
        self._handle(events.Received(sender, message))
        with self._telemetry():
            self._collector.hear(sender, message)

    def _note_closed(self, agent: int) -> None:
        self._handle(events.AgentGone(agent, "its connection closed"))

    def _handle(self, event: events.Event) -> None:
        try:
            self._hold(self._driver_state.handle(event, time.monotonic()))
        except Exception as error:
            self._crash(error)

    def _hold(self, decided: list[actions.Action]) -> None:
        for action in decided:
            if isinstance(action, actions.Report):
                self.job_log.add_rows(action.rows)
            elif isinstance(action, actions.Record):
                self.job_log.add(action.topic, action.text, generation=self._state.mode.generation)
            else:
                self._held.append(action)
        if self._held or (self._state.over and not self._decided.is_set()):
            # Events that came together share one write.
            self._keeping = self._keeping or asyncio.get_running_loop().call_soon(self._keep)

    def _keep(self) -> None:
        if self._keeping:
            self._keeping.cancel()
        held, self._held, self._keeping = self._held, [], None
        if self._over:
            return
        try:
            self._journal.write(self._record, self.job_log)
        except Exception as error:
            self._journal.remove()
            self.job_log.publish()
            self._crash(error)
            held, self._held = held + self._held, []
        for action in held:
            self._act(action)
        if self._state.over:
            self._decided.set()

    def _act(self, action: actions.Action) -> None:
        debug.set_context(generation=self._state.mode.generation, rank=None)
        if not isinstance(action, actions.Send):
            _log.debug("action %s", type(action).__name__)
        match action:
            case actions.StartAgent() if action.agent in self._state.agents:
                self._spawn(self._run_agent(action, self._channel.invite(action.agent, max(1, int(action.cpus)))))
            case actions.ReleaseAgent():
                self._channel.drop(action.agent)
                stopping = self._spawn(self._pool.stop_agent(action.agent))
                self._stopping.add(stopping)
                stopping.add_done_callback(self._stopping.discard)
            case actions.Send():
                debug.log_message(_log, f"to agents {action.agents}", action.message)
                self._channel.send(action)
            case actions.Commit() | actions.CommitVersion():
                self._committer.orders.put_nowait(action)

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
        trace = "The driver failed.\n" + "".join(traceback.format_exception(error))
        self._hold(self._driver_state.give_up(str(error) if isinstance(error, ElasticError) else trace))

    async def _run_agent(self, order: actions.StartAgent, invitation: Invitation) -> None:
        self._handle(events.AgentGone(order.agent, await self._pool.run_agent(order, invitation)))

    async def _tick(self) -> None:
        while True:
            self._handle(events.Tick())
            with self._telemetry():
                self._collector.tick()
            await asyncio.sleep(_TICK)

    async def _confirm(self) -> None:
        confirmed_at = 0.0
        while True:
            began = time.monotonic()
            if began - confirmed_at > _CONFIRM_EVERY:
                self._keep()
                self._channel.confirm(self._driver_state.exchanges)
                confirmed_at = began
            elif self.job_log.has_news:
                self._keep()
            await asyncio.sleep(min(_CONFIRM_EVERY, _PUBLISH_EVERY + 20 * (time.monotonic() - began)))

    async def _poll_nodes(self) -> None:
        if not self._state.surveyed:
            await self._committer.read_versions()  # First, since no script may start without its files.
            self._handle(self._read_meter())  # A job whose budget is used up must ask for no node.
        read_at = -math.inf
        while not self._state.outcome:
            demand = dataclasses.replace(placement.demand(self._state, time.monotonic()), since=self._record.began)
            self._handle(await self._pool.survey(demand))
            with self._telemetry():
                self._collector.survey()
            if time.monotonic() - read_at >= _METER_EVERY:
                read_at = time.monotonic()
                self._handle(self._read_meter())
            await asyncio.sleep(_NODE_POLL)
