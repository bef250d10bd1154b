"""Scripts that have not called `init()`. Their ranks start together as a gang, and any change restarts them all."""

from __future__ import annotations

import math
import signal

from elastic_agent.control import checkpointing, faults
from elastic_agent.control.budget import stop_allowance
from elastic_agent.control.context import Context
from elastic_agent.control.inplace import generations, selection
from elastic_agent.control.restart import file_checkpoints, from_zero, restoring
from elastic_agent.control.restart.state import Gang, Stop
from elastic_agent.control.state import Agent, Phase, State
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.spec import CANCEL_DEADLINE

# How long a resize waits for the script's next save, and a joiner for others that are still starting.
NEXT_SAVE = 60.0
GATHER = 10.0
# The share of the time left that SIGTERM may wait for a save in progress.
_TIMEOUT = 0.4
_NOTICE_LAG = 0.5
_UNSAVED_WARNING = 600.0


def hear(context: Context, gang: Gang, agent: Agent, message: m.Message) -> None:
    state = context.state
    match message:
        case m.Started():
            _note_start(context, gang)
            state.distributed |= message.distributed
        case m.FirstStep():
            state.sync.trained = True
            if not agent.worker.attached:
                from_zero.note_first_step(context, gang, message)
        case m.Attached():
            _note_start(context, gang)
            agent.worker.attached, agent.worker.replaying = message.attached, None
            state.sync.adapted = state.sync.trained = state.distributed = True
        case m.Saved():
            agent.worker.saved = message
        case m.Note():
            state.notes[message.name] = message.text
        case m.StartOver():
            restoring.start_over(context)
        case m.WorldSizes():
            _note_sizes(context, gang, message)
        case m.Failing():
            agent.worker.failing = message
            _note_trouble(context, gang)


def dissolve(context: Context, gang: Gang) -> None:
    """A script has called `init()`."""
    state = context.state
    for agent in state.gang_members:
        agent.worker.rank = agent.worker.generation = None
    if gang.signalled:
        faults.restart_all(context)
    elif gang.trouble_at is not None:
        _blame(context)
    state.gang = None


def _note_sizes(context: Context, gang: Gang, suited: m.WorldSizes) -> None:
    """Limits add up, and last for the run: a script that has got past one meets it again after a restart."""
    state, listed, most = context.state, context.state.spec.world_sizes, context.state.spec.max_workers or math.inf
    state.suited_sizes = tuple(size for size in suited.sizes if size in (state.suited_sizes or suited.sizes))
    sizes = f"The script suits only a world size of {' or '.join(map(str, suited.sizes))}: {suited.reason.rstrip('.')}."
    if not any(size <= most and (size in listed or not listed) for size in state.suited_sizes):
        return context.finish("failed", f"{sizes} Give --workers one of those.")
    if sizes not in state.said:
        state.said.add(sizes)
        context.record("info", sizes)
    if len(gang.agents) not in state.suited_sizes:
        faults.restart_all(context)


def _note_start(context: Context, gang: Gang) -> None:
    if gang.started_at is None:
        state, gang.started_at = context.state, context.now
        generations.announce(context, state.launches, len(gang.agents))
        state.retrying, state.sync.gang_started = False, True


def note_exit(context: Context, gang: Gang, agent: Agent, exited: m.Exited) -> None:
    worker = agent.worker
    if agent.node.id in context.state.notices and not gang.signalled:  # It may have had SIGTERM from its node.
        _plan_stop(context, gang)
        _signal(context, gang)
    if -exited.code in (signal.SIGKILL, signal.SIGTERM) and not (gang.signalled or worker.failing):
        return faults.note_crash(context, agent, exited)
    worker.exited = exited
    context.move(agent, Phase.DONE)
    if exited.code:
        _note_trouble(context, gang)


def _note_trouble(context: Context, gang: Gang) -> None:
    gang.trouble_at = context.now if gang.trouble_at is None else gang.trouble_at


def _judge(context: Context, waited: float) -> None:
    """A loss or a notice that explains the trouble may be heard of only after it."""
    state, members = context.state, context.state.gang_members
    storing = state.sync.capture or state.sync.committing  # The job may end here, and its last save must not.
    own_fault = len(members) == 1 or any(agent.worker.raised for agent in members)
    lost = state.gang and len(members) < len(state.gang.agents)
    if lost or any(agent.node.id in state.notices for agent in members):
        faults.restart_all(context)
    elif waited > (_NOTICE_LAG if own_fault else state.spec.heartbeat_timeout + 1) and not storing:
        _blame(context)


def _blame(context: Context) -> None:
    members = context.state.gang_members
    crashed = [a for a in members if a.worker.exited and a.worker.exited.code and not a.worker.failing]
    raised = [agent for agent in members if agent.worker.raised]
    suspects = [*raised, *crashed, *(agent for agent in members if agent.worker.failing)]
    if not suspects:
        faults.restart_all(context)
    elif failing := suspects[0].worker.failing:
        faults.fail(context, suspects[0], "raised an exception", failing.traceback)
    elif exited := suspects[0].worker.exited:
        faults.note_crash(context, suspects[0], exited)


def steer(context: Context) -> None:
    state, gang = context.state, context.state.gang
    if not gang or gang.launched_at is None:
        return
    members = state.gang_members
    if len(members) < len(gang.agents) and not gang.captured_last:
        return faults.restart_all(context)  # A rank that had exited took files with it.
    if gang.trouble_at is not None and not gang.signalled:  # Being interrupted is no bug of the script's.
        return _judge(context, context.now - gang.trouble_at)
    if all(agent.phase is Phase.DONE for agent in members):
        return _end(context, gang)
    _plan_stop(context, gang)
    if gang.stop:
        _carry_out(context, gang, gang.stop)
    elif state.gang_attached:
        if state.saves.due is None:
            state.saves.due = context.now + checkpointing.interval(state)
        if context.now >= state.saves.due and not gang.request and not state.sync.capture:
            _ask_to_save(context, gang)
    elif gang.started_at is not None and context.now - gang.started_at > _UNSAVED_WARNING:
        _warn_unsaved(context)


def wanted(state: State, now: float) -> list[Agent]:
    """Those that run the script come first, and only warm ones may join them."""
    warm = [agent for agent in state.in_phase(Phase.IDLE) if agent.warm]
    chosen = selection.choose(state, state.gang_members + warm, now)
    return chosen[: state.allowed(len(chosen))]


def _plan_stop(context: Context, gang: Gang) -> None:
    state, members = context.state, context.state.gang_members
    running = [agent for agent in members if agent.phase is not Phase.DONE]
    if warned := [agent for agent in running if agent.node.id in state.notices]:
        if not (gang.stop and gang.stop.warned):
            context.record("loss", f"Stopping all scripts, ahead of the preemption of {warned[0]}.")
        _set_stop(context, gang, min(state.notices[agent.node.id].deadline for agent in warned), warned=True)
    if state.cancelled_at is not None:
        _set_stop(context, gang, state.cancelled_at + stop_allowance(state))
    if gang.stop or len(running) < len(gang.agents):
        return
    chosen = wanted(state, context.now)
    if from_zero.forbids_growth(state) and len(chosen) > len(members) >= state.fewest_workers:
        chosen = members
    if {agent.id for agent in chosen} == set(gang.agents) and len(chosen) >= state.fewest_workers:
        gang.resize_since = None
        return
    gang.resize_since = context.now if gang.resize_since is None else gang.resize_since
    waited, growing = context.now - gang.resize_since, len(chosen) > len(members)
    cold = [agent for agent in state.in_phase(Phase.REQUESTED, Phase.IDLE) if not agent.warm]
    if growing and len(chosen) < state.most_workers and waited < GATHER and selection.any_expected(state, cold):
        return
    if state.gang_attached or state.sync.saved_at > gang.resize_since or waited >= NEXT_SAVE:
        context.record("info", f"Stopping all scripts, to go from {len(members)} to {len(chosen)} workers.")
        _set_stop(context, gang, None)


def _set_stop(context: Context, gang: Gang, deadline: float | None, warned: bool = False) -> None:
    stop = gang.stop = gang.stop or Stop(context.now)
    stop.deadline = min((time for time in (stop.deadline, deadline) if time is not None), default=None)
    stop.warned |= warned


def _carry_out(context: Context, gang: Gang, stop: Stop) -> None:
    state, sync = context.state, context.state.sync
    if gang.halted:
        if not sync.capture:
            faults.restart_all(context)
    elif stop.deadline is not None and context.now >= stop.deadline:
        context.record("warning", "The scripts did not stop in time, and are killed.")
        faults.restart_all(context)
    elif gang.signalled or any(agent.worker.saved for agent in state.gang_members):
        return
    elif state.gang_attached:
        if not stop.request:
            stop.request = _ask_to_save(context, gang)
    else:
        if stop.deadline is None:
            stop.deadline = context.now + CANCEL_DEADLINE
        writing = any(agent.activity == "writing" for agent in state.gang_members)
        if not (writing or sync.held) or context.now - stop.since >= _TIMEOUT * (stop.deadline - stop.since):
            _signal(context, gang)


def _signal(context: Context, gang: Gang) -> None:
    assert gang.stop and gang.stop.deadline is not None
    sync, stirring = context.state.sync, any(agent.activity != "clean" for agent in context.state.gang_members)
    gang.signalled, gang.signalled_mid_save = True, bool(stirring or sync.capture or sync.held)
    patience = _TIMEOUT * (gang.stop.deadline - context.now)
    context.send(context.state.in_phase(Phase.SETTING_UP), m.Terminate(patience=patience))


def _ask_to_save(context: Context, gang: Gang) -> int:
    saves = context.state.saves
    saves.requests += 1
    gang.request, saves.asked_at, saves.due = saves.requests, context.now, None
    context.send(context.state.gang_members, m.Save(request=gang.request, halt=False))
    return gang.request


def _end(context: Context, gang: Gang) -> None:
    """Every rank has exited: by itself, or after SIGTERM."""
    sync = context.state.sync
    if not gang.captured_last:
        file_checkpoints.capture_last(context, gang)
    elif gang.signalled:
        if not sync.capture:
            faults.restart_all(context)
    elif not (sync.capture or sync.committing):
        context.finish("succeeded")


def _warn_unsaved(context: Context) -> None:
    if not context.state.sync.has_save:
        context.warn_once(
            f"The script has made no save in {_UNSAVED_WARNING / 60:g} minutes. Unless it saves to storage of its own, "
            "a preemption would cost all of its steps."
        )
