"""One schedule's run: the cluster, the job and the passing of time."""

import itertools
import random
from collections import deque
from dataclasses import dataclass

from autoscaler.demand import Grant
from elastic_agent.protocol.spec import JobSpec
from elastic_agent.telemetry import status
from tests.simulation.clock import Clock, Process
from tests.simulation.driver import Driver
from tests.simulation.elastic_script import ElasticScript
from tests.simulation.faults import MOST_WORKERS, Faults, draw_sizes
from tests.simulation.framework_script import FrameworkScript
from tests.simulation.invariants import Invariants
from tests.simulation.nodes import Node
from tests.simulation.restart_scripts import AdaptedScript, UnchangedScript
from tests.simulation.sharded_script import ShardedScript
from tests.simulation.store import Store

# Seconds after the last fault. That is room for every deadline of the driver's, and for all steps.
_TO_END = 900.0
_SCRIPTS = {"elastic": ElasticScript, "adapted": AdaptedScript, "framework": FrameworkScript}


@dataclass(frozen=True)
class Habits:
    """How the user's script behaves. All numbers but the last two are seconds."""

    set_up: float
    step: float
    write: float
    slow_node: float
    call: float
    tail: float
    layout: str
    on_sigterm: str
    breaks: bool
    own_collectives: bool
    save_every: int
    micro_batches: int


def _draw_habits(choose, room):
    step = choose((0.5, 1.5, 4))
    return Habits(
        set_up=choose((0.05, 1, 3)),
        step=step,
        write=choose((0.05, 0.5, 2)),
        slow_node=choose((0, 0, 2)),
        call=choose((0, 0, 3)),
        tail=choose((0.05, 3)),
        layout=choose(("one file", "two files", "sharded")),
        on_sigterm=choose(("die", "die", "save", "save", "ignore")),
        breaks=choose((False, False, False, True)),
        own_collectives=choose((False, False, False, True)),
        save_every=choose((1, 2, 3)) if step > 2 else choose((4, 7)),
        micro_batches=choose((room + 4, room + 4, max(1, room - 1))),
    )


class World:
    def __init__(self, schedule):
        self.schedule, self.clock, self.random = schedule, Clock(), random.Random(schedule.seed)
        choose, room = self.random.choice, schedule.nodes * schedule.per_node
        fewest, most, sizes = draw_sizes(self.random, room - choose((0, 1)), schedule.group_size)
        self.start_times = (1, 1, 1, 6)
        if room == MOST_WORKERS:  # Such schedules are few, so each is to use them all.
            most, sizes, self.start_times = room, (), (1,)
        spec = JobSpec(
            name="job",
            script="job.py",
            min_workers=fewest,
            max_workers=most,
            world_sizes=sizes,
            checkpoint_every=choose((None, 2, 7)),
            step_timeout=choose((None, 10)) if schedule.script == "elastic" else None,
            max_failures=choose((0, 2, 2)),
        )
        self.habits, self._jitter = _draw_habits(choose, room), choose((0.002, 0.03, 0.3))
        self.driver = Driver(self, spec)
        self.script_class = _SCRIPTS.get(schedule.script, UnchangedScript)
        if schedule.sharded:
            self.script_class = ShardedScript
        self.nodes, self.agents, self.released, self.meshes, self.beaten = [], {}, set(), {}, {}
        self.zone = "a"  # Where the fleet has put the job, and new nodes come.
        self.partitions = []  # Pairs of nodes that lose all packets between them.
        self.resetting, self.resets = 0, 0  # Partitions that reset connections instead, and how often they have.
        self.numbers, self.story = itertools.count(1), deque(maxlen=400)
        self.store, self.invariants, self.faults = Store(self), Invariants(self), Faults(self)
        for _ in range(schedule.nodes):
            self.add_node()
        Process(self).spawn(self._keep_time())

    @property
    def state(self):
        return self.driver.driver_state.state

    def run(self):
        try:
            driver = self.driver
            driver.start()
            while not (driver.driver_state.state.over and driver.up):
                self.clock.advance()
            self.invariants.check_end()
        except Exception as error:
            lines = [f"{time:8.3f} {what}"[:220] for time, what in self.story]
            error.add_note("\n".join([repr(self.habits), repr(self.state.spec), *lines]))
            raise
        return self

    def latency(self):
        return self._jitter * self.random.random() ** 2

    def note(self, what):
        self.story.append((self.clock.now, what))

    def add_node(self):
        if sum(node.cpus for node in self.nodes if node.serves_job) < MOST_WORKERS:
            self.nodes.append(Node(self, f"node-{len(self.nodes)}", self.schedule.per_node))

    def _keep_time(self):
        """Coarser than the real driver's, since ticks and beats are most of a schedule's cost."""
        driver = self.driver
        for second in itertools.count():
            now, over_at = self.clock.now, self.faults.over_at
            for node in self.nodes:
                for agent in () if node.silent else node.agents:
                    agent.beat()
            driver.confirm()
            listed = [node for node in self.nodes if now < node.listed_until]
            grant = Grant(zone=self.zone, unsuitable=frozenset(node.name for node in listed if node.zone != self.zone))
            driver.survey(tuple(node.listing() for node in listed), grant)
            if over_at is not None and now > over_at + _TO_END:
                raise AssertionError(f"The job does not end: {status.status(self.state, now)}")
            ticks = 4 if driver.listening and self._deadline_is_near(now) else 1
            for _ in range(ticks):
                if ticks > 1 or now - driver.busy_at < 3 or second % 3 == 0:
                    driver.tick()
                yield 1 / ticks

    def _deadline_is_near(self, now):
        notices = self.state.notices
        return bool(self.resetting) or any(
            now - self.beaten.get(agent.id, now) > 1.5
            or (agent.node.id in notices and -1 < notices[agent.node.id].deadline - now < 3)
            for agent in self.state.agents.values()
        )
