"""Releases workers that leave on purpose: at a step boundary, or after a checkpoint if the rest could not carry on."""

from __future__ import annotations

from typing import TYPE_CHECKING

from elastic_agent.control import checkpointing
from elastic_agent.control.context import Context
from elastic_agent.control.inplace import groups, selection
from elastic_agent.control.state import Agent, without

if TYPE_CHECKING:
    from elastic_agent.control.inplace.mode import InPlaceMode

# This close to its deadline, a worker that has not reached a step boundary is dropped where it is.
LAST_MOMENT = 0.5


def advance(context: Context, mode: InPlaceMode) -> None:
    state, checkpoints = context.state, context.state.checkpoints
    mode.evacuees &= {agent.id for agent in mode.members}
    if state.loop_over:
        return
    if mode.holders and not selection.can_carry_on(mode, wanted := selection.wanted(mode, context.now)):
        mode.evacuees |= {agent.id for agent in without(mode.members, wanted)}
    elif not mode.holders and any(agent.node.id in state.grant.unsuitable for agent in mode.members):
        # They have no state to save, and must not share a generation with workers in the job's new zone.
        for agent in mode.members:
            _dismiss(context, agent)
        mode.end_generation(context)
    if (leavers := mode.leavers) and mode.settled:
        for agent in leavers:
            if not (checkpoints.open and agent.id in checkpoints.asked):  # Or else it is still uploading its shard.
                _dismiss(context, agent)
    if state.notices and not mode.halting:
        _drop_late_workers(context, mode)
    if checkpoints.open and not checkpoints.asked <= {agent.id for agent in mode.connected}:
        # A leaver has gone after its last step, but before its shard was stored.
        if checkpoints.open.halt:
            mode.end_generation(context)
        else:
            checkpointing.withdraw_request(context)


def after_halt(context: Context, mode: InPlaceMode) -> None:
    """The checkpoint is committed and the members stand still. The next generation wakes those that stay."""
    for number in mode.evacuees & context.state.agents.keys():
        _dismiss(context, context.state.agents[number])
    mode.evacuees.clear()
    mode.end_generation(context)


def _drop_late_workers(context: Context, mode: InPlaceMode) -> None:
    state = context.state
    for agent in mode.members + mode.leavers:
        notice = state.notices.get(agent.node.id)
        due = notice and context.now >= notice.deadline - LAST_MOMENT and agent.id in state.agents
        if due and any(holder.node.id not in state.notices for holder in mode.holders):
            needed = mode.depends_on(agent.phase)
            _dismiss(context, agent)
            if needed:
                mode.end_generation(context)


def _dismiss(context: Context, agent: Agent) -> None:
    state = context.state
    if groups.spares(context, agent):
        return
    if agent.node.id in state.notices:
        context.record("loss", f"{agent} left at step {state.step}, ahead of its preemption.")
    else:
        why = "spot nodes are back" if agent.node.id in state.grant.on_demand_nodes else "the job has enough"
        why = "others cannot reach it" if any(agent.node.id in pair for pair in state.network.cut) else why
        if agent.node.id in state.grant.unsuitable:
            stays = agent.node.machine and agent.node.machine.zone == state.grant.zone
            why = "another job needs its type" if stays else f"the job moves to {state.grant.zone}"
        why = "too few others can be had" if state.hopeless else why
        context.record("info", f"Gave up {agent} at step {state.step}: {why}.")
    context.release(agent)
