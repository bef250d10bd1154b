"""Records notices: word that a node will be taken at a deadline, or only that it is at risk.

Agents pass on what their node's watcher sees (autoscaler/notices/), and Ray's draining nodes come with each survey. A
new source of notices needs nothing here. A new kind of notice is a field of `NoticeReport`, which `note_report` records
in the state. The mode's `drain` then gets the workers off the node in time.
"""

from __future__ import annotations

from elastic_agent.control import checkpointing
from elastic_agent.control.context import Context
from elastic_agent.control.state import Agent, Preemption, State
from elastic_agent.protocol import messages as m

# A notice is forgotten this long after its deadline. A node is then used again, unless its cloud repeats the notice.
_NOTICE_EXPIRES = 60.0
_RISK_EXPIRES = 1800.0


def note_report(context: Context, agent: Agent, report: m.NoticeReport) -> None:
    state, node = context.state, agent.node
    if report.blind and not agent.blind:
        context.record("warning", f"Node {node.address} cannot see preemption notices: {report.blind.rstrip('.')}.")
    agent.blind = report.blind
    if report.seconds_left is not None:
        note_preemption(context, node.id, report.seconds_left, report.source or "its cloud")
    elif report.rebalance and node.id not in state.at_risk:
        context.record("notice", f"Node {node.address} is at risk. Saving a checkpoint and asking for a replacement.")
        state.at_risk[node.id] = context.now
        checkpointing.save_soon(context)


def note_preemption(context: Context, node: str, seconds: float, source: str) -> None:
    state, seconds = context.state, max(0.0, seconds)
    if known := state.notices.get(node):
        known.deadline = min(known.deadline, context.now + seconds)
        return
    # Clocks and clouds are not exact, so part of a long notice is never used.
    state.notices[node] = Preemption(context.now + seconds, slack=min(10.0, max(1.0, seconds / 5)))
    if here := [agent for agent in state.agents.values() if agent.node.id == node]:
        context.record("notice", f"Node {here[0].node.address} goes in {seconds:.0f} s, says {source}.")
        checkpointing.save_soon(context)  # In case the other nodes go too. It also shows how long a checkpoint takes.


def release_unneeded(context: Context) -> None:
    """Forgets expired notices, and releases the agents that nobody depends on from nodes that the job is leaving."""
    state = context.state
    state.notices = {
        node: each for node, each in state.notices.items() if context.now < each.deadline + _NOTICE_EXPIRES
    }
    for agent in state.in_phase(*state.mode.unneeded_phases):
        if agent.node.id in state.notices or agent.node.id in state.grant.unsuitable:
            context.release(agent)


def draining(state: State, now: float) -> frozenset[str]:
    """The nodes that get no new agent, and that the fleet is to replace."""
    excluded = (node for node, until in state.excluded_until.items() if now < until)
    return frozenset([*state.notices, *only_at_risk(state, now), *excluded, *state.network.excluded])


def only_at_risk(state: State, now: float) -> frozenset[str]:
    """The nodes that are at risk and have no deadline."""
    at_risk = frozenset(node for node, since in state.at_risk.items() if now - since < _RISK_EXPIRES)
    return at_risk.difference(state.notices)
