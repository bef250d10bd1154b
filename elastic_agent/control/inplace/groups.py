"""Arranges a sharded job's workers in groups, each of which holds one copy of the state.

A group is the same processes for all its life. Its state is whole only while all of them have it, so once one is gone
the others restart. They then stand by like any newcomer, until there are enough for a new group. A group that spans
nodes leaves and restarts in the same way, once that lets its workers make a group within one node.
"""

from __future__ import annotations

from collections import Counter
from itertools import chain
from typing import TYPE_CHECKING

from elastic_agent.control import launching, placement
from elastic_agent.control.context import Context
from elastic_agent.control.network import partitions
from elastic_agent.control.state import UNPREPARED, Agent, Phase, State, without

if TYPE_CHECKING:
    from elastic_agent.control.inplace.mode import InPlaceMode

_STARTING = (*UNPREPARED, Phase.LEAVING, Phase.KILLING, Phase.IDLE, Phase.SETTING_UP)


def of(agents: list[Agent]) -> list[list[Agent]]:
    """The groups that these members belong to, with each one's members in the order of their shards."""
    groups: dict[object, list[Agent]] = {}
    for agent in agents:
        groups.setdefault(agent.worker.group, []).append(agent)
    return [sorted(group, key=lambda agent: agent.worker.rank or 0) for group in groups.values()]


def form(state: State, ready: list[Agent], size: int) -> list[list[Agent]]:
    """Makes new groups. Workers that could make one with neighbours that are still starting wait for those."""
    misplaced = [agent for agent in state.in_phase(Phase.MEMBER) if agent.worker.misplaced]
    starting = Counter(agent.node.id for agent in state.in_phase(*_STARTING) + misplaced if state.expects(agent))
    free: list[Agent] = []
    for neighbours in launching.by_node(ready):
        odd = len(neighbours) % size
        free += neighbours[: len(neighbours) - odd * (odd + starting[neighbours[0].node.id] >= size)]
    free = placement.in_group_order(free, size)
    return [free[start : start + size] for start in range(0, len(free) - size + 1, size)]


def arrange(agents: list[Agent], size: int, generation: int) -> list[Agent]:
    """Puts whole groups in rank order, with the new ones last. `form` has put the newcomers in their order."""
    new = [agent for agent in agents if agent.worker.group is None]
    old = list(chain(*of(without(agents, new))))
    for place, agent in enumerate(new):
        agent.worker.group = generation, place // size
    return old + new


def repack(context: Context, mode: InPlaceMode) -> None:
    """Marks the groups that are to leave. One that spans nodes gathers over the network, and any of them can end it."""
    state, size = context.state, context.state.group_size
    calm = mode.live and not (state.loop_over or state.notices or state.checkpoints.failing or mode.halting)
    if size < 2 or not (calm and mode.settled):
        return
    spanning = [group for group in of(mode.members) if len(launching.by_node(group)) > 1]
    chosen = placement.choose(state, mode.members + state.in_phase(Phase.READY), context.now) if spanning else []
    lasting = {agent for agent in chosen if agent.node.id not in state.grant.on_demand_nodes}
    loose = Counter(agent.node.id for agent in lasting if agent.phase is Phase.READY)
    if any(count >= size for count in loose.values()):
        return  # These make a group first, which may then keep the state in memory.
    movable = [group for group in spanning if lasting.issuperset(group)]
    loose.update(agent.node.id for agent in chain(*movable))
    for group in movable:
        if not group[0].worker.misplaced and any(loose[agent.node.id] >= size for agent in group):
            context.record("info", f"The group of {group[0]} spans nodes. It leaves, to make a group within one node.")
            for agent in group:
                agent.worker.misplaced = True


def broken(mode: InPlaceMode) -> list[Agent]:
    """The members whose groups have lost a worker."""
    size = mode.state.group_size
    return [agent for group in of(mode.members) if len(group) < size for agent in group] if size else []


def usable(state: State, holders: list[Agent]) -> list[Agent]:
    """The holders whose state a job could go on with. A shard needs the rest of its group, within its reach."""
    if not (size := state.group_size):
        return holders
    whole = (group for group in of(holders) if len(group) == size)
    return [agent for group in whole if not partitions.spans(group, state.network.cut) for agent in group]


def disband(context: Context, mode: InPlaceMode) -> None:
    """Keeps only the groups in which every worker has the state. A transfer may have reached some of the others'."""
    if not (size := context.state.group_size):
        return
    for group in of(mode.members):
        if len(group) < size or not all(agent.worker.entered for agent in group):
            context.kill_workers(group)


def spares(context: Context, leaver: Agent) -> bool:
    """Restarts a worker that leaves only because its group does. Returns False if the job has no use for its agent."""
    state = context.state
    if not state.group_size or leaver.phase not in (Phase.MEMBER, Phase.LEAVING):
        return False
    others = without(state.in_phase(Phase.MEMBER, Phase.READY), [leaver])
    if wanted := leaver in placement.choose(state, [*others, leaver], context.now):
        context.record("info", f"The group of {leaver} has left at step {state.step}. It restarts, and stands by.")
        context.kill_workers([leaver])
    return wanted


def default_size(state: State, agents: list[Agent]) -> int:
    """A group for each node, if the model fits on one and the job may have two. Otherwise 0, for no groups."""
    rooms = {placement.room_on(state, agent.node) for agent in agents}
    size, fullest = min(rooms), max(Counter(agent.node.id for agent in agents).values())
    fits = max(2, state.spec.min_workers) <= size <= min(fullest, state.most_workers // 2)
    return size if fits and not any(each % size for each in (*rooms, *state.spec.world_sizes)) else 0


def misfit(state: State, size: int) -> bool:
    """Whether --workers allows no number of whole groups."""
    spec = state.spec
    sizes = spec.world_sizes or range(spec.min_workers, (spec.max_workers or spec.min_workers + size) + 1)
    return all(each % size for each in sizes)
