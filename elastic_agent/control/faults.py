"""Finds lost agents, and counts losses and the script's own failures, which have separate limits.

How the job recovers from either is up to its mode.
"""

from __future__ import annotations

import math
import signal

from elastic_agent.control import placement
from elastic_agent.control.context import Context
from elastic_agent.control.preparing import installs
from elastic_agent.control.state import Agent, Incident, Phase, State
from elastic_agent.protocol import messages as m

MOST_SETBACKS = 8
MOST_STRIKES = 3
STRIKE_LASTS = 6 * 3600.0
_MOST_FAILED_STARTS = 30
# A tick this late means that the driver stalled, so the agents' silence proves nothing.
_LATE_TICK = 0.25
# A failure is forgotten after so many seconds of training or so many steps, and a hang after the last of these.
_FAILURE_SECONDS, _FAILURE_STEPS, _HANG_SECONDS = 3600.0, 1000, 6 * 3600.0


def watch(context: Context) -> None:
    state, timeout = context.state, context.state.spec.heartbeat_timeout
    _count_time(context)
    state.stalled_since_tick = False
    for agent in list(state.agents.values()):
        if agent.id in state.agents and agent.hello and context.now - agent.heard > timeout:
            lose_agent(context, agent, f"no heartbeat for {timeout:g} s")
    _forget_old_incidents(state)


def lose_agent(context: Context, agent: Agent, cause: str) -> None:
    state, phase, held_state = context.state, agent.phase, agent in context.state.mode.holders
    state.unconfirmed_nodes.add(agent.node.id)
    if phase is Phase.REQUESTED:
        context.warn_once(f"A worker could not start on node {agent.node.address}: {cause}.")
        state.retry_at[agent.node.id] = context.now + placement.PAUSE_AFTER_FAILED_START
        # Starts that fail together count once, or one wave of preemptions could end a large job.
        if context.now >= state.failed_start_at + placement.PAUSE_AFTER_FAILED_START:
            state.failed_starts, state.failed_start_at = state.failed_starts + 1, context.now
    elif phase is not Phase.DONE:
        context.record("loss", f"Lost {agent}{at_step(state)}: {cause}.")
        state.setbacks = 0
    context.release(agent)
    state.mode.on_loss(context, phase)
    state.total_losses += held_state and not state.mode.holders and agent.node.id not in state.notices
    installs.note_loss(context, agent, cause)
    if state.failed_starts > _MOST_FAILED_STARTS and not state.agents:
        context.finish("failed", f"Workers keep failing to start: {cause}.")


def note_crash(context: Context, agent: Agent, exited: m.Exited) -> None:
    """A worker has exited with an error. That is the script's failure, unless something killed it from outside."""
    state, phase = context.state, agent.phase
    context.move(agent, Phase.IDLE)
    if agent.worker.failing:
        fail(context, agent, "raised an exception", agent.worker.failing.traceback, phase)
    elif -exited.code in (signal.SIGKILL, signal.SIGTERM):
        # A node that goes down may take the worker a moment before its agent.
        name, peers = signal.Signals(-exited.code).name, state.mode.holders
        context.record("loss", f"Lost the script of {agent}{at_step(state)}: it got {name}.")
        state.mode.on_loss(context, phase)
        strike(context, agent, peers if state.sharded else state.mode.holders)
        cause = f"The script keeps getting {name}, which often means that its node is out of memory."
        count_setback(context, f"{cause} {state.mode.memory_advice}")
    else:
        how = f"exited with code {exited.code}" if exited.code >= 0 else f"died of signal {-exited.code}"
        fail(context, agent, how, exited.detail, phase)


def fail(context: Context, agent: Agent, how: str, detail: str, phase: Phase | None = None) -> None:
    """Counts a failure toward --max-failures. `phase` is the one in which the worker failed, if it has left that."""
    state, allowed = context.state, context.state.spec.max_failures
    state.failures += 1
    state.recent_failures.append(incident(context))
    count, advice = len(state.recent_failures), ""
    if agent.worker.failing and (kind := agent.worker.failing.exhausted):
        how, advice = f"ran out of {kind} memory", f" {state.mode.memory_advice}"
    if count > allowed:
        return context.finish("failed", f"{agent} {how}, and --max-failures is {allowed}.{advice}\n{detail}".rstrip())
    summary = detail.strip().rpartition("\n")[2]
    context.record("failure", f"{agent} {how}. Retry {count} of {allowed}. {summary}".rstrip())
    state.mode.on_failure(context, phase or agent.phase)


def strike(context: Context, agent: Agent, healthy: list[Agent]) -> None:
    """Holds a hang or a kill against the agent's node, and excludes a node that has had too many."""
    state, node = context.state, agent.node
    if sum(other.node.id != node.id for other in healthy) < state.fewest_workers:
        return  # Too few workers are fine without this node, so the script is as likely to be at fault.
    state.strikes = [each for each in state.strikes if context.now - each[1] < STRIKE_LASTS] + [(node.id, context.now)]
    elsewhere = [each for each in state.strikes if each[0] != node.id]
    if len(state.strikes) - len(elsewhere) >= MOST_STRIKES:
        minutes, state.strikes = placement.EXCLUDED_FOR / 60, elsewhere
        placement.exclude(context, agent, f"Node {node.address} keeps failing. It is avoided for {minutes:g} minutes.")


def count_setback(context: Context, reason: str) -> None:
    """Ends a job that keeps being interrupted at the same step with no loss to explain it."""
    context.state.setbacks += 1
    if context.state.setbacks > MOST_SETBACKS * max(1, len(context.state.agents)):
        context.finish("failed", f"The job is not getting past step {context.state.furthest_step}. {reason}")


def incident(context: Context) -> Incident:
    return Incident(context.now, context.state.trained_for, context.state.step)


def _forget_old_incidents(state: State) -> None:
    """Failures and hangs are forgotten once the job has long got past them, so that unrelated ones do not add up."""
    saved_at, saved_step = state.checkpoints.committed_at, state.checkpoints.step

    def is_old(each: Incident, seconds: float, steps: float = math.inf) -> bool:
        # Without a later checkpoint, the job will meet a bug at that step again, however long the way back takes.
        if saved_at is None or saved_at <= each.time or (saved_step is not None and saved_step <= each.step + 1):
            return False
        return state.trained_for - each.trained_for > seconds or (saved_step or 0) > each.step + steps

    state.recent_failures = [
        each for each in state.recent_failures if not is_old(each, _FAILURE_SECONDS, _FAILURE_STEPS)
    ]
    state.recent_hangs = [each for each in state.recent_hangs if not is_old(each, _HANG_SECONDS)]


def excuse_stall(context: Context) -> None:
    """Runs before every event, since what piled up during a stall may be handled ahead of the late tick.

    The driver reads its connections between any two ticks, so a late one still counts as much as a tick can. Otherwise
    a driver on a busy head, whose ticks are all late, would never find a silent node.
    """
    state = context.state
    if state.last_tick is not None and context.now - state.last_tick > _LATE_TICK:
        counted, state.stalled_since_tick = 0.0 if state.stalled_since_tick else _LATE_TICK, True
        _excuse_silence(context, _count_time(context) - counted)


def take_over(context: Context) -> None:
    """This driver has just been started from the journal of one that died."""
    state = context.state
    for agent in state.in_phase(Phase.REQUESTED):  # The order to start it may have died too.
        context.release(agent)
    state.last_tick = context.now
    _excuse_silence(context, math.inf)
    context.record("warning", f"The driver died and has been restarted{at_step(state)}. Its workers carry on.")


def _count_time(context: Context) -> float:
    state = context.state
    elapsed = 0.0 if state.last_tick is None else context.now - state.last_tick
    state.last_tick = context.now
    state.trained_for += elapsed * bool(state.mode.holders)
    return elapsed


def _excuse_silence(context: Context, seconds: float) -> None:
    """Time in which the driver could not listen counts toward no timeout."""

    def later(time: float) -> float:
        return min(context.now, time + seconds)

    state = context.state
    for agent in state.agents.values():
        worker = agent.worker
        agent.heard, worker.heard, worker.progressed_at = map(later, (agent.heard, worker.heard, worker.progressed_at))
        if worker.exited:
            agent.since = later(agent.since)
    if state.network.round:
        state.network.began_at, state.network.trouble_at = later(state.network.began_at), None
    state.cancelled_at = state.cancelled_at and later(state.cancelled_at)
    state.mode.postpone(later)


def at_step(state: State) -> str:
    """The words " at step N" for a log entry, or nothing if the script has not said how far it is."""
    return f" at step {state.step}" if state.mode.reports_steps or state.step else ""
