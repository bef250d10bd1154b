"""Who should be training: members come first, and warned or on-demand ones only fill gaps."""

from __future__ import annotations

from elastic_agent.control import preemption
from elastic_agent.control.state import Agent, Phase, State

# Workers that are due this close together leave together.
_TOGETHER = 5.0


def choose(state: State, candidates: list[Agent], now: float) -> list[Agent]:
    """The unwarned ones that the job has room for. Earlier candidates come first."""
    draining = preemption.draining(state, now)
    candidates = [agent for agent in candidates if agent.node.id not in state.network.excluded]
    unwarned = [agent for agent in candidates if agent.node.id not in state.notices]
    spot = [agent for agent in unwarned if agent.node.id not in state.grant.on_demand_nodes]
    # A node that is only at risk keeps its place, and is no part of the fleet's sums.
    lasting = [agent.id for agent in spot if agent.node.id not in draining]
    beyond_share = set() if state.grant.share is None else set(lasting[state.grant.share :])
    chosen = [agent for agent in spot if agent.id not in beyond_share][: state.most_workers]
    on_demand = [agent for agent in unwarned if agent.node.id in state.grant.on_demand_nodes]
    return chosen + on_demand[: max(0, state.fewest_workers - len(chosen))]


def wanted(state: State, now: float) -> list[Agent]:
    """In rank order."""
    members = state.members
    candidates = members + state.in_phase(Phase.READY)
    chosen = choose(state, candidates, now)
    on_demand = [a for a in candidates if a.node.id in state.grant.on_demand_nodes and a.node.id not in state.notices]
    staying = _warned_with_time(state, now, saving_first=not can_carry_on(state, chosen))
    gaps = max(len(members), state.fewest_workers) - len(chosen)
    if chosen and not state.sharded and not any(agent.worker.entered for agent in chosen):
        # One stays to hand the state over, if there is room for it.
        gaps, staying = max(gaps, 1), staying or [agent for agent in on_demand if agent.worker.entered]
    chosen += staying[: max(0, min(gaps, state.most_workers - len(chosen)))]
    kept = {agent.id for agent in chosen[: state.allowed(len(chosen))]}
    return [agent for agent in candidates if agent.id in kept]


def can_carry_on(state: State, roster: list[Agent]) -> bool:
    if state.sharded and not {*state.members} <= {*roster}:
        return False
    return len(roster) >= state.fewest_workers and any(agent.worker.entered for agent in roster)


def any_expected(state: State, starting: list[Agent]) -> bool:
    """Whether one is worth waiting for."""
    return any(map(state.expects, starting))


def _warned_with_time(state: State, now: float, saving_first: bool) -> list[Agent]:
    times = {a.id: preemption.leave_at(state, a, saving_first) for a in state.members if a.node.id in state.notices}
    cutoff = now + _TOGETHER * any(time <= now for time in times.values())
    return [state.agents[agent] for agent in sorted(times, key=lambda a: -times[a]) if times[agent] > cutoff]
