"""Workers that leave on purpose: at a step boundary, or after a checkpoint if the rest could not carry on."""

from __future__ import annotations

from elastic_agent.control.context import Context
from elastic_agent.control.inplace import generations, selection
from elastic_agent.control.state import Agent, Phase, without

# So close to its deadline, a worker that has not reached a step boundary is dropped where it is.
LAST_MOMENT = 0.5


def see_off(context: Context) -> None:
    state = context.state
    if state.loop_over:
        return
    if (leavers := state.in_phase(Phase.LEAVING)) and generations.settled(state):
        for agent in leavers:
            if not (state.saves.open and agent.worker.save_request == state.saves.open.request):  # Or it uploads.
                _dismiss(context, agent)
    if state.notices and not state.halting:
        for agent in state.members + state.in_phase(Phase.LEAVING):
            warning = state.notices.get(agent.node.id)
            due = warning and context.now >= warning.deadline - LAST_MOMENT and agent.id in state.agents
            if due and any(holder.node.id not in state.notices for holder in state.holders):
                needed = generations.depends_on(state, agent.phase)
                _dismiss(context, agent)
                if needed:
                    generations.end_generation(context)


def after_halt(context: Context) -> None:
    """The checkpoint is committed and the members stand still. Ending the generation wakes those that stay."""
    for agent in context.state.evacuees & context.state.agents.keys():
        _dismiss(context, context.state.agents[agent])
    context.state.evacuees.clear()
    generations.end_generation(context)


def plan_evacuation(context: Context) -> None:
    state = context.state
    state.evacuees &= {agent.id for agent in state.members}
    if state.holders and not state.loop_over:
        wanted = selection.wanted(state, context.now)
        if not selection.can_carry_on(state, wanted):
            state.evacuees |= {agent.id for agent in without(state.members, wanted)}


def _dismiss(context: Context, agent: Agent) -> None:
    state = context.state
    if agent.node.id in state.notices:
        context.record("loss", f"{agent} left at step {state.step}, ahead of its preemption.")
    else:
        why = "spot nodes are back" if agent.node.id in state.grant.on_demand_nodes else "the job has enough"
        why = "others cannot reach it" if any(agent.node.id in pair for pair in state.network.cut) else why
        context.record("info", f"Gave up {agent} at step {state.step}: {why}.")
    context.release(agent)
