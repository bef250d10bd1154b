"""What a policy may do while one event is handled: change the state, and ask for actions."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from elastic_agent.control.actions import Action, Record, ReleaseAgent, Send
from elastic_agent.control.state import Agent, Closing, JobPhase, Phase, State
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.status import Outcome, Topic


@dataclass
class Context:
    state: State
    now: float
    actions: list[Action] = field(default_factory=list)

    def send(self, agents: Iterable[Agent], message: m.Message) -> None:
        if ids := tuple(agent.id for agent in agents):
            self.actions.append(Send(ids, message))

    def record(self, topic: Topic, text: str) -> None:
        self.actions.append(Record(topic, _sentence(text)))

    def warn_once(self, text: str, topic: Topic = "warning") -> None:
        if text not in self.state.said:
            self.state.said.add(text)
            self.record(topic, text)

    def move(self, agent: Agent, phase: Phase) -> None:
        agent.phase, agent.since = phase, self.now

    def kill_workers(self, agents: list[Agent], show_stack: bool = False) -> None:
        """Ends the workers' processes. Their agents stay, and are given new workers."""
        self.send([agent for agent in agents if not agent.worker.exited], m.Kill(show_stack=show_stack))
        for agent in agents:
            self.move(agent, Phase.IDLE if agent.worker.exited else Phase.KILLING)

    def release(self, agent: Agent) -> None:
        if self.state.agents.pop(agent.id, None):
            self.move(agent, Phase.DONE)
            self.actions.append(ReleaseAgent(agent.id))

    def finish(self, outcome: Outcome, reason: str | None = None) -> None:
        """Every way out of a job comes through here. closing.py then stores the last files and releases the agents."""
        state = self.state
        if state.outcome is None:
            if outcome == "cancelled":
                reason = " ".join(filter(None, [state.cancelled_for, reason])) or None
            if outcome == "failed" and reason and state.not_installed:
                reason += f"\n\nThe script ran without its packages. {state.not_installed}"
            state.outcome = outcome, reason and _sentence(reason)
            state.closing, state.agents = Closing(self.now, state.agents), {}
            state.enter(JobPhase.CLOSING)


def _sentence(text: str) -> str:
    return text[0].upper() + text[1:]
