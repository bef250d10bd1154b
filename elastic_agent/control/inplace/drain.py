"""Workers that leave on purpose: at a step boundary, or after a checkpoint if the rest could not carry on."""

from __future__ import annotations

from elastic_agent.control.context import Turn
from elastic_agent.control.inplace import generations, selection
from elastic_agent.control.state import Phase, Worker, without

# So close to its deadline, a worker that has not reached a step boundary is dropped where it is.
LAST_MOMENT = 0.5


def see_off(turn: Turn) -> None:
    state = turn.state
    if state.loop_over:
        return
    if (leavers := state.in_phase(Phase.LEAVING)) and generations.settled(state):
        for worker in leavers:
            if not (state.saves.open and worker.script.save_request == state.saves.open.request):  # Or it uploads.
                _dismiss(turn, worker)
    if state.warnings and not state.halting:
        for worker in state.members + state.in_phase(Phase.LEAVING):
            warning = state.warnings.get(worker.node.id)
            due = warning and turn.now >= warning.deadline - LAST_MOMENT and worker.id in state.workers
            if due and any(holder.node.id not in state.warnings for holder in state.holders):
                needed = generations.depends_on(state, worker.phase)
                _dismiss(turn, worker)
                if needed:
                    generations.end_generation(turn)


def after_halt(turn: Turn) -> None:
    """The checkpoint is committed and the members stand still. Ending the generation wakes those that stay."""
    for worker in turn.state.evacuees & turn.state.workers.keys():
        _dismiss(turn, turn.state.workers[worker])
    turn.state.evacuees.clear()
    generations.end_generation(turn)


def plan_evacuation(turn: Turn) -> None:
    state = turn.state
    state.evacuees &= {worker.id for worker in state.members}
    if state.holders and not state.loop_over:
        wanted = selection.wanted(state, turn.now)
        if not selection.can_carry_on(state, wanted):
            state.evacuees |= {worker.id for worker in without(state.members, wanted)}


def _dismiss(turn: Turn, worker: Worker) -> None:
    state = turn.state
    if worker.node.id in state.warnings:
        turn.record("loss", f"{worker} left at step {state.step}, ahead of its preemption.")
    else:
        why = "spot nodes are back" if worker.node.id in state.grant.on_demand_nodes else "the job has enough"
        why = "others cannot reach it" if any(worker.node.id in pair for pair in state.network.cut) else why
        turn.record("info", f"Gave up {worker} at step {state.step}: {why}.")
    turn.release(worker)
