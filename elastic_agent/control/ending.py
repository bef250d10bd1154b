"""The end of the loop, of the scripts, and of a cancelled job."""

from __future__ import annotations

import signal

from elastic_agent.control import checkpointing, faults
from elastic_agent.control.budget import stop_allowance
from elastic_agent.control.context import Context
from elastic_agent.control.inplace import generations
from elastic_agent.control.state import RUNNING, Agent, Phase
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.manifest import CheckpointId

# A rank that left the loop alone may be on its way to report an exception, which says more.
_DIVERGENCE_GRACE = 10.0


def note_ended(context: Context, agent: Agent, ended: m.Ended) -> None:
    state = context.state
    agent.worker.ended = ended
    if ended.generation < state.generations.floor or _diverged(context):
        return
    voters = state.members + state.in_phase(Phase.LEAVING)  # The loop may end before a planned change.
    through = {a.id: e for a in voters if (e := a.worker.ended) and e.generation == ended.generation}
    if len(through) < ended.world_size:
        return
    state.loop_over, state.step = True, ended.step
    state.saves.open = state.generations.broken = None
    context.kill_workers([other for other in state.in_phase(*RUNNING) if other.id not in through])
    generations.recall_leavers(context)
    if ended.saved:
        state.final = ended.saved.checkpoint
        checkpointing.commit(context, [each.saved for each in through.values() if each.saved])
    else:
        context.send(state.members, m.Proceed())


def note_committed(context: Context, checkpoint: CheckpointId) -> None:
    if checkpoint == context.state.final:
        context.state.final = None
        context.send(context.state.members, m.Proceed())


def note_exit(context: Context, agent: Agent, exited: m.Exited) -> None:
    state = context.state
    if agent.phase is Phase.KILLING:
        context.move(agent, Phase.IDLE)
    elif _diverged(context) and (
        exited.code in (0, -signal.SIGABRT) or (agent.worker.failing and not _thrown_out(context))
    ):
        # Ranks in different parts of the script meet in collectives that do not match, and gloo aborts.
        _refuse_divergence(context)
    elif agent.worker.failing and not agent.worker.raised and agent.phase is Phase.MEMBER:
        # The loss that broke its group may be heard of only after this.
        agent.worker.exited, agent.since = exited, context.now
    elif exited.code != 0:
        faults.note_crash(context, agent, exited)
    elif state.loop_over or state.reference is None:
        context.move(agent, Phase.DONE)
        if not state.in_phase(*RUNNING):
            context.finish("succeeded")
    else:
        phase = agent.phase
        context.move(agent, Phase.IDLE)
        faults.fail(context, agent, "exited while its peers had steps to take", exited.detail, phase)


def check(context: Context) -> None:
    state = context.state
    if state.reference and not state.loop_over and (done := state.in_phase(Phase.DONE)):
        faults.fail(context, done[0], "exited while its peers had steps to take", "", Phase.MEMBER)
    if _diverged(context):
        state.diverged_at = context.now if state.diverged_at is None else state.diverged_at
        broken = not _thrown_out(context) and state.generations.broken
        if (
            context.now - state.diverged_at > _DIVERGENCE_GRACE
            or any(agent.worker.left and agent.worker.ended for agent in state.members)
            or (broken and context.now - max(broken[0], state.diverged_at) > state.spec.heartbeat_timeout / 2)
        ):
            _refuse_divergence(context)
    else:
        state.diverged_at = None
    if state.cancelled_at is not None:
        allowed = stop_allowance(state)
        gang_busy = (state.gang and state.gang.started_at is not None) or state.sync.capture or state.sync.committing
        if not (state.holders or gang_busy) or (state.loop_over and state.final is None):
            context.finish("cancelled")
        elif context.now - state.cancelled_at > allowed:
            context.finish("cancelled", f"No last checkpoint was saved within {allowed:.0f} s.")


def _diverged(context: Context) -> bool:
    """Some rank has left the loop at a point that another has gone past."""
    workers = [agent.worker for agent in context.state.members]
    left = [worker.position for worker in workers if worker.left]
    return bool(left) and min(left) < max(worker.position for worker in workers)


def _thrown_out(context: Context) -> bool:
    """A failed collective ends the loop too, on some ranks a step sooner, and its cause may be heard of only later."""
    failings = [agent.worker.failing for agent in context.state.members if agent.worker.left]
    return all(failing and failing.broken is not None for failing in failings)


def _refuse_divergence(context: Context) -> None:
    leaver = min((a for a in context.state.members if a.worker.left), key=lambda agent: agent.worker.position)
    context.finish(
        "failed",
        f"{leaver} left the steps loop at step {leaver.worker.position[0]} while its peers went on. "
        "Call job.stop() instead of `break`: all workers agree on that.",
    )
