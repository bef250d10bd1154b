"""Carries out a schedule's faults, and then gives the job the nodes that it needs to end."""

import signal

from elastic_agent.control import events
from elastic_agent.control.network import partitions
from tests.simulation.clock import Process, until
from tests.simulation.driver import ANY_ACTION

MOST_WORKERS = 256
_CUE_TIMEOUT = 8.0
# Workers wait for a dead driver a little longer than this.
_LONGEST_DOWN = 15


def draw_sizes(random, room, group_size=0):
    """MIN, MAX and the listed world sizes, as --workers would give them."""
    if group_size:
        fewest, most, sizes = draw_sizes(random, room // group_size)
        odd = 0 if sizes else random.randrange(group_size)
        return fewest * group_size - odd, most * group_size + odd, tuple(size * group_size for size in sizes)
    room = min(room + 1, MOST_WORKERS)
    if random.random() < 0.25:
        sizes = tuple(sorted({random.randint(1, room) for _ in range(3)}))
        return sizes[0], sizes[-1], sizes
    most = random.choice((room, random.randint(1, room)))
    return random.choice((1, random.randint(1, most))), most, ()


class Faults(Process):
    def __init__(self, world):
        super().__init__(world)
        self.over_at = None
        self._cue, self._last_effect = None, 0.0
        self.spawn(self._run(), self.random.choice((0, 4, 8, 12)))

    def overhear(self, message):
        if type(message).__name__ == self._cue:
            self._cue = None
            self.poke()

    def _run(self):
        world = self.world
        for fault in world.schedule.faults:
            if fault.kind in ("kill_driver", "kill_driver_twice"):
                yield from self._kill_driver(fault)
                continue
            yield fault.after
            self._cue = fault.cue
            yield from self._wait(lambda: not self._cue)
            yield world.latency()
            world.note(fault)
            nodes = [node for node in world.nodes if not node.silent]
            nodes = [node for node in nodes if node.agents] or nodes
            if not nodes:
                world.add_node()
                continue
            node = nodes[fault.target % len(nodes)]
            if self.random.random() < 0.3:  # The driver hears of its effects on others first.
                for agent in node.agents:
                    agent.to_driver.hold(1.2)
            getattr(self, fault.kind)(node, fault.seconds)
        yield self.random.choice((0, 10))
        while not world.driver.listening or world.driver.commands_due:  # MIN may yet change.
            yield 0.5
        self.over_at = max(self.clock.now, self._last_effect)
        while True:
            self._supply_nodes()
            yield 60

    def _supply_nodes(self):
        """A node that keeps failing is replaced, as by the fleet. One that was cut off has to be taken back."""
        world = self.world
        for node in world.nodes:
            if world.state.excluded_until.get(node.name, 0) > self.clock.now + partitions.EXCLUDED_FOR:
                node.go_down(connections_close=True)
        needed = world.state.spec.min_workers + -world.state.spec.min_workers % (world.schedule.group_size or 1)
        while sum(node.cpus for node in world.nodes if node.serves_job) < needed:
            world.add_node()

    def _wait(self, condition):
        give_up = self.clock.now + _CUE_TIMEOUT
        self.clock.at(give_up, self.poke)
        yield from until(lambda: condition() or self.clock.now >= give_up)

    def _kill_driver(self, fault):
        """The next fault is timed from its death, so may find it still down."""
        driver = self.world.driver

        def die():
            driver.die()
            self._in(min(fault.seconds, _LONGEST_DOWN), driver.restart)
            self.poke()

        cues = [fault.cue or self.random.choice((None, ANY_ACTION))]
        cues += [self.random.choice((None, ANY_ACTION, "DriverRestarted"))] * (fault.kind == "kill_driver_twice")
        for _ in cues:
            driver.expect_kill()
        yield fault.after
        for cue in cues:
            life, driver.fatal_cue = driver.life, cue and (cue, die)
            while driver.life == life and not driver.up:
                yield 0.3
            yield from self._wait(lambda cue=cue, life=life: not cue or driver.life != life)
            if driver.life == life:
                die()

    def stall_driver(self, node, seconds):
        self.world.driver.stall(min(seconds, 30))

    def stall_all(self, node, seconds):
        """As when one machine runs the whole cluster."""
        self.world.driver.stall(seconds + self.random.choice((0, 0.1)))
        self.clock.now += seconds

    def kill(self, node, seconds):
        node.go_down(connections_close=True)

    def kill_all(self, node, seconds):
        for each in self.world.nodes:
            self.kill(each, seconds)

    def silence(self, node, seconds):
        if seconds > 60:
            return node.go_down(connections_close=False)
        node.silent = True
        self._in(seconds, node.wake)

    def notice(self, node, seconds):
        node.warn(seconds)
        self._in(seconds, lambda: node.go_down(connections_close=self.random.random() < 0.5))

    def warn_all(self, node, seconds):
        for each in self.world.nodes:
            self.notice(each, seconds)

    def sigterm(self, node, seconds):
        """A notice as Kubernetes gives it: to every process of the node."""
        self.notice(node, seconds)
        for script in node.scripts:
            script.later(0, script.sigterm)

    def rebalance(self, node, seconds):
        node.at_risk = True
        for agent in node.agents:
            agent.later(0.1, agent.report_notice)

    def join(self, node, seconds):
        for _ in range(self.random.randint(1, 2)):
            self.world.add_node()

    def move(self, node, seconds):
        """The fleet names another zone, perhaps one that the job has been in. Its nodes come one by one."""
        world = self.world
        world.zone = self.random.choice([zone for zone in "abc" if zone != world.zone])
        for _ in range(self.random.randint(0, world.schedule.nodes)):
            self._in(self.random.choice((0, 0, 3, 10)), world.add_node)

    def scale(self, node, seconds):
        schedule = self.world.schedule
        sizes = draw_sizes(self.random, schedule.nodes * schedule.per_node, schedule.group_size)
        self.world.driver.command(events.ScaleRequested(*sizes))

    def cancel(self, node, seconds):
        for delay in (0, seconds):
            self.later(delay, lambda: self.world.driver.command(events.CancelRequested()))

    def kill_script(self, node, seconds):
        if node.scripts:
            self.random.choice(node.scripts).exit(-signal.SIGKILL)

    def exception(self, node, seconds):
        if node.scripts:
            self.random.choice(node.scripts).has_bug = True

    def drift(self, node, seconds):
        if node.scripts:
            self.random.choice(node.scripts).drifts = True

    def hang(self, node, seconds):
        if node.scripts and self.world.state.spec.step_timeout:
            self.random.choice(node.scripts).hangs = True
        else:
            self.kill_script(node, seconds)

    def lag(self, node, seconds):
        seconds = min(seconds, 5)
        for agent in self.random.sample(node.agents, min(1, len(node.agents))):
            self.random.choice((agent.to_driver, agent.from_driver)).hold(seconds)
            agent.beat()

    def partition(self, node, seconds):
        """Both sides still reach the driver."""
        world, others = self.world, [other for other in self.world.nodes if other is not node]
        side = [node, *self.random.sample(others, self.random.choice((0, 0, len(others) // 2)))]
        pairs = [{here.name, there.name} for here in side for there in others if there not in side]
        pairs = pairs[: self.random.choice((1, None, None))]
        resetting = self.random.random() < 0.3
        world.partitions += pairs
        world.resetting += resetting

        def heal():
            # Resets that are over before the driver can probe look like the script's own failure.
            calm, resets = 0, None
            while world.resets and calm < 8:
                calm, resets = calm + 1 if world.driver.listening and resets == world.resets else 0, world.resets
                yield 1
            world.resetting -= resetting
            for pair in pairs:
                world.partitions.remove(pair)
            for script in (script for each in world.nodes for script in each.scripts):
                script.poke()

        self._in(seconds, lambda: self.spawn(heal()))

    def outage(self, node, seconds):
        self.world.store.down_until = self.clock.now + seconds
        self._in(seconds, lambda: None)

    def slow_storage(self, node, seconds):
        self.world.store.seconds = min(seconds, 12)

    def _in(self, seconds, action):
        self._last_effect = max(self._last_effect, self.clock.now + seconds)
        self.later(seconds, action)
