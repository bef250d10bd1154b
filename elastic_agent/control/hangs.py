"""Finds a rank whose process lives but does not train. It has started fewer collectives than those that wait for it."""

from __future__ import annotations

from elastic_agent.control import decay, faults
from elastic_agent.control.context import Context
from elastic_agent.control.restart.state import Gang
from elastic_agent.control.state import Agent, Phase, State
from elastic_agent.protocol import messages as m

_SHORTEST_TIMEOUT = 60.0
# A gang's restart costs the steps since its last save. This is still within NCCL's own ten minutes.
_SHORTEST_FOR_GANG = 300.0
_STEPS_IN_TIMEOUT = 20
# When all ranks stand still alike, a restart costs steps and the cause may be their data, so the default waits longer.
_ALL_ALIKE = 10
_REPORT_LASTS = 2.0
_MISMATCH_SHOWS = 5.0


def timeout(state: State) -> float:
    """The default doubles after each hang, so that a step that is only slow gets through in the end."""
    adaptive: float = max(_SHORTEST_TIMEOUT, _STEPS_IN_TIMEOUT * (state.step_time or _SHORTEST_TIMEOUT))
    if state.gang:
        step_times = [agent.worker.stall[1].step_time or 0 for agent in state.gang_members if agent.worker.stall]
        adaptive = max(_SHORTEST_FOR_GANG, _STEPS_IN_TIMEOUT * max(step_times, default=0))
    return state.spec.step_timeout or adaptive * float(2 ** min(len(state.recent_hangs), 5))


def watch(context: Context) -> None:
    state = context.state
    if state.gang:
        hung = _hung_in_gang(context, state.gang)
    elif odd := _mismatched(state, context.now):
        advice = "Every rank must make the same collective calls, so none may stand under `if job.rank == 0`."
        return context.finish("failed", f"{odd} waits in a collective that its peers have not called. {advice}")
    else:
        # A cancel and a notice have deadlines. A halt to move the state out of a partition has none.
        ending = state.loop_over or (state.halting and (state.cancelled_at is not None or state.notices))
        hung = _hung(state, context.now) if state.generations.live and not ending else []
    if not hung:
        return
    waited = timeout(state)
    state.recent_hangs.append(decay.incident(state, context.now))
    for agent in hung:
        cause = f"it made no progress for {waited:g} s (--step-timeout)"
        who = f"all scripts, because of {agent}" if state.gang else agent
        context.record("loss", f"Restarting {who}{faults.at_step(state)}: {cause}. Its stack follows.")
    faults.restart_hung(context, hung)


def _mismatched(state: State, now: float) -> Agent | None:
    """Ranks whose collectives have the same number and are of different kinds would wait for each other for ever."""
    if not state.generations.live or state.loop_over or any(agent.worker.left for agent in state.holders):
        return None
    stalls = {}
    for agent in state.holders:
        heard, stall = agent.worker.stall or (0.0, None)
        if not stall or heard < now - _REPORT_LASTS or stall.excused or stall.seconds < _MISMATCH_SHOWS:
            return None
        if agent.worker.entered < state.generations.floor:
            return None
        stalls[agent] = stall
    sums = {stall.collectives for stall in stalls.values() if stall.summing}
    return next((agent for agent, stall in stalls.items() if not stall.summing and stall.collectives in sums), None)


def _hung(state: State, now: float) -> list[Agent]:
    ranks, limit = state.holders + state.in_phase(Phase.LEAVING), timeout(state)
    unaware = any(max(agent.worker.arrived, agent.worker.entered) < state.generations.floor for agent in ranks)
    if unaware and now - state.generations.ordered_at < limit:  # They may still report the wait for a lost rank.
        return []
    since = max(now - _REPORT_LASTS, state.generations.ordered_at)
    stalls = {agent.id: stall[1] for agent in ranks if (stall := agent.worker.stall) and stall[0] > since}
    if any(stall.excused for stall in stalls.values()) or any(agent.worker.left for agent in ranks):
        return []
    if not stalls:  # They all hold the GIL.
        mute = all(agent.worker.heard < now - limit - _REPORT_LASTS for agent in ranks)
        return ranks if state.spec.step_timeout and mute else []
    front = max(stall.collectives for stall in stalls.values())
    if min(stall.seconds for stall in stalls.values() if stall.collectives == front) < limit:
        return []
    behind = [agent for agent in ranks if agent.id not in stalls or stalls[agent.id].collectives < front]
    if state.spec.step_timeout:
        return [a for a in behind or ranks if a.id not in stalls or stalls[a.id].seconds >= limit]
    if behind:
        return [agent for agent in behind if _idle(stalls.get(agent.id), limit)]
    return ranks if all(_idle(stall, _ALL_ALIKE * limit) for stall in stalls.values()) else []


def _hung_in_gang(context: Context, gang: Gang) -> list[Agent]:
    """Nothing is known of the script's loop, so a rank is hung only while no rank makes progress."""
    state, ranks = context.state, context.state.gang_members
    if gang.launched_at is None or gang.trouble_at is not None or (gang.stop and gang.stop.deadline is not None):
        return []
    stalls = {a: a.worker.stall[1] for a in ranks if a.worker.stall and a.phase is Phase.SETTING_UP}
    if len(stalls) < len(ranks) or any(s.excused for s in stalls.values()):
        return []
    limit, silences = timeout(state), {agent: context.now - agent.worker.heard for agent in ranks}
    mute = [agent for agent in ranks if silences[agent] > _REPORT_LASTS]  # They hold the GIL.
    still = [stall.seconds + (silences[agent] if agent in mute else 0) for agent, stall in stalls.items()]
    if not any(stall.training for stall in stalls.values()) or min(still) < limit:
        return []
    awaited = _awaited({agent: stall for agent, stall in stalls.items() if agent not in mute})
    if state.spec.step_timeout:
        return mute + awaited or ranks
    if mute or not awaited or not all(_idle(stalls[agent], limit) for agent in awaited):
        return []
    if all(stalls[agent].in_step for agent in awaited):
        return awaited
    context.warn_once(
        f"{awaited[0]} keeps the others waiting and shows no sign of work. It is outside a training step, where it "
        "may be waiting on purpose, so it is left until --idle-timeout. Give --step-timeout a time to restart it."
    )
    return []


def _awaited(stalls: dict[Agent, m.Stalled]) -> list[Agent]:
    """Those that are behind in some process group, and wait for nobody in another."""
    least: dict[str, int] = {}
    most: dict[str, int] = {}
    for stall in stalls.values():
        for group, count in stall.groups.items():
            least[group], most[group] = min(count, least.get(group, count)), max(count, most.get(group, count))
    return [
        agent
        for agent, stall in stalls.items()
        if any(count < most[group] for group, count in stall.groups.items())
        and all(count == least[group] for group, count in stall.groups.items())
    ]


def _idle(stall: m.Stalled | None, seconds: float) -> bool:
    """A rank that holds the GIL sends no report, and counts as busy."""
    return stall is not None and stall.idle >= seconds
