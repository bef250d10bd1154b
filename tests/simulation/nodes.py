"""A machine, and what Ray says of it."""

import math
import signal
from collections import defaultdict

from elastic_agent.control import events
from elastic_agent.protocol import messages as m


class Node:
    def __init__(self, world, name, cpus):
        self._world, self._clock, self.name, self.cpus = world, world.clock, name, cpus
        self.agents, self.backlog, self.zone = [], [], world.zone
        self.silent = self.at_risk = False
        self.deadline, self.listed_until = None, math.inf
        self.folders, self.baselines = defaultdict(dict), defaultdict(dict)
        self.restored, self.position = 0, (0, 0)
        self.open_files, self.written_at = set(), -math.inf

    @property
    def draining(self):
        return self.at_risk or self.deadline is not None or self.listed_until < math.inf

    @property
    def serves_job(self):
        return self.zone == self._world.zone and not self.draining

    @property
    def scripts(self):
        return [agent.script for agent in self.agents if agent.script and agent.script.alive]

    def listing(self):
        return events.Node(self.name, self.name, self.cpus, 0, max(0, self.cpus - len(self.agents)), 0)

    def notice(self):
        left = None if self.deadline is None else self.deadline - self._clock.now
        return m.NoticeReport(seconds_left=left, rebalance=self.at_risk)

    def warn(self, seconds):
        self.deadline = min(self.deadline or math.inf, self._clock.now + seconds)
        for agent in self.agents:
            agent.later(self._world.random.uniform(0, 0.25), agent.report_notice)

    def wake(self):
        if self.listed_until == math.inf:
            self.silent, backlog, self.backlog = False, self.backlog, []
            for action in backlog:
                action()

    def go_down(self, connections_close):
        if self.listed_until < math.inf:
            return
        self._world.note(f"{self.name} goes down")
        self.listed_until = self._clock.now + (15 if connections_close else 60)
        for agent in list(self.agents):
            if connections_close and not self.silent:
                if agent.script and agent.script.alive and self._world.random.random() < 0.3:
                    agent.script.exit(-signal.SIGKILL)  # It dies a moment before its agent.
                    agent.report_exit(agent.script)
                agent.close()
            self.report_death(agent)
        self.silent = True

    def report_death(self, agent):
        """Ray tells only the driver that started the agent."""
        gone = events.AgentGone(agent.id, "its node died")
        self._clock.at(self.listed_until, lambda: self._world.driver.tell(gone, agent.started_by))

    def note_write(self):
        self.written_at = self._clock.now
        for agent in self.agents:
            agent.sync.look_soon()
