"""Follows a script through several `job.steps` loops. training/succession.py is the workers' side of this."""

from __future__ import annotations

from typing import TYPE_CHECKING

from elastic_agent.control.context import Context
from elastic_agent.control.inplace import joining
from elastic_agent.control.state import RUNNING, Agent
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.manifest import CheckpointId

if TYPE_CHECKING:
    from elastic_agent.control.inplace.mode import InPlaceMode


def environment(mode: InPlaceMode) -> dict[str, str]:
    """Tells a new worker which loops to pass over. A loop's end kills all other workers, so none is out of date."""
    return {m.LOOP_ENDS_VARIABLE: " ".join(each.folder for each in mode.loop_ends)} if mode.loop_ends else {}


def note_next(context: Context, mode: InPlaceMode, agent: Agent, ready: m.Ready) -> None:
    """Once all members have come to the next loop, the job trains again, in a new generation."""
    state, members = context.state, mode.members
    agent.worker.next_loop = ready
    if not all(member.worker.next_loop for member in members):
        return
    for member in members:
        worker = member.worker
        if difference := joining.difference_of(worker.next_loop or ready, ready):
            reason = f"In the next loop, the data of {member} differs from that of {agent}: {difference}."
            return context.finish("failed", f"{reason} Give every rank the same data and batch sizes.")
        worker.next_loop, worker.ended, worker.left = None, None, False
    assert mode.loop_end
    mode.loop_ends += (mode.loop_end,)
    state.reference, state.total_steps = ready, ready.total_steps
    context.record("info", f"Loop {len(mode.loop_ends) + 1} begins at step {state.step}.")
    context.send(members, m.NextLoop(loop_ends=mode.loop_ends))
    mode.end_generation(context)


def restart_in(context: Context, mode: InPlaceMode, loop_ends: tuple[CheckpointId, ...]) -> None:
    """Nobody has the state, and the workers have come to another loop than the checkpoint's."""
    mode.loop_ends = loop_ends
    context.record("info", f"The checkpoint belongs to loop {len(loop_ends) + 1}, so the scripts start again for it.")
    context.kill_workers(context.state.in_phase(*RUNNING))
    mode.end_generation(context)
