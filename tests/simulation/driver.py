"""A model of driver/loop.py around the real `DriverState`, with its copy in the journal, kills and stalls."""

import pickle
from functools import partial

from elastic_agent.control import actions, events, placement
from elastic_agent.control.driver_state import DriverState
from elastic_agent.control.machine import new_state
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.exchange import UNNUMBERED
from elastic_agent.telemetry import status
from tests.simulation.agent import SimulatedAgent

ANY_ACTION = "any action"
_TICK, _TICK_PERIOD = events.Tick(), 0.05
_NOISE = (m.Beat, m.StoreEntries, m.Progress, m.Stalled)


class Driver:
    def __init__(self, world, spec):
        self._world, self._clock, self._random, self.driver_state = (
            world,
            world.clock,
            world.random,
            DriverState(new_state(spec)),
        )
        self.up, self.life = True, 1  # Connections, commits and Ray's reports belong to one life.
        self.fatal_cue = None  # The cue that it dies on, and what to call then.
        self.busy_at = 0.0  # When something other than routine last happened.
        self._connected, self._confirmed, self._listed = set(), {}, None
        self._copy, self._kills_near = None, 0
        self._pile, self._stalled_until, self._late = None, 0.0, False
        self.commands_due = 0

    @property
    def listening(self):
        return self.up and self._pile is None

    def start(self):
        if not self.driver_state.state.surveyed:
            self.tell(events.VersionsRead([], []))

    def command(self, event):
        """The client repeats a command until a driver answers."""
        if self.listening:
            self._handle(event)
            self._save()
        else:
            self.commands_due += 1
            self._clock.after(1, partial(self._repeat, event))

    def _repeat(self, command):
        self.commands_due -= 1
        self.command(command)

    def tell(self, event, life=None, source=None):
        self._in_order(life or self.life, source, self._handle, event)

    def accept(self, life, agent):
        self._in_order(life, agent, self._accept, agent)

    def receive(self, life, agent, number, message):
        self._in_order(life, agent, self._receive, agent, number, message)

    def tick(self):
        if self.listening:
            self._handle(_TICK)

    def survey(self, nodes, grant):
        if self.listening and (nodes, grant) != self._listed:
            self._listed = nodes, grant
            self._handle(events.NodesSeen(nodes, grant))
            placement.demand(self.driver_state.state, self._clock.now)
            status.status(self.driver_state.state, self._clock.now)

    def confirm(self):
        """Writes the journal and confirms the agents' messages, as the driver does every second."""
        if self.listening:
            self._save()
            for agent, exchange in self.driver_state.exchanges.items():
                if self._confirmed.get(agent) != exchange.received:
                    self._confirmed[agent] = exchange.received
                    self._send(agent, UNNUMBERED, m.Confirm(received=exchange.received))

    def expect_kill(self):
        """A copy at every action is slow, so there are none until a kill is near."""
        self._kills_near += 1
        self._save()

    def die(self):
        self._world.note("The driver dies.")
        self.up, self.life, self.fatal_cue, self._kills_near = False, self.life + 1, None, self._kills_near - 1
        self._connected, self._confirmed, self._listed, self._pile = set(), {}, None, None
        self._world.store.interrupt()
        self.driver_state = pickle.loads(self._copy[0])
        self._world.invariants.go_back(self._copy[1])

    def restart(self):
        world, life, self.up, self._late = self._world, self.life, True, False
        self._carry_out(events.DriverRestarted(), self.driver_state.resume(self._clock.now))
        if self.life != life:
            return
        for number, agent in world.agents.items():
            if number not in self.driver_state.exchanges:
                self._release(number)
            else:
                agent.later(self._random.uniform(0, 0.5), agent.connect)
        self.start()

    def stall(self, seconds):
        if not self.up:
            return
        if self.listening:
            self._keep_up()
            self._pile, self._late = {}, True
        self._stalled_until = max(self._stalled_until, self._clock.now + seconds)
        self._clock.at(self._stalled_until, self._wake)

    def _wake(self):
        """It reads one connection to its end before the next, and ticks at any point between."""
        if self._pile is not None and self._clock.now >= self._stalled_until:
            self._world.note("The driver wakes.")
            piles, self._pile, life = [*self._pile.values(), [(self._handle, _TICK)]], None, self.life
            self._random.shuffle(piles)
            for pile in piles:
                for call in pile:
                    self._in_order(life, None, *call)

    def _in_order(self, life, source, handler, *arguments):
        if self.up and life == self.life:
            if self._pile is None:
                handler(*arguments)
            else:
                self._pile.setdefault(source, []).append((handler, *arguments))

    def _accept(self, agent):
        if exchange := self.driver_state.exchanges.get(agent):
            self._connected.add(agent)
            for number, message in exchange.unconfirmed:
                self._send(agent, number, message)

    def _receive(self, agent, number, message):
        if self.driver_state.is_new(agent, number, message):
            if number != UNNUMBERED:
                self._world.invariants.check_heard(agent, message)
            if isinstance(message, (m.Beat, m.Hello)):
                self._world.beaten[agent] = self._clock.now
            self._handle(events.Received(agent, message))

    def _keep_up(self):
        """Without this, the ticks that the simulation leaves out would look like a stall."""
        if not self._late:
            self.driver_state.state.last_tick = self._clock.now - _TICK_PERIOD

    def _handle(self, event):
        if self.driver_state.state.over:
            return
        message = getattr(event, "message", None)
        if message:
            self._world.faults.overhear(message)
        if not (event is _TICK or isinstance(message, _NOISE)):
            self.busy_at = self._clock.now
            if not isinstance(event, events.NodesSeen):
                self._world.note(event)
        self._keep_up()
        self._late = False
        self._carry_out(event, self.driver_state.handle(event, self._clock.now))

    def _carry_out(self, event, decided):
        dying = self.fatal_cue and _is_cue(self.fatal_cue[0], event, decided) and self.fatal_cue[1]
        if not (dying and self._random.random() < 0.4):  # Or else it dies before the copy.
            self._world.invariants.check_decision(event, decided)
            if decided:
                if not all(isinstance(action, actions.Record) for action in decided):
                    self._save()
                steps = [step for action in decided for step in _one_by_one(action)] if dying else decided
                for action in steps[: self._random.randint(0, len(steps))] if dying else steps:
                    self._act(action)
        if dying:
            dying()

    def _save(self):
        if self._kills_near and self.up:
            self._copy = pickle.dumps(self.driver_state), self._world.invariants.mark()

    def _act(self, action):
        world = self._world
        if not isinstance(getattr(action, "message", None), _NOISE):
            self.busy_at = self._clock.now
            world.note(action)
        match action:
            case actions.StartAgent():
                node = next(node for node in world.nodes if node.name == action.node)
                agent = world.agents[action.agent] = SimulatedAgent(world, action.agent, node)
                if node.listed_until < float("inf"):
                    node.report_death(agent)
            case actions.ReleaseAgent():
                self._release(action.agent)
            case actions.Send():
                world.faults.overhear(action.message)
                for agent, number in zip(action.agents, action.numbers, strict=True):
                    self._send(agent, number, action.message)
            case actions.Commit() | actions.CommitVersion() | actions.ListCheckpoints():
                world.store.order(action)

    def _send(self, to, number, message):
        if to in self._connected:
            agent = self._world.agents[to]
            agent.from_driver.put(partial(agent.receive, self.life, number, message))

    def _release(self, number):
        self._connected.discard(number)
        # The order to start it may have died with a driver.
        if (agent := self._world.agents.get(number)) and number not in self._world.released:
            self._world.released.add(number)
            agent.from_driver.put(agent.close)


def _is_cue(cue, event, decided):
    names = [type(getattr(each, "message", each)).__name__ for each in (event, *decided)]
    return cue in names or (cue == ANY_ACTION and bool(decided))


def _one_by_one(action):
    if not isinstance(action, actions.Send):
        return [action]
    pairs = zip(action.agents, action.numbers, strict=True)
    return [actions.Send((agent,), action.message, (number,)) for agent, number in pairs]
