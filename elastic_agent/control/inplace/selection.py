"""Who should be training: members come first, and warned or on-demand ones only fill gaps."""

from __future__ import annotations

from elastic_agent.control import preemption
from elastic_agent.control.state import Phase, State, Worker

# Workers that are due this close together leave together.
_TOGETHER = 5.0


def choose(state: State, candidates: list[Worker], now: float) -> list[Worker]:
    """The unwarned ones that the job has room for. Earlier candidates come first."""
    draining = preemption.draining(state, now)
    candidates = [worker for worker in candidates if worker.node.id not in state.network.left_out]
    unwarned = [worker for worker in candidates if worker.node.id not in state.warnings]
    spot = [worker for worker in unwarned if worker.node.id not in state.grant.on_demand_nodes]
    # A node that is only at risk keeps its place, and is no part of the fleet's sums.
    lasting = [worker.id for worker in spot if worker.node.id not in draining]
    beyond_share = set() if state.grant.share is None else set(lasting[state.grant.share :])
    chosen = [worker for worker in spot if worker.id not in beyond_share][: state.most_workers]
    on_demand = [worker for worker in unwarned if worker.node.id in state.grant.on_demand_nodes]
    return chosen + on_demand[: max(0, state.fewest_workers - len(chosen))]


def wanted(state: State, now: float) -> list[Worker]:
    """In rank order."""
    members = state.members
    candidates = members + state.in_phase(Phase.READY)
    chosen = choose(state, candidates, now)
    on_demand = [w for w in candidates if w.node.id in state.grant.on_demand_nodes and w.node.id not in state.warnings]
    staying = _warned_with_time(state, now, saving_first=not can_carry_on(state, chosen))
    gaps = max(len(members), state.fewest_workers) - len(chosen)
    if chosen and not state.sharded and not any(worker.script.entered for worker in chosen):
        # One stays to hand the state over, if there is room for it.
        gaps, staying = max(gaps, 1), staying or [worker for worker in on_demand if worker.script.entered]
    chosen += staying[: max(0, min(gaps, state.most_workers - len(chosen)))]
    kept = {worker.id for worker in chosen[: state.allowed(len(chosen))]}
    return [worker for worker in candidates if worker.id in kept]


def can_carry_on(state: State, roster: list[Worker]) -> bool:
    if state.sharded and not {*state.members} <= {*roster}:
        return False
    return len(roster) >= state.fewest_workers and any(worker.script.entered for worker in roster)


def any_expected(state: State, starting: list[Worker]) -> bool:
    """Whether one is worth waiting for."""
    return any(map(state.expects, starting))


def _warned_with_time(state: State, now: float, saving_first: bool) -> list[Worker]:
    times = {w.id: preemption.leave_at(state, w, saving_first) for w in state.members if w.node.id in state.warnings}
    cutoff = now + _TOGETHER * any(time <= now for time in times.values())
    return [state.workers[worker] for worker in sorted(times, key=lambda w: -times[w]) if times[worker] > cutoff]
