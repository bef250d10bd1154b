"""Models of an agent and of the process that runs its script, after agent/loop.py and agent/supervisor.py."""

import signal
from functools import cache, partial

from elastic_agent.control import events
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.errors import PeerLost
from elastic_agent.protocol.exchange import UNNUMBERED, Exchange
from tests.simulation.clock import Process
from tests.simulation.file_sync import FileSync
from tests.simulation.network import Pipe

_IMPORTS = 3.0


class SimulatedAgent(Process):
    def __init__(self, world, number, node):
        super().__init__(world, node)
        self.id, self.script, self.greeted = number, None, False
        self.said, self._exchange = [], Exchange()
        self.started_by, self._connected_to = world.driver.life, None
        self.to_driver, self.from_driver = Pipe(world), Pipe(world, node)
        self.sync = FileSync(self)
        self._spare_ready_at = self._reported = None
        node.agents.append(self)
        self.later(self.about(self.random.choice(world.start_times)), self._greet)

    def send(self, message):
        if isinstance(message, m.Stalled):
            return self._write(UNNUMBERED, message)
        self.said.append(message)
        self._write(self._exchange.number(message), message)

    def beat(self):
        self._write(UNNUMBERED, _beat(self._exchange.received))
        if self.script and self.script.alive and self.script.collectives:
            self.script.report_stall()

    def connect(self):
        driver = self.world.driver
        if self.greeted and driver.up and self._connected_to != driver.life:
            self._connected_to = driver.life
            self.to_driver.put(partial(driver.accept, driver.life, self.id))
            for number, message in self._exchange.unconfirmed:
                self._write(number, message)

    def receive(self, life, number, order):
        # What a dead driver had on its way may arrive or not.
        if not self.alive or (life != self.world.driver.life and self.random.random() < 0.5):
            return
        if isinstance(order, m.Confirm):
            self._exchange.confirm(order.received)
        elif self._exchange.is_new(number):
            self.world.invariants.check_obeyed(self.id, order)
            self._obey(order)

    def _write(self, number, message):
        driver = self.world.driver
        if self._connected_to == driver.life:
            self.to_driver.put(partial(driver.receive, driver.life, self.id, number, message))

    def _obey(self, order):
        if isinstance(order, m.Restore | m.Capture | m.Verdict | m.StoreLast):
            if isinstance(order, m.StoreLast) and self.script:
                self.script.obey(m.Kill())
            self.sync.orders.append(order)
            self.poke()
        elif isinstance(order, m.Probe):
            self._probe(order)
        elif isinstance(order, m.Launch):
            assert not self.script, f"Worker {self.id} is to run two scripts."
            ready_at, self._spare_ready_at = self._spare_ready_at or self.clock.now + self.about(_IMPORTS), None
            self.script = self.world.script_class(self, order.env, max(0, ready_at - self.clock.now))
            self.script.later(30, self.script.want_spare)
        elif self.script:
            self.script.obey(order)

    def _probe(self, order):
        def reaches(peer):
            return peer.alive and not peer.node.silent and {self.node.name, peer.node.name} not in self.world.partitions

        unreached = tuple(peer for peer in order.peers if not reaches(self.world.agents[peer]))
        answer = m.Probed(number=order.number, unreached=unreached)
        self.later(order.timeout if unreached else 0, partial(self.send, answer))

    def close(self):
        if self.alive:
            self.alive = False
            self.node.agents.remove(self)
            if self.script:
                self.script.exit(-signal.SIGKILL)
            if life := self._connected_to:
                gone = events.AgentGone(self.id, "its connection closed")
                self.to_driver.put(partial(self.world.driver.tell, gone, life, self.id))

    def keep_spare(self):
        if self._spare_ready_at is None:
            ready_at = self._spare_ready_at = self.clock.now + self.about(_IMPORTS)
            self.later(ready_at - self.clock.now, lambda: self._spare_ready_at == ready_at and self.send(m.Warm()))

    def report_notice(self):
        if self.greeted and self._reported != (notice := (self.node.deadline, self.node.at_risk)):
            self._reported = notice
            self.send(self.node.notice())

    def report_exit(self, script):
        if script is self.script:
            self.report_notice()
            self.script = None
            self.send(m.Exited(code=script.code, tidy=script.tidy, free_port=next(self.world.numbers)))
            self.later(0.25, lambda: self.script or self.keep_spare())
            self.poke()

    def _greet(self):
        self.greeted, self._reported = True, (self.node.deadline, self.node.at_risk)
        port, watch = next(self.world.numbers), self.node.notice()
        self.send(m.Hello(agent=self.id, pid=1, torch="2.13.0", free_port=port, probe_port=1, notice=watch))
        self.connect()
        self.keep_spare()


@cache
def _beat(received):
    return m.Beat(received=received)


class Bug(Exception):
    """An exception that is the script's own fault."""


class Script(Process):
    """Subclasses give `main`, `hear`, `sigterm` and `blame`."""

    def __init__(self, agent, env, delay):
        super().__init__(agent.world, agent.node)
        self.agent, self.env, self.habits, self.groups = agent, env, self.world.habits, []
        self.code = self.writing = self._terminated_mid_save = None
        self.has_bug = self.hangs = self.failing = self._lost_peer = False
        self.launched_at = self.moved_at = self.clock.now
        self.collectives, self.thread = 0, self._run()
        self.spawn(self.thread, delay)

    @property
    def tidy(self):
        if self.failing or self._terminated_mid_save:
            return False
        return (
            self.code >= 0 or self._lost_peer or (self.code == -signal.SIGTERM and self._terminated_mid_save is False)
        )

    def send(self, message):
        self.agent.send(message)

    def want_spare(self):
        self.agent.keep_spare()

    def report_stall(self):
        pass

    def obey(self, order):
        if isinstance(order, m.Kill):
            self.later(5 if self.failing else 0.02, lambda: self.exit(-signal.SIGKILL))
        elif isinstance(order, m.Terminate):
            self.spawn(self._terminate(self.clock.now + order.timeout), 0.02)
        elif self.alive:
            self.hear(order)
            self.poke()

    def work(self, seconds):
        """The user's own code."""
        yield seconds * self.random.uniform(0.9, 1.1)
        if self.has_bug:
            self.world.invariants.bugs += 1
            raise Bug

    def exit(self, code):
        if self.alive:
            self.alive, self.code = False, code
            for group in self.groups:
                group.abort(reset=code < 0)
            if self.writing:
                self.node.open_files.discard(self.writing)
                self.node.note_write()
            self.agent.later(0.03, lambda: self.agent.report_exit(self))

    def _run(self):
        try:
            yield from self.main()
        except (Bug, PeerLost) as error:
            broken = self.blame(error)
            self._lost_peer = broken == 0 and self.world.schedule.script != "elastic"
            self.failing = not self._lost_peer
            self.send(m.Failing(traceback=repr(error), broken=broken))
            yield self.about(0.3)
            self.exit(1)
        else:
            self.exit(0)

    def _terminate(self, insist_at):
        while self.writing and self.clock.now < insist_at:
            yield 0.025
        self._terminated_mid_save = bool(self.writing)
        self.sigterm()
