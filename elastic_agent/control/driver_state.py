"""What a driver must remember so that another can take its place: the state, and what is still under way.

No action may be carried out, and no message confirmed, before the journal has a copy that holds it. A driver that
starts from that copy has then forgotten only what nobody has seen, and what the agents will tell it again.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from elastic_agent.control import actions, events, machine
from elastic_agent.control.state import JobPhase, State
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.exchange import Exchange


@dataclass
class DriverState:
    state: State
    exchanges: dict[int, Exchange] = field(default_factory=dict)  # By agent, until it is released.
    commits: list[actions.StorageAction] = field(default_factory=list)  # They finish in this order.

    def is_new(self, agent: int, number: int, message: m.Message) -> bool:
        """Whether a message from an agent is to be handled, and is not a repeat."""
        if not (exchange := self.exchanges.get(agent)):
            return False
        if isinstance(message, m.Beat):
            exchange.confirm(message.received)
        return exchange.is_new(number)

    def handle(self, event: events.Event, now: float) -> list[actions.Action]:
        if isinstance(event, events.Committed | events.VersionCommitted | events.CheckpointsListed | events.LockStored):
            del self.commits[0]
        return [self._note(action) for action in machine.decide(self.state, event, now)]

    def resume(self, now: float) -> list[actions.Action]:
        """What a restarted driver does first. Unconfirmed messages follow as each agent connects again."""
        unfinished = () if self.state.over else tuple(self.commits)
        return [*unfinished, *self.handle(events.DriverRestarted(), now)]

    def give_up(self, reason: str) -> list[actions.Action]:
        """Ends the job without asking the state machine, which may be what failed."""
        state, agents = self.state, self.exchanges.keys() | self.state.agents.keys()
        if not state.outcome or (state.closing and state.outcome[0] == "succeeded"):
            state.outcome = "failed", reason
        state.closing = None
        state.enter(JobPhase.ENDED)
        state.agents.clear()
        self.exchanges.clear()
        return [actions.ReleaseAgent(agent) for agent in sorted(agents)]

    def _note(self, action: actions.Action) -> actions.Action:
        match action:
            case actions.StartAgent():
                self.exchanges[action.agent] = Exchange()
            case actions.ReleaseAgent():
                del self.exchanges[action.agent]
            case actions.Commit() | actions.CommitVersion() | actions.ListCheckpoints() | actions.StoreLock():
                self.commits.append(action)
            case actions.Send():
                agents = tuple(agent for agent in action.agents if agent in self.exchanges)
                numbers = tuple(self.exchanges[agent].number(action.message) for agent in agents)
                return actions.Send(agents, action.message, numbers)
        return action
