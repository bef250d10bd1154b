"""Ends scripts that show no sign of work, so that they do not hold their nodes for ever. See --idle-timeout."""

from __future__ import annotations

from elastic_agent.control import faults, placement
from elastic_agent.control.context import Context
from elastic_agent.control.state import Agent, Phase, State
from elastic_agent.protocol import messages as m

# Time for the stacks to reach the log before the job ends.
_STACKS_WITHIN = 2.0
# In the loop, hangs.py comes first. This is for what it lets pass, such as an `every` function that never returns.
_SHORTEST_IN_LOOP = 900.0
_NOTICED_AFTER = 5.0


def seconds_idle(agent: Agent, now: float) -> float:
    """Its processes have been idle, and it has reported no progress."""
    return min(agent.worker.idle, now - agent.worker.progressed_at)


def stuck_for(state: State, now: float) -> float | None:
    """How long all of the scripts that the job waits for have been idle, if that is longer than a step explains."""
    seconds = min((seconds_idle(agent, now) for agent in _awaited(state)), default=0.0)
    return seconds if seconds > max(_NOTICED_AFTER, 3 * (state.step_time or 0) * _in_loop(state)) else None


def watch(context: Context) -> None:
    state, limit = context.state, context.state.spec.idle_timeout
    if limit is None:
        return
    if state.given_up and context.now - state.given_up[0] > _STACKS_WITHIN:
        return context.finish("failed", state.given_up[1])
    if state.elastic and state.holders:
        for agent in state.in_phase(Phase.SETTING_UP):
            if seconds_idle(agent, context.now) >= limit and len(state.holders) >= state.fewest_workers:
                _drop_newcomer(context, agent, limit)
    awaited, limit = _awaited(state), max(limit, _SHORTEST_IN_LOOP * _in_loop(state))
    if state.given_up or not awaited or any(seconds_idle(agent, context.now) < limit for agent in awaited):
        return
    cause = f"has shown no sign of work for {limit:g} s (--idle-timeout)"
    for agent in awaited:
        agent.worker.progressed_at = context.now
    if _in_loop(state):
        if not state.spec.step_timeout:
            context.record("loss", f"Restarting all scripts{faults.at_step(state)}: each {cause}. Their stacks follow.")
            faults.restart_hung(context, awaited)
    elif all(agent.worker.returned for agent in awaited):
        context.record("warning", f"The script has run to its end, but a thread or exit handler {cause}. It is ended.")
        context.send(awaited, m.Kill(show_stack=True, as_finished=True))
    else:
        place = "after its loop" if state.loop_over else "before its loop" if state.elastic else "on any worker"
        advice = "Its stacks are in the log. If it is meant to wait that long, raise --idle-timeout."
        state.given_up = context.now, f"The script {cause} {place}. {advice}"
        context.send(awaited, m.ShowStacks())


def _in_loop(state: State) -> bool:
    left = state.loop_over or all(agent.worker.left for agent in state.holders)
    return state.elastic and state.generations.live and bool(state.holders) and not left


def _awaited(state: State) -> list[Agent]:
    """A rank may rightly wait for another, so only all of them together count as stuck."""
    if state.gang or not (state.generations.live or state.loop_over):
        return state.in_phase(Phase.SETTING_UP)
    return state.members


def _drop_newcomer(context: Context, agent: Agent, limit: float) -> None:
    """Its peers got through the same set-up, so its node is the likely cause."""
    if agent.worker.given_up_at is None:
        agent.worker.given_up_at = context.now
        context.send([agent], m.ShowStacks())
    elif context.now - agent.worker.given_up_at > _STACKS_WITHIN:
        reason = f"{agent} has shown no sign of work in its set-up for {limit:g} s (--idle-timeout), and is given up."
        context.state.excluded_until[agent.node.id] = context.now + faults.EXCLUDED_FOR
        placement.bar(context, agent, reason, faults.EXCLUDED_FOR)
