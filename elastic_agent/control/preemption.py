"""Warned nodes, and how long their workers can safely go on."""

from __future__ import annotations

from elastic_agent.control.context import Context
from elastic_agent.control.state import Agent, Phase, Preemption, State
from elastic_agent.protocol import messages as m

# Assumed until one has been measured.
_UNKNOWN_STEP = 5.0
_UNKNOWN_SAVE = 15.0
# A node that outlives its notice by this much, as after a stray SIGTERM, is used again.
_WARNING_EXPIRES = 60.0
_REBALANCE_EXPIRES = 1800.0


def note_watch(context: Context, agent: Agent, watch: m.NoticeReport) -> None:
    state, node = context.state, agent.node
    if watch.blind and not agent.blind:
        context.record("warning", f"Node {node.address} cannot see preemption notices: {watch.blind.rstrip('.')}.")
    agent.blind = watch.blind
    if watch.seconds_left is not None:
        warn(context, node.id, watch.seconds_left, watch.source or "its cloud")
    elif watch.rebalance and node.id not in state.at_risk:
        context.record("notice", f"Node {node.address} is at risk. Saving a checkpoint and asking for a replacement.")
        state.at_risk[node.id], state.saves.due = context.now, context.now


def warn(context: Context, node: str, seconds: float, source: str) -> None:
    state, seconds = context.state, max(0.0, seconds)
    if known := state.notices.get(node):
        known.deadline = min(known.deadline, context.now + seconds)
        return
    # Clocks and clouds are not exact, so part of a long notice is never used.
    state.notices[node] = Preemption(context.now + seconds, slack=min(10.0, max(1.0, seconds / 5)))
    if here := [agent for agent in state.agents.values() if agent.node.id == node]:
        context.record("notice", f"Node {here[0].node.address} goes in {seconds:.0f} s, says {source}.")
        state.saves.due = context.now  # In case the rest go too. It also shows how long a save takes.


def tidy(context: Context) -> None:
    state = context.state
    state.notices = {
        node: each for node, each in state.notices.items() if context.now < each.deadline + _WARNING_EXPIRES
    }
    # Under any other script, all ranks stand or fall together.
    idle = (Phase.REQUESTED, Phase.IDLE, *((Phase.SETTING_UP, Phase.READY, Phase.KILLING) if state.elastic else ()))
    for agent in state.in_phase(*idle):
        if agent.node.id in state.notices:
            context.release(agent)


def draining(state: State, now: float) -> frozenset[str]:
    at_risk = (node for node, since in state.at_risk.items() if now - since < _REBALANCE_EXPIRES)
    avoided = (node for node, until in state.excluded_until.items() if now < until)
    return frozenset([*state.notices, *at_risk, *avoided, *state.network.excluded])


def leave_at(state: State, agent: Agent, saving_first: bool) -> float:
    """Time for the step in progress and one more, and for a save in progress and one more."""
    warning = state.notices[agent.node.id]
    needed = 2 * (_UNKNOWN_STEP if state.step_time is None else state.step_time)
    if saving_first:
        needed += 2 * (state.saves.duration or _UNKNOWN_SAVE)
    return warning.deadline - warning.slack - needed
