"""The driver's event loop. It feeds events to the state machine and carries out its actions, with no policy and no Ray.

A dead node first shows here, in one of two ways:

- Its agent's connection closes, or Ray reports the actor's end. Either becomes an `AgentGone` event.
- It goes silent. Its `Beat` messages stop, and the first `Tick` after the heartbeat timeout drops it in the same way.

`_handle` gives the event to the state machine, which releases the agent and calls `on_loss` of the job's mode (see
control/inplace/mode.py). The actions that come back, such as sending each survivor its next generation, are held until
the journal has them, so that a restarted driver knows all that the agents were told. Then `_act` carries them out.
"""

from __future__ import annotations

import asyncio
import dataclasses
import logging
import math
import time
import traceback
from collections.abc import Collection, Coroutine, Iterable, Mapping
from typing import Any, Protocol

from autoscaler.demand import Demand
from elastic_agent import debug
from elastic_agent.control import actions, events, placement
from elastic_agent.control.state import RUNNING, Agent
from elastic_agent.driver.committer import Committer
from elastic_agent.driver.journal import Journal, JournalRecord
from elastic_agent.driver.notifier import Notifier
from elastic_agent.driver.server import Channel
from elastic_agent.driver.tenancy import Tenancy
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.errors import ElasticError
from elastic_agent.protocol.spec import Invitation
from elastic_agent.protocol.status import DriverStatus, JobStatus
from elastic_agent.telemetry.collector import MetricsCollector

_log = logging.getLogger(__name__)

_TICK = 0.05
_STACKS_WITHIN = 5.0
_NODE_POLL, _METER_EVERY, _PROGRESS_EVERY = 0.5, 2.0, 0.5
_PUBLISH_EVERY, _CONFIRM_EVERY = 0.1, 1.0


class Pool(Protocol):
    """Where agents run. They outlive the driver."""

    async def survey(self, demand: Demand) -> events.NodesSeen:
        """Renews the job's demand for nodes, and says which exist."""

    async def withdraw(self) -> None: ...

    async def run_agent(self, order: actions.StartAgent, invitation: Invitation) -> str:
        """Returns why the agent ended."""

    async def stop_agent(self, agent: int) -> None: ...

    async def adopt(self) -> Collection[int]:
        """Finds the agents that earlier drivers of this run started."""


class DriverLoop:
    def __init__(
        self,
        record: JournalRecord,
        journal: Journal,
        pool: Pool,
        identity: DriverStatus,
        earlier: Mapping[str, Iterable[Any]] | None = None,
        notify: str | None = None,
        tenancy: Tenancy | None = None,
    ) -> None:
        """A restarted driver is given `earlier`, the log entries and metrics that its journal held."""
        self._record, self._journal, self._pool, self._identity = record, journal, pool, identity
        self._driver_state, self._state = record.driver_state, record.driver_state.state
        self._restarted = earlier is not None
        self._tenancy = tenancy
        self._channel = Channel(
            record.address, self._driver_state.exchanges, self._flush, self._hear, self._note_closed
        )
        self._committer = Committer(record.run, self._handle, record.telemetry, earlier or {})
        self.job_log = self._committer.job_log
        self._collector = MetricsCollector(record.run, self._state, self.job_log)
        self._notifier = Notifier(notify, record.posts, self._state, self.job_log, self._flush) if notify else None
        self._held: list[actions.Action] = []  # These wait until the journal has them.
        self._flushing: asyncio.Handle | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._stopping: set[asyncio.Task[None]] = set()
        self._decided = asyncio.Event()  # Set once the state machine has ended the job.
        self._over = False
        self._stacks: dict[int, dict[int, str]] = {}  # By request and agent.

    # Where events come from.

    def _note_closed(self, agent: int) -> None:
        self._handle(events.AgentGone(agent, "its connection closed"))

    async def _run_agent(self, order: actions.StartAgent, invitation: Invitation) -> None:
        self._handle(events.AgentGone(order.agent, await self._pool.run_agent(order, invitation)))

    async def _tick(self) -> None:
        while True:
            self._handle(events.Tick())
            self._collector.tick()
            await asyncio.sleep(_TICK)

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
        self._collector.hear(sender, message)

    async def _poll_nodes(self) -> None:
        if not self._state.surveyed:
            await self._committer.read_versions()  # First, since no worker may start without its files.
            self._handle(self._collector.read_meter())  # A job whose budget is used up must ask for no node.
        read_at = -math.inf
        while not self._state.outcome:
            demand = dataclasses.replace(placement.demand(self._state, time.monotonic()), since=self._record.began)
            self._handle(await self._pool.survey(demand))
            self._collector.survey()
            if time.monotonic() - read_at >= _METER_EVERY:
                read_at = time.monotonic()
                self._handle(self._collector.read_meter())
            await asyncio.sleep(_NODE_POLL)

    # From an event to its actions.

    def _handle(self, event: events.Event) -> None:
        if _log.isEnabledFor(logging.DEBUG):
            self._debug(event)
        try:
            self._hold(self._driver_state.handle(event, time.monotonic()))
        except Exception as error:
            self._crash(error)

    def _hold(self, decided: list[actions.Action]) -> None:
        for action in decided:
            if isinstance(action, actions.Report):
                self.job_log.add_rows(action.rows)
            elif isinstance(action, actions.Record):
                self.job_log.add(action.topic, action.text, generation=self._state.mode.logged_generation)
            else:
                self._held.append(action)
        if self._held or (self._state.over and not self._decided.is_set()):
            # Events that came together share one write of the journal.
            self._flushing = self._flushing or asyncio.get_running_loop().call_soon(self._flush)

    def _flush(self) -> None:
        """Writes the journal, and then carries out the actions that were held."""
        if self._flushing:
            self._flushing.cancel()
        held, self._held, self._flushing = self._held, [], None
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
        if _log.isEnabledFor(logging.DEBUG):
            self._debug(action)
        match action:
            case actions.Send():
                self._channel.send(action)
            case actions.StartAgent() if action.agent in self._state.agents:
                self._spawn(self._run_agent(action, self._channel.invite(action.agent, max(1, int(action.cpus)))))
            case actions.ReleaseAgent():
                self._channel.drop(action.agent)
                stopping = self._spawn(self._pool.stop_agent(action.agent))
                self._stopping.add(stopping)
                stopping.add_done_callback(self._stopping.discard)
            case actions.Commit() | actions.CommitVersion() | actions.ListCheckpoints() | actions.StoreLock():
                self._committer.orders.put_nowait(action)

    def _debug(self, item: events.Event | actions.Action) -> None:
        debug.set_context(generation=self._state.mode.generation, rank=None)
        match item:
            case events.Received():
                debug.log_message(_log, f"from agent {item.agent}", item.message)
            case actions.Send():
                debug.log_message(_log, f"to agents {item.agents}", item.message)
            case events.AgentGone() | actions.StartAgent() | actions.ReleaseAgent():
                _log.debug("%s(agent=%d)", type(item).__name__, item.agent)
            case _ if not isinstance(item, events.Tick | events.NodesSeen | events.SpendSeen):
                _log.debug("%s", type(item).__name__)

    # What clients ask.

    @property
    def returned(self) -> str | None:
        return self._state.returned

    def cancel(self) -> None:
        self._handle(events.CancelRequested())
        self._flush()

    def scale(self, fewest: int, most: int, sizes: tuple[int, ...] = ()) -> None:
        self._handle(events.ScaleRequested(fewest, most, sizes))
        self._flush()

    async def stacks(self) -> str:
        """The stacks of all running workers. Those that stand at the same place share a paragraph."""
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
        """Shows the job as ended only once its agents are gone and its result is stored and posted.

        A client ends the driver, or its whole cluster, as soon as it sees that the job has ended.
        """
        status = self._record.result or self._view()
        if status.ended and not self._record.result:
            reason = "Storing the job's last files." if self._state.closing else "Releasing the workers."
            return status.model_copy(update={"state": "stopping", "reason": reason})
        if status.ended and self._notifier and not self._notifier.finished:
            return status.model_copy(update={"state": "stopping", "reason": "Posting to the --notify URL."})
        return status

    def _view(self) -> JobStatus:
        return self._collector.status().model_copy(update={"driver": self._identity})

    # The driver's life.

    async def run(self) -> JobStatus:
        """Runs the job to its end. Cancelling this has the same effect as killing the driver."""
        debug.send_to("driver", lambda line: self.job_log.add("output", line))
        try:
            if not self._record.result:
                self._record.result = await self._drive()
                self._flush()
            if self._notifier:
                await self._notifier.tell_of_end(self._record.result)
            return self._record.result
        finally:
            self._over = True
            self._stop_tasks()
            self._journal.close()

    async def _drive(self) -> JobStatus:
        """Returns the job's result, once that is stored."""
        await self._begin()
        keeping_record = self._spawn(self._committer.keep_record(self.status, self._decided))
        await self._decided.wait()
        await asyncio.gather(*self._stopping, keeping_record, return_exceptions=True)
        async with self._committer.committing:  # Lets the last pruning finish.
            self._stop_tasks()
        self._collector.tick()
        self._collector.survey()
        self._collector.read_meter()
        await self._pool.withdraw()
        self._collector.log_progress(last=True)
        if self._tenancy:
            self._tenancy.announce(self.job_log)
        self._flush()
        result = await self._committer.store_result(self._view())
        if self._tenancy and self._committer.result_unstored:
            self._tenancy.keep_for_log(self._record.run.storage, self.job_log)
        return result

    @property
    def _agents(self) -> dict[int, Agent]:
        return self._state.closing.agents if self._state.closing else self._state.agents

    async def _begin(self) -> None:
        try:
            if self._restarted:
                self._hold(self._driver_state.resume(time.monotonic()))
                for stray in set(await self._pool.adopt()) - self._agents.keys():
                    self._held.append(actions.ReleaseAgent(stray))
            await self._channel.open()
        except Exception as error:
            self._crash(error)
        own_tasks = self._tick(), self._poll_nodes(), self._confirm(), self._log_progress()
        for task in (*own_tasks, *self._committer.background_tasks()):
            self._spawn(task)
        if self._notifier:
            self._spawn(self._notifier.watch(self.status))
        self._flush()

    async def _confirm(self) -> None:
        """Tells the agents which of their messages the journal has, and publishes new log entries."""
        confirmed_at = 0.0
        while True:
            began = time.monotonic()
            if began - confirmed_at > _CONFIRM_EVERY:
                self._flush()
                self._channel.confirm(self._driver_state.exchanges)
                confirmed_at = began
            elif self.job_log.has_news:
                self._flush()
            # A large job's journal is slow to write, so it is written less often.
            await asyncio.sleep(min(_CONFIRM_EVERY, _PUBLISH_EVERY + 20 * (time.monotonic() - began)))

    async def _log_progress(self) -> None:
        while True:
            await asyncio.sleep(_PROGRESS_EVERY)
            self._collector.log_progress()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        def done(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and (error := task.exception()):
                self._crash(error)

        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(done)
        return task

    def _stop_tasks(self) -> None:
        self._channel.close()
        for task in self._tasks:
            task.cancel()

    def _crash(self, error: BaseException) -> None:
        """Fails the job after an error in the driver, since one that limped on could hold its nodes for ever."""
        trace = "The driver failed.\n" + "".join(traceback.format_exception(error))
        self._hold(self._driver_state.give_up(str(error) if isinstance(error, ElasticError) else trace))
