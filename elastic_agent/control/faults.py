"""Losses and the script's own failures, which have separate budgets."""

from __future__ import annotations

import math
import signal

from elastic_agent.control import decay, oom, placement
from elastic_agent.control.context import Context
from elastic_agent.control.inplace import generations
from elastic_agent.control.state import RUNNING, Agent, Phase, State
from elastic_agent.protocol import messages as m

_REGROUP_DEADLINE = 120.0
MOST_SETBACKS = 8
MOST_STRIKES = 3
STRIKE_LASTS = 6 * 3600.0
EXCLUDED_FOR = 1800.0
_MOST_FAILED_STARTS = 30
# A tick this late means that the driver stalled, and the workers' silence proves nothing.
_LATE_TICK = 0.25
_CHECK_NETWORK = "Check that the nodes can reach each other on any TCP port."


def excuse_stall(context: Context) -> None:
    """Before any event, since what piled up during a stall may be handled ahead of the late tick."""
    state = context.state
    if state.last_tick is not None and context.now - state.last_tick > _LATE_TICK:
        _excuse_silence(context, _count_time(context))


def _count_time(context: Context) -> float:
    state = context.state
    elapsed = 0.0 if state.last_tick is None else context.now - state.last_tick
    state.last_tick = context.now
    state.trained_for += elapsed * bool(state.holders or state.gang)
    return elapsed


def watch(context: Context) -> None:
    state, timeout = context.state, context.state.spec.heartbeat_timeout
    _count_time(context)
    for agent in list(state.agents.values()):
        if agent.id in state.agents and agent.hello and context.now - agent.heard > timeout:
            lose_agent(context, agent, f"no heartbeat for {timeout:g} s")
    _blame_unexplained_exit(context)
    if (broken := state.generations.broken) and context.now - broken[0] > timeout:
        context.record("warning", f"{broken[1]} No worker was lost, so the job regroups.")
        # A newcomer that its peers cannot reach must not keep them from training.
        for agent in [a for a in state.members if not a.worker.entered] if state.holders else []:
            placement.bar(context, agent, f"{agent} could not join. {_CHECK_NETWORK}", placement.PAUSE_AFTER_PROBLEM)
        interrupt(context)
        _count_setback(context, f"{broken[1]} {_CHECK_NETWORK}")
    _restart_stragglers(context)


def take_over(context: Context) -> None:
    """This driver has just been started from the journal of one that died."""
    state = context.state
    for agent in state.in_phase(Phase.REQUESTED):  # The order to start it may have died too.
        context.release(agent)
    state.last_tick = context.now
    _excuse_silence(context, math.inf)
    context.record("warning", f"The driver died and has been restarted{at_step(state)}. Its workers carry on.")


def _excuse_silence(context: Context, seconds: float) -> None:
    """Time in which the driver could not listen counts against nobody."""

    def later(time: float) -> float:
        return min(context.now, time + seconds)

    current = context.state.generations
    for agent in context.state.agents.values():
        agent.heard, agent.worker.heard = later(agent.heard), later(agent.worker.heard)
        agent.worker.progressed_at = later(agent.worker.progressed_at)
        if agent.worker.exited:
            agent.since = later(agent.since)
    if (network := context.state.network).round:
        network.began_at, network.trouble_at = later(network.began_at), None
    current.ordered_at = later(current.ordered_at)
    current.broken = current.broken and (later(current.broken[0]), current.broken[1])
    context.state.sync.pattern.postpone(later)
    if (gang := context.state.gang) and gang.trouble_at is not None:
        gang.trouble_at = later(gang.trouble_at)
    if gang and (stop := gang.stop) and stop.deadline is not None and not stop.warned:
        stop.since, stop.deadline = later(stop.since), stop.deadline + later(stop.since) - stop.since
    context.state.cancelled_at = context.state.cancelled_at and later(context.state.cancelled_at)
    context.state.diverged_at = context.state.diverged_at and later(context.state.diverged_at)


def _blame_unexplained_exit(context: Context) -> None:
    """A script ended because a collective failed, and no loss has turned up."""
    state, broken = context.state, context.state.generations.broken
    for agent in state.members if state.generations.live else []:
        since = min(agent.since, broken[0]) if broken else agent.since
        if agent.worker.exited and context.now - since > state.spec.heartbeat_timeout:
            return note_crash(context, agent, agent.worker.exited)


def lose_agent(context: Context, agent: Agent, cause: str) -> None:
    state, phase = context.state, agent.phase
    state.unconfirmed_nodes.add(agent.node.id)
    if phase is Phase.REQUESTED:
        context.warn_once(f"A worker could not start on node {agent.node.address}: {cause}.")
        state.retry_at[agent.node.id] = context.now + placement.PAUSE_AFTER_FAILED_START
        state.failed_starts += 1
    elif phase is not Phase.DONE:
        context.record("loss", f"Lost {agent}{at_step(state)}: {cause}.")
        state.setbacks = 0
        last = state.holders == [agent] and not state.in_phase(Phase.LEAVING)
        last |= agent.phase is Phase.SETTING_UP and not state.elastic  # A gang always goes back to its last save.
        last |= state.sharded and agent in state.holders
        state.total_losses += last and agent.node.id not in state.notices
    context.release(agent)
    _after_script_lost(context, phase)
    if state.failed_starts > _MOST_FAILED_STARTS and not state.agents:
        context.finish("failed", f"Workers keep failing to start: {cause}.")


def note_broken(context: Context, broken: m.Broken) -> None:
    """Usually the loss that explains it is reported a moment later."""
    current = context.state.generations
    # Once the loop is over, no collective needs the driver's help: the script that it fails under reports that.
    if broken.generation >= current.floor and current.broken is None and not context.state.loop_over:
        current.broken = context.now, broken.reason


def note_failing(context: Context, agent: Agent, failing: m.Failing) -> None:
    agent.worker.failing = failing
    if failing.broken is None and failing.exhausted == "GPU" and oom.is_too_small(context.state, agent):
        context.state.excluded_until[agent.node.id] = context.now + EXCLUDED_FOR
        lose_agent(context, agent, f"its GPU of {agent.worker.gpu_memory / 2**30:.0f} GiB ran out of memory")
        context.record(
            "warning",
            f"Node {agent.node.address} is avoided for {EXCLUDED_FOR / 60:g} minutes, and larger GPUs train on. "
            "Take its kind out of the cluster, or give the next job a smaller micro_batch.",
        )
    elif failing.broken is None:
        fail(context, agent, "raised an exception", failing.traceback)


def restart_casualties(context: Context) -> None:
    """Scripts that are out of the loop, so cannot regroup, when a loss reaches them. It is not their failure."""
    floor = context.state.generations.floor
    for agent in context.state.members:
        worker = agent.worker
        hit = (worker.left and worker.entered < floor) or (worker.failing and (worker.failing.broken or 0) < floor)
        if hit and agent.phase is Phase.MEMBER:
            context.record("info", f"Restarting {agent}: the loss reached the script's own code.")
            context.kill_workers([agent])
            _after_script_lost(context, Phase.MEMBER)


def note_crash(context: Context, agent: Agent, exited: m.Exited) -> None:
    phase = agent.phase
    context.move(agent, Phase.IDLE)
    if phase is Phase.LEAVING and agent.worker.failing and not agent.worker.raised:
        # A loss reached its own code. If the script is at fault instead, the members fail in the same collective.
        _after_script_lost(context, phase)
    elif agent.worker.failing:
        fail(context, agent, "raised an exception", agent.worker.failing.traceback, phase)
    elif -exited.code in (signal.SIGKILL, signal.SIGTERM):
        # A node that goes down may take the script a moment before its worker.
        name = signal.Signals(-exited.code).name
        context.record("loss", f"Lost the script of {agent}{at_step(context.state)}: it got {name}.")
        peers = context.state.holders
        _after_script_lost(context, phase)
        _strike(context, agent, peers if context.state.sharded else context.state.holders)
        cause = f"The script keeps getting {name}, which often means that its node is out of memory."
        _count_setback(context, f"{cause} {oom.remedy(context.state)}")
    else:
        how = f"exited with code {exited.code}" if exited.code >= 0 else f"died of signal {-exited.code}"
        fail(context, agent, how, exited.detail, phase)


def fail(context: Context, agent: Agent, how: str, detail: str, phase: Phase | None = None) -> None:
    state, allowed = context.state, context.state.spec.max_failures
    state.failures += 1
    state.recent_failures.append(decay.incident(state, context.now))
    count = len(state.recent_failures)
    advice = ""
    if agent.worker.failing and (kind := agent.worker.failing.exhausted):
        how, advice = f"ran out of {kind} memory", f" {oom.remedy(state)}"
    if count > allowed:
        context.finish("failed", f"{agent} {how}, and --max-failures is {allowed}.{advice}\n{detail}".rstrip())
        return
    summary = detail.strip().rpartition("\n")[2]
    context.record("failure", f"{agent} {how}. Retry {count} of {allowed}. {summary}".rstrip())
    if state.members and (phase or agent.phase) not in (Phase.MEMBER, Phase.LEAVING):
        context.kill_workers(state.in_phase(Phase.SETTING_UP))  # They would fail alike, and count again.
    else:
        state.retrying = True
        restart_all(context)


def restart_all(context: Context) -> None:
    """The one fallback: every script starts again, from the newest checkpoint."""
    state = context.state
    context.kill_workers(state.in_phase(*RUNNING))
    for agent in state.in_phase(Phase.DONE):
        context.move(agent, Phase.IDLE)
    generations.end_generation(context)
    state.restarts += 1
    state.loop_over, state.final, state.gang = False, None, None


def restart_hung(context: Context, hung: list[Agent]) -> None:
    state = context.state
    context.kill_workers(hung, show_stack=True)
    if state.gang:
        sound = [agent for agent in state.gang_members if agent not in hung]
        restart_all(context)
    else:
        peers = state.holders
        interrupt(context)
        sound = peers if state.sharded else state.holders
    for agent in {agent.node.id: agent for agent in hung}.values():
        _strike(context, agent, sound)
    _count_setback(context, "Its scripts keep hanging: see their stacks in the log, or raise --step-timeout.")


def _strike(context: Context, agent: Agent, sound: list[Agent]) -> None:
    """Only if the sound workers can train on without the node. Otherwise the script is as likely at fault."""
    state, node = context.state, agent.node
    if sum(other.node.id != node.id for other in sound) < state.fewest_workers:
        return
    state.strikes = [strike for strike in state.strikes if context.now - strike[1] < STRIKE_LASTS] + [
        (node.id, context.now)
    ]
    elsewhere = [strike for strike in state.strikes if strike[0] != node.id]
    if len(state.strikes) - len(elsewhere) >= MOST_STRIKES:
        context.record(
            "warning", f"Node {node.address} keeps failing. It is avoided for {EXCLUDED_FOR / 60:g} minutes."
        )
        state.excluded_until[node.id], state.strikes = context.now + EXCLUDED_FOR, elsewhere
        context.release(agent)


def _after_script_lost(context: Context, phase: Phase) -> None:
    state = context.state
    if generations.depends_on(state, phase):
        interrupt(context)
    elif phase in RUNNING and (not state.elastic or state.in_phase(Phase.DONE)):
        restart_all(context)


def interrupt(context: Context) -> None:
    state = context.state
    if state.sharded and state.holders and not state.loop_over:
        context.record("info", "The model is sharded, so every script restarts from the last checkpoint.")
    if state.loop_over:
        # The lost rank's part of that code is undone, and the others have skipped it.
        context.record("info", "The code after the loop runs again on every worker.")
        restart_all(context)
    else:
        context.kill_workers([agent for agent in state.members if agent.worker.left])
        # Those that were on their way out may be the last to have the state.
        if all(_may_be_lost(context, holder) for holder in state.holders):
            generations.recall_leavers(context)
        generations.end_generation(context)


def _may_be_lost(context: Context, agent: Agent) -> bool:
    state = context.state
    return agent.node.id in state.unconfirmed_nodes or context.now - agent.heard > state.spec.heartbeat_timeout / 2


def _count_setback(context: Context, reason: str) -> None:
    context.state.setbacks += 1
    if context.state.setbacks > MOST_SETBACKS * max(1, len(context.state.agents)):
        context.finish("failed", f"The job is not getting past step {context.state.furthest_step}. {reason}")


def stragglers(state: State) -> list[Agent]:
    current = state.generations
    # A planned generation has no deadline: it begins whenever the step ends.
    if current.number != current.floor or state.loop_over:
        return []
    return [agent for agent in state.members if agent.worker.arrived < current.number]


def _restart_stragglers(context: Context) -> None:
    state = context.state
    late = stragglers(state) if context.now - state.generations.ordered_at > _REGROUP_DEADLINE else []
    if late and any(agent not in late for agent in state.holders):
        for agent in late:
            context.record("warning", f"Restarting {agent}: it did not regroup within {_REGROUP_DEADLINE:g} s.")
        context.kill_workers(late)
        interrupt(context)


def at_step(state: State) -> str:
    """A script that has not called `init()` need not say how far it is."""
    return f" at step {state.step}" if state.elastic or state.step else ""
