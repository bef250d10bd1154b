"""Chooses who should be training. Members come first, and those with a notice or on demand only fill gaps."""

from __future__ import annotations

from itertools import chain
from typing import TYPE_CHECKING

from elastic_agent.control import placement
from elastic_agent.control.inplace import groups
from elastic_agent.control.state import Agent, Phase, State

if TYPE_CHECKING:
    from elastic_agent.control.inplace.mode import InPlaceMode

# Workers that are due to leave this close together leave together.
_TOGETHER = 5.0
# The seconds that a step and a checkpoint are assumed to take, until one has been measured.
_UNKNOWN_STEP, _UNKNOWN_CHECKPOINT = 5.0, 15.0


def wanted(mode: InPlaceMode, now: float) -> list[Agent]:
    """The members that the next generation should have, in rank order."""
    state, members = mode.state, mode.members
    candidates = placement.in_one_zone(state, members + state.in_phase(Phase.READY))
    if state.group_size:
        return _wanted_in_groups(mode, candidates, now)
    chosen = placement.choose(state, candidates, now)
    on_demand = [a for a in candidates if a.node.id in state.grant.on_demand_nodes and a.node.id not in state.notices]
    staying = _draining_with_time(state, candidates, now, saving_first=not can_carry_on(mode, chosen))
    gaps = max(len(members), state.fewest_workers) - len(chosen)
    if chosen and not state.sharded and not any(agent.worker.entered for agent in chosen):
        # One holder stays to hand the state over, if there is room for it.
        gaps, staying = max(gaps, 1), staying or [agent for agent in on_demand if agent.worker.entered]
    chosen += staying[: max(0, min(gaps, state.most_workers - len(chosen)))]
    kept = set(chosen[: state.allowed(len(chosen))])
    return [agent for agent in candidates if agent in kept]


def _wanted_in_groups(mode: InPlaceMode, candidates: list[Agent], now: float) -> list[Agent]:
    """Applies the same rules to whole groups. A notice for one of a group's workers counts for all of them."""
    state, size = mode.state, mode.state.group_size
    members = [agent for agent in candidates if agent.phase is Phase.MEMBER and not agent.worker.misplaced]
    whole = [group for group in groups.of(members) if len(group) == size]
    calm = [group for group in whole if not any(agent.node.id in state.notices for agent in group)]
    ready = placement.in_group_order([agent for agent in candidates if agent.phase is Phase.READY], size)
    usable = set(placement.choose(state, [*chain(*calm), *ready], now))
    new = groups.form(state, [agent for agent in ready if agent in usable], size)
    chosen = [*chain(*filter(usable.issuperset, calm), *new)]
    in_time = _draining_with_time(state, candidates, now, saving_first=not can_carry_on(mode, chosen))
    staying = [
        group
        for group in whole
        if group not in calm and all(agent in in_time for agent in group if agent.node.id in state.notices)
    ]
    gaps = max(len(mode.members), state.fewest_workers) - len(chosen)
    if chosen and not any(agent.worker.entered for agent in chosen):
        on_demand = [group for group in calm if any(agent.node.id in state.grant.on_demand_nodes for agent in group)]
        gaps, staying = max(gaps, size), staying or [group for group in on_demand if group[0] not in chosen]
    chosen += [*chain(*staying)][: max(0, min(gaps, state.most_workers - len(chosen)))]
    return chosen[: state.allowed(len(chosen))]


def can_carry_on(mode: InPlaceMode, agents: list[Agent]) -> bool:
    """Whether these agents could train on without loading a checkpoint."""
    if mode.state.fully_sharded and not {*mode.members} <= {*agents}:
        return False
    return len(agents) >= mode.state.fewest_workers and any(agent.worker.entered for agent in agents)


def leave_at(state: State, agent: Agent, saving_first: bool) -> float:
    """When an agent with a notice must leave: in time for two steps, and for two checkpoints if it saves first.

    One of each may be in progress at that moment.
    """
    notice = state.notices[agent.node.id]
    needed = 2 * (_UNKNOWN_STEP if state.step_time is None else state.step_time)
    if saving_first:
        needed += 2 * (state.checkpoints.duration or _UNKNOWN_CHECKPOINT)
    return notice.deadline - notice.slack - needed


def _draining_with_time(state: State, candidates: list[Agent], now: float, saving_first: bool) -> list[Agent]:
    """The members that have a notice and need not leave yet, with the latest first."""
    warned = (agent for agent in candidates if agent.phase is Phase.MEMBER and agent.node.id in state.notices)
    times = {agent: leave_at(state, agent, saving_first) for agent in warned}
    cutoff = now + _TOGETHER * any(time <= now for time in times.values())
    return [agent for agent in sorted(times, key=lambda a: -times[a]) if times[agent] > cutoff]
