"""Keeps an agent in the phase PREPARING until its node has all that the job needs."""

from __future__ import annotations

from elastic_agent.control.context import Context
from elastic_agent.control.state import UNPREPARED, Agent, Need, Phase, State


def begin(context: Context, agent: Agent) -> None:
    state = context.state
    agent.needs = [Need.PACKAGES] * bool(state.packages) + [Need.DATA] * bool(state.spec.data)
    context.move(agent, Phase.PREPARING if agent.needs else Phase.IDLE)


def meet(context: Context, agent: Agent, need: Need) -> None:
    agent.needs.remove(need)
    if not agent.needs:
        context.move(agent, Phase.IDLE)


def waiting_for(state: State, need: Need) -> list[Agent]:
    return [agent for agent in state.agents.values() if need in agent.needs]


def prepared(state: State) -> int:
    return len(state.agents) - len(state.in_phase(*UNPREPARED))


def give_up_node(context: Context, node: str, pause: float) -> None:
    """Releases all of the node's agents that wait, since each would take its turn at the same work."""
    context.state.retry_at[node] = context.now + pause
    for agent in context.state.in_phase(Phase.PREPARING):
        if agent.node.id == node:
            context.release(agent)
