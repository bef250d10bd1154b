"""Simulates one job. The real state machine and planner decide, and models of the cloud and of training obey."""

from __future__ import annotations

import math
import signal
from collections.abc import Iterator
from dataclasses import astuple
from functools import partial

from autoscaler.capacity import Planner
from autoscaler.demand import Demand
from elastic_agent.control import actions, events, machine, placement
from elastic_agent.control.inplace import drain, joining, selection
from elastic_agent.control.restart import worker_group
from elastic_agent.control.state import Phase
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.errors import ElasticError
from elastic_agent.protocol.spec import JobSpec
from elastic_agent.simulator.clock import Clock
from elastic_agent.simulator.cloud import Cloud, SimulatedInstance
from elastic_agent.simulator.scenario import Result, Scenario
from elastic_agent.simulator.training import SimulatedTraining

_JUST_AFTER = 1e-3
_LOOK_AT_OTHER_ZONES = 60.0
_GATHERS = (worker_group.GATHER, joining.GATHER_AT_START, joining.GATHER_WHILE_TRAINING)
_TORCH = ".".join(map(str, placement.OLDEST_TORCH))


class Simulation:
    def __init__(self, scenario: Scenario) -> None:
        spec = JobSpec(
            name="simulated",
            script="",
            min_workers=scenario.fewest,
            max_workers=scenario.most,
            world_sizes=scenario.sizes,
            checkpoint_every=scenario.checkpoint_every,
            on_demand_after=scenario.on_demand_after,
            heartbeat_timeout=math.inf,  # No heartbeats are simulated: a lost agent's connection closes.
        )
        self._scenario, self._state, self.clock = scenario, machine.new_state(spec), Clock()
        self._cloud = Cloud(scenario, self.clock, self._give_notice, self._lose)
        self._planner = Planner(self._cloud.node_types)
        self._training = SimulatedTraining(scenario, self.clock, self._say)
        self._agents: dict[int, SimulatedInstance] = {}
        self._launches: dict[int, m.Launch] = {}
        self._demand: Demand | None = None
        self._tick_due = False
        self._zones: list[str | None] = []  # Where the job has trained, in order.
        self._looks_at = 0.0
        self._best = (0, 0.0)  # The most steps that the model has had, and when.
        # The trace repeats, so a job that gains no step in this long never will.
        waits = *astuple(scenario.delays), scenario.step_time, scenario.on_demand_after or 0, max(_GATHERS)
        self._timeout = 2 * (max(trace.seconds for trace in scenario.traces) + sum(waits))

    def run(self) -> Result:
        scenario, clock, training, cloud = self._scenario, self.clock, self._training, self._cloud
        end = scenario.seconds if scenario.steps is None else scenario.longest
        self._handle(events.VersionsRead([], []))
        self._settle()
        while not training.finished and clock.now < end and not self._hopeless():
            alarm = min((at for at in self._alarms() if at + _JUST_AFTER > clock.now), default=math.inf) + _JUST_AFTER
            clock.now = min(clock.next, alarm, end)
            for time, agent, progress in training.reports(clock.now):
                machine.decide(self._state, events.Received(agent, progress), time)
            if clock.now == alarm:
                self.tick()
            self._settle()
        cloud.close()
        seconds = clock.now if training.finished else None
        if scenario.steps is None and training.steps:
            seconds = clock.now if training.running else training.stopped_at
        return Result(
            seconds=seconds,
            steps=training.steps,
            trained=training.steps * scenario.step_time,
            usable=cloud.usable,
            spot_by_zone=cloud.paid_spot,
            on_demand=cloud.paid_on_demand,
            preemptions=cloud.preemptions,
            restores=training.restores,
            moves=max(0, len(self._zones) - 1),
        )

    def tick(self) -> None:
        self._handle(events.Tick())

    def survey(self) -> None:
        demand = self._demand = placement.demand(self._state, self.clock.now)
        seen = self._cloud.observe()
        plan = self._planner.plan(seen, [demand], self.clock.now)
        self._cloud.provide(plan.wanted)
        nodes = tuple(events.Node(node.id, node.id, 1, 1, 1, 1) for node in seen.nodes)
        self._handle(events.NodesSeen(nodes, plan.grants[demand.job]))
        self._look_again(demand)

    def _look_again(self, demand: Demand) -> None:
        """The real fleet plans twice a second. Here that matters only while the job waits to try another zone."""
        zone, now = self._state.grant.zone, self.clock.now
        short = len(self._cloud.lasting_spot(zone)) < demand.most
        if short and self._cloud.zones_with_room - {zone} and now >= self._looks_at:
            self._looks_at = now + _LOOK_AT_OTHER_ZONES
            self.clock.at(self._looks_at, self.survey)

    def _alarms(self) -> Iterator[float]:
        """The times at which a policy may act with no event. The real driver ticks 20 times a second instead."""
        state = self._state
        yield state.checkpoints.due or math.inf
        for agent in state.agents.values():
            if agent.phase in (Phase.IDLE, Phase.READY):
                yield from (agent.since + gather for gather in _GATHERS)
            elif notice := state.notices.get(agent.node.id):
                yield notice.deadline - drain.LAST_MOMENT
                yield from (selection.leave_at(state, agent, saving_first) for saving_first in (False, True))

    def _settle(self) -> None:
        """Handles everything that happens at this moment."""
        clock, state = self.clock, self._state
        while True:
            if clock.next <= clock.now:
                clock.run_due()
            elif self._cloud.changed or self._demand != placement.demand(state, clock.now):
                self.survey()
                booted = sum(each.booted for each in self._cloud.lasting_spot(state.grant.zone))
                if self._scenario.on_demand_after and booted < self._scenario.fewest:
                    clock.after(self._scenario.on_demand_after + _JUST_AFTER, self.survey)
            elif self._tick_due:
                self.tick()
            else:
                return

    def _hopeless(self) -> bool:
        now, steps = self.clock.now, self._training.steps
        if steps > self._best[0]:
            self._best = steps, now
        return now - self._best[1] > self._timeout

    def _say(self, agent: int, message: m.Message) -> None:
        def arrive() -> None:
            if agent in self._agents:
                self._handle(events.Received(agent, message))

        self.clock.after(0, arrive)

    def _handle(self, event: events.Event) -> None:
        decided = machine.decide(self._state, event, self.clock.now)
        self._tick_due = isinstance(event, events.Received | events.AgentGone)  # A large job acts on these only then.
        if self._state.outcome:
            raise ElasticError(f"The simulated job {self._state.outcome[0]}: {self._state.outcome[1]}")
        ranks: list[int] = []
        for action in decided:
            match action:
                case actions.StartAgent():
                    self._start(action.agent, action.node)
                case actions.ReleaseAgent() if action.agent in self._agents:
                    self._cloud.note_idle(self._agents.pop(action.agent))
                    self._end_worker(action.agent)
                case actions.Commit(manifest=manifest):
                    self._training.saved_step = manifest.checkpoint.step
                    self.clock.after(0, partial(self._handle, events.Committed(manifest.checkpoint)))
                case actions.Send(message=m.Generation() as order):
                    ranks = [*ranks[: order.rank], *action.agents]
                    if len(ranks) == order.world_size and self._agents.keys() >= set(ranks):
                        (zone,) = {self._agents[agent].kind.zone for agent in ranks}
                        self._zones += [zone] * (self._zones[-1:] != [zone])
                        self._training.regroup(order.number, ranks, order.planned)
                case actions.Send():
                    self._obey(action.agents, action.message)

    def _obey(self, agents: tuple[int, ...], order: m.Message) -> None:
        if isinstance(order, m.Save):
            self._training.order_save(order)
        elif isinstance(order, m.Suspend):
            self._training.suspend()
        for agent in agents:
            if isinstance(order, m.Launch):
                self._launches[agent] = order
                self._say(agent, m.Initialized())
                self.clock.after(self._scenario.delays.set_up, partial(self._end_set_up, agent, order))
            elif isinstance(order, m.Kill | m.Terminate):
                self._end_worker(agent)
                self._say(agent, m.Exited(code=-signal.SIGKILL))

    def _start(self, agent: int, node: str) -> None:
        if not (instance := self._cloud.instances.get(node)):
            return self.clock.after(0, partial(self._handle, events.AgentGone(agent, "its node is gone")))
        self._agents[agent], instance.idle_since = instance, None
        self._say(agent, m.Hello(agent=agent, pid=0, torch=_TORCH, notice=self._notice(instance)))

    def _end_set_up(self, agent: int, launch: m.Launch) -> None:
        if self._launches.get(agent) is launch and agent in self._agents:
            self._cloud.note_ready(self._agents[agent])
            self._say(agent, m.Ready())

    def _end_worker(self, agent: int) -> None:
        self._launches.pop(agent, None)
        self._training.lose(agent)

    def _notice(self, instance: SimulatedInstance) -> m.NoticeReport:
        return m.NoticeReport(seconds_left=None if instance.deadline is None else instance.deadline - self.clock.now)

    def _give_notice(self, instance: SimulatedInstance) -> None:
        for agent in self._on(instance):
            self._say(agent, self._notice(instance))

    def _lose(self, instance: SimulatedInstance) -> None:
        for agent in self._on(instance):
            del self._agents[agent]
            self._end_worker(agent)
            self.clock.after(0, partial(self._handle, events.AgentGone(agent, "its connection closed")))

    def _on(self, instance: SimulatedInstance) -> list[int]:
        return [agent for agent, host in self._agents.items() if host is instance]
