"""Ends workers that show no sign of work, so that they do not hold their nodes for ever. See --idle-timeout."""

from __future__ import annotations

from elastic_agent.control import faults, hangs, placement
from elastic_agent.control.context import Context
from elastic_agent.control.state import Agent, Phase, State
from elastic_agent.protocol import messages as m

# Time for the stacks to reach the log before the job ends.
_STACKS_WITHIN = 2.0
# In the loop, hangs.py comes first. This is for what it lets pass, such as an `every` function that never returns.
_SHORTEST_IN_LOOP = 900.0
_NOTICED_AFTER = 5.0


def stuck_for(state: State, now: float) -> float | None:
    """How long all the workers that the job waits for have been idle, if that is longer than a step explains."""
    awaited, place = state.mode.awaited()
    seconds, step_time = _all_idle_for(awaited, now), (state.step_time or 0) * (place == "in its loop")
    return seconds if seconds > max(_NOTICED_AFTER, 3 * step_time) else None


def watch(context: Context) -> None:
    state, limit = context.state, context.state.spec.idle_timeout
    if limit is None:
        return
    if state.given_up and context.now - state.given_up[0] > _STACKS_WITHIN:
        return context.finish("failed", state.given_up[1])
    for agent in state.in_phase(Phase.SETTING_UP):
        if _all_idle_for([agent], context.now) >= limit and len(state.mode.holders) >= state.fewest_workers:
            _drop_newcomer(context, agent, limit)
    awaited, place = state.mode.awaited()
    limit = max(limit, _SHORTEST_IN_LOOP * (place == "in its loop"))
    if state.given_up or not awaited or _all_idle_for(awaited, context.now) < limit:
        return
    cause = f"has shown no sign of work for {limit:g} s (--idle-timeout)"
    for agent in awaited:
        agent.worker.progressed_at = context.now
    if place == "in its loop":
        if not state.spec.step_timeout:
            context.record("loss", f"Restarting all scripts{faults.at_step(state)}: each {cause}. Their stacks follow.")
            hangs.restart(context, awaited, healthy=[])
    elif all(agent.worker.returned for agent in awaited):
        context.record("warning", f"The script has run to its end, but a thread or exit handler {cause}. It is ended.")
        context.send(awaited, m.Kill(show_stack=True, as_finished=True))
    else:
        advice = "Its stacks are in the log. If it is meant to wait that long, raise --idle-timeout."
        state.given_up = context.now, f"The script {cause} {place}. {advice}"
        context.send(awaited, m.ShowStacks())


def _all_idle_for(agents: list[Agent], now: float) -> float:
    """A rank may rightly wait for another, so workers count as stuck only for as long as all of them have been idle."""
    return min((min(agent.worker.idle, now - agent.worker.progressed_at) for agent in agents), default=0.0)


def _drop_newcomer(context: Context, agent: Agent, limit: float) -> None:
    """The newcomer's peers got through the same set-up, so its node is the likely cause."""
    if agent.worker.stacks_asked_at is None:
        agent.worker.stacks_asked_at = context.now
        context.send([agent], m.ShowStacks())
    elif context.now - agent.worker.stacks_asked_at > _STACKS_WITHIN:
        reason = f"{agent} has shown no sign of work in its set-up for {limit:g} s (--idle-timeout), and is given up."
        placement.exclude(context, agent, reason)
