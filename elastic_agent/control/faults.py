"""Losses and the script's own failures, which have separate budgets."""

from __future__ import annotations

import math
import signal

from elastic_agent.control import decay, oom, placement
from elastic_agent.control.context import Context
from elastic_agent.control.inplace import generations
from elastic_agent.control.state import RUNNING_SCRIPT, Phase, State, Worker
from elastic_agent.protocol import messages as m

_REGROUP_DEADLINE = 120.0
MOST_SETBACKS = 8
MOST_STRIKES = 3
STRIKE_LASTS = 6 * 3600.0
AVOIDED_FOR = 1800.0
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
    for worker in list(state.workers.values()):
        if worker.id in state.workers and worker.hello and context.now - worker.heard > timeout:
            lose_worker(context, worker, f"no heartbeat for {timeout:g} s")
    _blame_unexplained_exit(context)
    if (broken := state.generations.broken) and context.now - broken[0] > timeout:
        context.record("warning", f"{broken[1]} No worker was lost, so the job regroups.")
        # A newcomer that its peers cannot reach must not keep them from training.
        for worker in [w for w in state.members if not w.script.entered] if state.holders else []:
            placement.bar(context, worker, f"{worker} could not join. {_CHECK_NETWORK}", placement.PAUSE_AFTER_PROBLEM)
        interrupt(context)
        _count_setback(context, f"{broken[1]} {_CHECK_NETWORK}")
    _restart_stragglers(context)


def take_over(context: Context) -> None:
    """This driver has just been started from the journal of one that died."""
    state = context.state
    for worker in state.in_phase(Phase.REQUESTED):  # The order to start it may have died too.
        context.release(worker)
    state.last_tick = context.now
    _excuse_silence(context, math.inf)
    context.record("warning", f"The driver died and has been restarted{at_step(state)}. Its workers carry on.")


def _excuse_silence(context: Context, seconds: float) -> None:
    """Time in which the driver could not listen counts against nobody."""

    def later(time: float) -> float:
        return min(context.now, time + seconds)

    current = context.state.generations
    for worker in context.state.workers.values():
        worker.heard, worker.script.heard = later(worker.heard), later(worker.script.heard)
        worker.script.progressed_at = later(worker.script.progressed_at)
        if worker.script.exited:
            worker.since = later(worker.since)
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
    for worker in state.members if state.generations.live else []:
        since = min(worker.since, broken[0]) if broken else worker.since
        if worker.script.exited and context.now - since > state.spec.heartbeat_timeout:
            return note_crash(context, worker, worker.script.exited)


def lose_worker(context: Context, worker: Worker, cause: str) -> None:
    state, phase = context.state, worker.phase
    state.suspect_nodes.add(worker.node.id)
    if phase is Phase.REQUESTED:
        context.warn_once(f"A worker could not start on node {worker.node.address}: {cause}.")
        state.barred_until[worker.node.id] = context.now + placement.PAUSE_AFTER_FAILED_START
        state.failed_starts += 1
    elif phase is not Phase.DONE:
        context.record("loss", f"Lost {worker}{at_step(state)}: {cause}.")
        state.setbacks = 0
        last = state.holders == [worker] and not state.in_phase(Phase.LEAVING)
        last |= worker.phase is Phase.SETTING_UP and not state.elastic  # A gang always goes back to its last save.
        last |= state.sharded and worker in state.holders
        state.total_losses += last and worker.node.id not in state.warnings
    context.release(worker)
    _after_script_lost(context, phase)
    if state.failed_starts > _MOST_FAILED_STARTS and not state.workers:
        context.finish("failed", f"Workers keep failing to start: {cause}.")


def note_broken(context: Context, broken: m.Broken) -> None:
    """Usually the loss that explains it is reported a moment later."""
    current = context.state.generations
    # Once the loop is over, no collective needs the driver's help: the script that it fails under reports that.
    if broken.generation >= current.floor and current.broken is None and not context.state.loop_over:
        current.broken = context.now, broken.reason


def note_failing(context: Context, worker: Worker, failing: m.Failing) -> None:
    worker.script.failing = failing
    if failing.broken is None and failing.exhausted == "GPU" and oom.is_too_small(context.state, worker):
        context.state.avoided_until[worker.node.id] = context.now + AVOIDED_FOR
        lose_worker(context, worker, f"its GPU of {worker.script.gpu_memory / 2**30:.0f} GiB ran out of memory")
        context.record(
            "warning",
            f"Node {worker.node.address} is avoided for {AVOIDED_FOR / 60:g} minutes, and larger GPUs train on. "
            "Take its kind out of the cluster, or give the next job a smaller micro_batch.",
        )
    elif failing.broken is None:
        fail(context, worker, "raised an exception", failing.traceback)


def restart_casualties(context: Context) -> None:
    """Scripts that are out of the loop, so cannot regroup, when a loss reaches them. It is not their failure."""
    floor = context.state.generations.floor
    for worker in context.state.members:
        script = worker.script
        hit = (script.left and script.entered < floor) or (script.failing and (script.failing.broken or 0) < floor)
        if hit and worker.phase is Phase.MEMBER:
            context.record("info", f"Restarting {worker}: the loss reached the script's own code.")
            context.kill_scripts([worker])
            _after_script_lost(context, Phase.MEMBER)


def note_crash(context: Context, worker: Worker, exited: m.Exited) -> None:
    phase = worker.phase
    context.move(worker, Phase.IDLE)
    if phase is Phase.LEAVING and worker.script.failing and not worker.script.raised:
        # A loss reached its own code. If the script is at fault instead, the members fail in the same collective.
        _after_script_lost(context, phase)
    elif worker.script.failing:
        fail(context, worker, "raised an exception", worker.script.failing.traceback, phase)
    elif -exited.code in (signal.SIGKILL, signal.SIGTERM):
        # A node that goes down may take the script a moment before its worker.
        name = signal.Signals(-exited.code).name
        context.record("loss", f"Lost the script of {worker}{at_step(context.state)}: it got {name}.")
        peers = context.state.holders
        _after_script_lost(context, phase)
        _strike(context, worker, peers if context.state.sharded else context.state.holders)
        cause = f"The script keeps getting {name}, which often means that its node is out of memory."
        _count_setback(context, f"{cause} {oom.remedy(context.state)}")
    else:
        how = f"exited with code {exited.code}" if exited.code >= 0 else f"died of signal {-exited.code}"
        fail(context, worker, how, exited.detail, phase)


def fail(context: Context, worker: Worker, how: str, detail: str, phase: Phase | None = None) -> None:
    state, allowed = context.state, context.state.spec.max_failures
    state.failures += 1
    state.recent_failures.append(decay.incident(state, context.now))
    count = len(state.recent_failures)
    advice = ""
    if worker.script.failing and (kind := worker.script.failing.exhausted):
        how, advice = f"ran out of {kind} memory", f" {oom.remedy(state)}"
    if count > allowed:
        context.finish("failed", f"{worker} {how}, and --max-failures is {allowed}.{advice}\n{detail}".rstrip())
        return
    summary = detail.strip().rpartition("\n")[2]
    context.record("failure", f"{worker} {how}. Retry {count} of {allowed}. {summary}".rstrip())
    if state.members and (phase or worker.phase) not in (Phase.MEMBER, Phase.LEAVING):
        context.kill_scripts(state.in_phase(Phase.SETTING_UP))  # They would fail alike, and count again.
    else:
        state.retrying = True
        restart_all(context)


def restart_all(context: Context) -> None:
    """The one fallback: every script starts again, from the newest checkpoint."""
    state = context.state
    context.kill_scripts(state.in_phase(*RUNNING_SCRIPT))
    for worker in state.in_phase(Phase.DONE):
        context.move(worker, Phase.IDLE)
    generations.end_generation(context)
    state.restarts += 1
    state.loop_over, state.final, state.gang = False, None, None


def restart_hung(context: Context, hung: list[Worker]) -> None:
    state = context.state
    context.kill_scripts(hung, show_stack=True)
    if state.gang:
        sound = [worker for worker in state.gang_members if worker not in hung]
        restart_all(context)
    else:
        peers = state.holders
        interrupt(context)
        sound = peers if state.sharded else state.holders
    for worker in {worker.node.id: worker for worker in hung}.values():
        _strike(context, worker, sound)
    _count_setback(context, "Its scripts keep hanging: see their stacks in the log, or raise --step-timeout.")


def _strike(context: Context, worker: Worker, sound: list[Worker]) -> None:
    """Only if the sound workers can train on without the node. Otherwise the script is as likely at fault."""
    state, node = context.state, worker.node
    if sum(other.node.id != node.id for other in sound) < state.fewest_workers:
        return
    state.strikes = [strike for strike in state.strikes if context.now - strike[1] < STRIKE_LASTS] + [
        (node.id, context.now)
    ]
    elsewhere = [strike for strike in state.strikes if strike[0] != node.id]
    if len(state.strikes) - len(elsewhere) >= MOST_STRIKES:
        context.record("warning", f"Node {node.address} keeps failing. It is avoided for {AVOIDED_FOR / 60:g} minutes.")
        state.avoided_until[node.id], state.strikes = context.now + AVOIDED_FOR, elsewhere
        context.release(worker)


def _after_script_lost(context: Context, phase: Phase) -> None:
    state = context.state
    if generations.depends_on(state, phase):
        interrupt(context)
    elif phase in RUNNING_SCRIPT and (not state.elastic or state.in_phase(Phase.DONE)):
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
        context.kill_scripts([worker for worker in state.members if worker.script.left])
        # Those that were on their way out may be the last to have the state.
        if all(_may_be_lost(context, holder) for holder in state.holders):
            generations.recall_leavers(context)
        generations.end_generation(context)


def _may_be_lost(context: Context, worker: Worker) -> bool:
    state = context.state
    return worker.node.id in state.suspect_nodes or context.now - worker.heard > state.spec.heartbeat_timeout / 2


def _count_setback(context: Context, reason: str) -> None:
    context.state.setbacks += 1
    if context.state.setbacks > MOST_SETBACKS * max(1, len(context.state.workers)):
        context.finish("failed", f"The job is not getting past step {context.state.furthest_step}. {reason}")


def stragglers(state: State) -> list[Worker]:
    current = state.generations
    # A planned generation has no deadline: it begins whenever the step ends.
    if current.number != current.floor or state.loop_over:
        return []
    return [worker for worker in state.members if worker.script.arrived < current.number]


def _restart_stragglers(context: Context) -> None:
    state = context.state
    late = stragglers(state) if context.now - state.generations.ordered_at > _REGROUP_DEADLINE else []
    if late and any(worker not in late for worker in state.holders):
        for worker in late:
            context.record("warning", f"Restarting {worker}: it did not regroup within {_REGROUP_DEADLINE:g} s.")
        context.kill_scripts(late)
        interrupt(context)


def at_step(state: State) -> str:
    """A script that has not called `init()` need not say how far it is."""
    return f" at step {state.step}" if state.elastic or state.step else ""
