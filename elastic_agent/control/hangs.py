"""Finds a worker whose process lives but does not train, in either mode. See --step-timeout.

A worker that starts no collective for a while sends `Stalled` reports. The hung one has started fewer collectives than
the peers that wait for it, or sends no report at all because it holds the GIL. A host runs ahead of its GPU,
so where a GPU stands still, what counts is how many collectives the GPU has reached.
"""

from __future__ import annotations

from collections.abc import Sequence

from elastic_agent.control import faults
from elastic_agent.control.context import Context
from elastic_agent.control.mode import HangWatch
from elastic_agent.control.state import Agent, State, without
from elastic_agent.protocol import messages as m

_STEPS_IN_TIMEOUT = 20
# When all ranks stand still alike, a restart costs steps and the cause may be their data, so the default waits longer.
_ALL_ALIKE = 10
_REPORT_LASTS = 2.0
_MISMATCH_SHOWS = 5.0

Stalls = dict[Agent, m.Stalled]


def timeout(state: State) -> float:
    """The default doubles after each hang, so that a step that is only slow gets through in the end."""
    watched = state.mode.hang_watch()
    default = max(watched.shortest_timeout, _STEPS_IN_TIMEOUT * watched.step_time)
    return state.spec.step_timeout or default * float(2 ** min(len(state.recent_hangs), 5))


def watch(context: Context) -> None:
    state, watched = context.state, context.state.mode.hang_watch()
    if odd := _mismatched(watched.in_lockstep, context.now):
        advice = "Every rank must make the same collective calls, so none may stand under `if job.rank == 0`."
        return context.finish("failed", f"{odd} waits in a collective that its peers have not called. {advice}")
    since = max(context.now - _REPORT_LASTS, watched.since)
    stalls = {each: each.worker.stall for each in watched.ranks if each.worker.stall and each.worker.stalled_at > since}
    if not (stalls or (watched.ranks and state.spec.step_timeout)) or any(each.excused for each in stalls.values()):
        return
    limit = timeout(state)
    stuck = _stuck_gpus(watched, stalls, context.now, limit)
    if hung := stuck or _hung(context, watched, stalls, limit):
        state.recent_hangs.append(faults.incident(context))
        for agent in hung:
            who = f"all scripts, because of {agent}" if watched.opaque else agent
            wedged = stuck or (agent in stalls and stalls[agent].gpu_stuck_after is not None)
            cause = f"{'its GPU' if wedged else 'it'} made no progress for {limit:g} s (--step-timeout)"
            context.record("loss", f"Restarting {who}{faults.at_step(state)}: {cause}. Its stack follows.")
        # Of several GPUs that stand still, all but one may be sound. Each is checked before its next script.
        restart(context, hung, healthy=[] if len(stuck) > 1 else without(watched.ranks, hung))


def restart(context: Context, hung: list[Agent], healthy: list[Agent]) -> None:
    context.kill_workers(hung, show_stack=True)
    context.state.mode.interrupt(context)
    for agent in {agent.node.id: agent for agent in hung}.values():
        faults.strike(context, agent, healthy)
    faults.count_setback(context, "Its scripts keep hanging: see their stacks in the log, or raise --step-timeout.")


def _mismatched(ranks: Sequence[Agent], now: float) -> Agent | None:
    """Ranks whose collectives have the same number and are of different kinds would wait for each other for ever."""
    stalls: Stalls = {}
    for agent in ranks:
        stall = agent.worker.stall
        if (
            not stall
            or agent.worker.stalled_at < now - _REPORT_LASTS
            or stall.excused
            or stall.seconds < _MISMATCH_SHOWS
        ):
            return None
        stalls[agent] = stall
    sums = {stall.collectives for stall in stalls.values() if stall.summing}
    return next((agent for agent, stall in stalls.items() if not stall.summing and stall.collectives in sums), None)


def _hung(context: Context, watched: HangWatch, stalls: Stalls, limit: float) -> list[Agent]:
    """A --step-timeout is applied as given. The default restarts only workers that also show no sign of work."""
    ranks, behind = watched.ranks, _behind(stalls, all_report=len(stalls) == len(watched.ranks))
    if watched.regrouping and context.now - watched.since < limit:
        return []
    if watched.opaque and not _all_stand_still(ranks, stalls, context.now, limit):
        return []
    if not stalls:  # Every rank either trains or holds the GIL.
        return ranks if all(context.now - agent.worker.heard > limit + _REPORT_LASTS for agent in ranks) else []
    if any(stall.seconds < limit for agent, stall in stalls.items() if agent not in behind):
        return []  # The others have not waited long enough.
    suspects = [agent for agent in ranks if agent in behind or agent not in stalls]
    if context.state.spec.step_timeout:
        return [agent for agent in suspects or ranks if agent not in stalls or stalls[agent].seconds >= limit]
    idle = [agent for agent in suspects if agent in stalls and stalls[agent].idle >= limit]
    if watched.opaque:
        return idle if idle == suspects and _are_in_a_step(context, idle, stalls) else []
    return ranks if not suspects and all(stall.idle >= _ALL_ALIKE * limit for stall in stalls.values()) else idle


def _stuck_gpus(watched: HangWatch, stalls: Stalls, now: float, limit: float) -> list[Agent]:
    """In restart mode, the ranks whose GPUs stand still, unless they wait for a rank that may yet come.

    The script's own groups record no events, so a wedged GPU cannot be told from those that wait for it.
    """
    if not (watched.opaque and len(stalls) == len(watched.ranks)):
        return []
    stuck = [agent for agent, stall in stalls.items() if stall.gpu_stuck_for > max(0, limit - _REPORT_LASTS)]
    if not (stuck and _all_stand_still(watched.ranks, stalls, now, limit)):
        return []
    awaited = _behind(stalls, all_report=True) or watched.ranks
    others_idle = all(stall.idle >= limit for agent, stall in stalls.items() if agent not in stuck)
    return stuck if others_idle and all(agent in stuck for agent in awaited) else []


def _behind(stalls: Stalls, all_report: bool) -> set[Agent]:
    """The ranks that others wait for in some process group, and that wait for nobody themselves."""
    if stuck := {agent: stall.gpu_stuck_after for agent, stall in stalls.items() if stall.gpu_stuck_after is not None}:
        # Sound GPUs stop at different places behind a collective that cannot finish, so only the last are to blame.
        places = {agent: stall.collectives for agent, stall in stalls.items()} | stuck
        rear = min(places.values())
        last = {agent for agent, place in places.items() if place == rear}
        return set() if len(last) == len(places) else last if all_report else last - stuck.keys()
    if not any(stall.groups for stall in stalls.values()):  # With one group, every rank behind the first holds it up.
        front = max((stall.collectives for stall in stalls.values()), default=0)
        # In a shard group, though, the ranks that wait for its last one are behind the other groups too.
        rears: dict[object, int] = {}
        for agent, stall in stalls.items():
            key = agent.worker.group or agent
            rears[key] = min(stall.collectives, rears.get(key, front))
        return {a for a, stall in stalls.items() if stall.collectives == rears[a.worker.group or a] < front}
    counts = {agent: stall.groups for agent, stall in stalls.items()}
    least: dict[str, int] = {}
    most: dict[str, int] = {}
    for groups in counts.values():
        for group, count in groups.items():
            least[group], most[group] = min(count, least.get(group, count)), max(count, most.get(group, count))
    return {
        agent
        for agent, groups in counts.items()
        if any(count < most[group] for group, count in groups.items())
        and all(count == least[group] for group, count in groups.items())
    }


def _all_stand_still(ranks: list[Agent], fresh: Stalls, now: float, limit: float) -> bool:
    """In a loop that the driver knows nothing of, a rank counts as hung only while no rank makes progress."""
    training = False
    for agent in ranks:
        stall, silence = agent.worker.stall, 0 if agent in fresh else now - agent.worker.heard
        if not stall or stall.excused or stall.seconds + silence < limit:
            return False
        training |= stall.training
    return training


def _are_in_a_step(context: Context, idle: list[Agent], stalls: Stalls) -> bool:
    if not (in_step := all(stalls[agent].in_step for agent in idle)):
        context.warn_once(
            f"{idle[0]} keeps the others waiting and shows no sign of work. It is outside a training step, where it "
            "may be waiting on purpose, so it is left until --idle-timeout. Give --step-timeout a time to restart it."
        )
    return in_step
