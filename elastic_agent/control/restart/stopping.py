"""Stops a worker group on purpose: ahead of a preemption, for a cancel, or to change its size.

Workers with a framework's adapter are asked for a checkpoint (see `RestartMode.halting`), and others get SIGTERM.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from elastic_agent.control import placement
from elastic_agent.control.budget import stop_allowance
from elastic_agent.control.context import Context
from elastic_agent.control.restart.worker_group import Stop, WorkerGroup
from elastic_agent.control.state import RUNNING, UNPREPARED, Phase
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.spec import CANCEL_DEADLINE

if TYPE_CHECKING:
    from elastic_agent.control.restart.mode import RestartMode

# How long a resize waits for the script's next save, and how long a newcomer waits for others that are starting.
NEXT_SAVE = 60.0
GATHER = 10.0
# The share of the time left that SIGTERM may wait for a save in progress.
_SHARE_FOR_SAVE = 0.4


def advance(context: Context, mode: RestartMode, group: WorkerGroup) -> None:
    plan(context, mode, group)
    if not (stop := group.stop):
        return
    if group.halted:
        if not mode.round:
            mode.restart_all(context)
    elif stop.deadline is not None and context.now >= stop.deadline:
        context.record("warning", "The scripts did not stop in time, and are killed.")
        mode.restart_all(context)
    elif not (group.signalled or mode.attached):
        if stop.deadline is None:
            stop.deadline = context.now + CANCEL_DEADLINE
        saving = mode.held or any(agent.activity == "writing" for agent in mode.members)
        if not saving or context.now - stop.since >= _SHARE_FOR_SAVE * (stop.deadline - stop.since):
            send_sigterm(context, mode, group)


def plan(context: Context, mode: RestartMode, group: WorkerGroup) -> None:
    """Decides whether the group is to stop, and by when."""
    state, running = context.state, [agent for agent in mode.members if agent.phase is not Phase.DONE]
    if draining := [agent for agent in running if agent.node.id in state.notices]:
        if not (group.stop and group.stop.for_notice):
            context.record("loss", f"Stopping all scripts, ahead of the preemption of {draining[0]}.")
        _stop_by(context, group, min(state.notices[agent.node.id].deadline for agent in draining)).for_notice = True
    if state.cancelled_at is not None:
        _stop_by(context, group, state.cancelled_at + stop_allowance(state))
    if not group.stop and len(running) == len(group.agents):
        _plan_resize(context, mode, group)


def send_sigterm(context: Context, mode: RestartMode, group: WorkerGroup) -> None:
    assert group.stop and group.stop.deadline is not None
    writing = any(agent.activity != "clean" for agent in mode.members)
    group.signalled, group.signalled_mid_save = True, bool(writing or mode.round or mode.held)
    timeout = _SHARE_FOR_SAVE * (group.stop.deadline - context.now)
    context.send(context.state.in_phase(*RUNNING), m.Terminate(timeout=timeout))


def _plan_resize(context: Context, mode: RestartMode, group: WorkerGroup) -> None:
    """Only agents with a warm spare process may join, so that the restart is short."""
    state, members = context.state, mode.members
    chosen = placement.choose(state, members + [a for a in state.in_phase(Phase.IDLE) if a.warm], context.now)
    chosen = chosen[: state.allowed(len(chosen))]
    if not mode.may_grow and len(chosen) > len(members) >= state.fewest_workers:
        chosen = members
    if set(chosen) == set(members) and len(chosen) >= state.fewest_workers:
        group.resize_since = None
        return
    group.resize_since = context.now if group.resize_since is None else group.resize_since
    waited = context.now - group.resize_since
    cold = [agent for agent in state.in_phase(Phase.IDLE) if not agent.warm]
    coming = any(map(state.expects, [*cold, *state.in_phase(*UNPREPARED)]))
    if len(members) < len(chosen) < state.most_workers and waited < GATHER and coming:
        return
    if mode.attached or mode.saved_at > group.resize_since or waited >= NEXT_SAVE:
        zone = f" in {state.grant.zone}" * any(agent.node.id in state.grant.unsuitable for agent in members)
        context.record("info", f"Stopping all scripts, to go from {len(members)} to {len(chosen)} workers{zone}.")
        group.stop = Stop(context.now)


def _stop_by(context: Context, group: WorkerGroup, deadline: float) -> Stop:
    stop = group.stop = group.stop or Stop(context.now)
    stop.deadline = deadline if stop.deadline is None else min(stop.deadline, deadline)
    return stop
