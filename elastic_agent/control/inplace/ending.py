"""Handles the end of the training loop and the workers' exits, and refuses a script whose ranks end it differently."""

from __future__ import annotations

import signal
from typing import TYPE_CHECKING

from elastic_agent.control import checkpointing, faults, gpus
from elastic_agent.control.context import Context
from elastic_agent.control.state import RUNNING, Agent, JobPhase, Phase
from elastic_agent.protocol import messages as m

if TYPE_CHECKING:
    from elastic_agent.control.inplace.mode import InPlaceMode

# A rank that left the loop alone may be on its way to report an exception, which says more.
_DIVERGENCE_GRACE = 10.0
_EXITED_EARLY = "exited while its peers had steps to take"


def note_ended(context: Context, mode: InPlaceMode, agent: Agent, ended: m.Ended) -> None:
    state = context.state
    agent.worker.ended = ended
    if ended.generation < mode.floor or _diverged(mode):
        return
    ranks = mode.members + mode.leavers  # The loop may end before a planned generation begins.
    through = {a: e for a in ranks if (e := a.worker.ended) and e.generation == ended.generation}
    if len(through) < ended.world_size:
        return
    state.enter(JobPhase.FINISHING)
    state.step, mode.broken_at = ended.step, None
    checkpointing.withdraw_request(context)
    context.kill_workers([other for other in state.in_phase(*RUNNING) if other not in through])
    mode.recall_leavers(context)
    mode.loop_end = ended.saved.checkpoint if ended.saved else state.files.checkpoint
    if ended.saved:
        mode.final = ended.saved.checkpoint
        checkpointing.commit(context, [each.saved for each in through.values() if each.saved])
    else:
        context.send(mode.members, m.Proceed())


def note_exit(context: Context, mode: InPlaceMode, agent: Agent, exited: m.Exited) -> None:
    state, worker, phase = context.state, agent.worker, agent.phase
    thrown_out = worker.failing and not worker.raised
    if _diverged(mode) and (exited.code in (0, -signal.SIGABRT) or (worker.failing and not _all_thrown_out(mode))):
        # Ranks in different parts of the script meet in collectives that do not match, and gloo aborts.
        _refuse_divergence(context, mode)
    elif thrown_out and phase is Phase.MEMBER:
        # The driver may hear of the loss that broke its collective only after this.
        worker.exited, agent.since = exited, context.now
    elif thrown_out and phase is Phase.LEAVING and exited.code:
        # A loss reached its own code. If the script is at fault instead, the members fail in the same collective.
        context.move(agent, Phase.IDLE)
        mode.on_loss(context, phase)
    elif exited.code:
        if not gpus.blames_for_crash(context, agent, exited):
            faults.note_crash(context, agent, exited)
    elif state.loop_over or state.reference is None:
        context.move(agent, Phase.DONE)
        if not state.in_phase(*RUNNING):
            context.finish("succeeded")
    else:
        context.move(agent, Phase.IDLE)
        faults.fail(context, agent, _EXITED_EARLY, exited.detail, phase)


def check(context: Context, mode: InPlaceMode) -> None:
    state = context.state
    if state.reference and not state.loop_over and (done := state.in_phase(Phase.DONE)):
        faults.fail(context, done[0], _EXITED_EARLY, "", Phase.MEMBER)
    if not _diverged(mode):
        mode.diverged_at = None
        return
    mode.diverged_at = context.now if mode.diverged_at is None else mode.diverged_at
    broken_at = None if _all_thrown_out(mode) else mode.broken_at
    if (
        context.now - mode.diverged_at > _DIVERGENCE_GRACE
        or any(agent.worker.left and agent.worker.ended for agent in mode.members)
        or (broken_at is not None and context.now - max(broken_at, mode.diverged_at) > state.spec.heartbeat_timeout / 2)
    ):
        _refuse_divergence(context, mode)


def _diverged(mode: InPlaceMode) -> bool:
    """Whether some rank has left the loop at a point that another has gone past."""
    workers = [agent.worker for agent in mode.members]
    left = [worker.position for worker in workers if worker.left]
    return bool(left) and min(left) < max(worker.position for worker in workers)


def _all_thrown_out(mode: InPlaceMode) -> bool:
    """Whether the ranks that left the loop did so because a collective failed, which some notice a step sooner."""
    return all(agent.worker.failing and not agent.worker.raised for agent in mode.members if agent.worker.left)


def _refuse_divergence(context: Context, mode: InPlaceMode) -> None:
    leaver = min((agent for agent in mode.members if agent.worker.left), key=lambda agent: agent.worker.position)
    context.finish(
        "failed",
        f"{leaver} left the steps loop at step {leaver.worker.position[0]} while its peers went on. "
        "Call job.stop() instead of `break`: all workers agree on that.",
    )
