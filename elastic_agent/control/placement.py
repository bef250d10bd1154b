"""Decides which nodes get an agent, which agents the job has room for, and what it asks of the fleet."""

from __future__ import annotations

import math
import re
from collections import Counter
from functools import lru_cache

from autoscaler.demand import Demand, Grant, cpus_per_worker
from elastic_agent.control import launching, notices
from elastic_agent.control.actions import StartAgent
from elastic_agent.control.context import Context
from elastic_agent.control.events import Node
from elastic_agent.control.preparing import installs, needs
from elastic_agent.control.state import UNPREPARED, Agent, Phase, State, without
from elastic_agent.protocol import messages as m

OLDEST_TORCH = (2, 11)
PAUSE_AFTER_FAILED_START = 3.0
_PAUSE_AFTER_PROBLEM = 60.0
EXCLUDED_FOR = 1800.0


def note_grant(context: Context, grant: Grant) -> None:
    state = context.state
    if grant.restarted_at and grant.restarted_at != state.grant.restarted_at:
        context.record("warning", "Ray's autoscaler had stopped working, and has been restarted.")
    if grant.zone != state.grant.zone and state.grant.zone and state.agents:
        old = state.grant.zone
        if any(agent.node.id not in state.grant.unsuitable for agent in state.agents.values()):
            context.record("info", f"The job moves from {old} to {grant.zone}, since {old} has too few nodes for it.")
    state.grant, state.surveyed = grant, True


def place_agents(context: Context) -> None:
    state, grant = context.state, context.state.grant
    if grant.impossible and not state.has_trained:
        context.finish("failed", grant.impossible)
    elif _is_stranded(state) and not state.mode.has_unsaved_work:
        workers = f"{state.fewest_workers} worker{'s' * (state.fewest_workers > 1)}"
        context.finish("failed", f"The job cannot get the {workers} that it needs. {state.hopeless}")
    if state.outcome or state.loop_over or state.cancelled_at is not None:
        return
    draining = notices.draining(state, context.now) | grant.draining | grant.unsuitable
    # Agents on draining nodes are not counted, so that their replacements warm up beside them.
    lasting = [agent for agent in state.agents.values() if agent.node.id not in draining]
    nodes = [
        node
        for node in state.nodes.values()
        if node.id not in draining and context.now >= state.retry_at.get(node.id, -math.inf)
    ]
    spot = [agent for agent in lasting if agent.node.id not in grant.on_demand_nodes]
    limit = installs.room(state) if grant.share is None else min(installs.room(state), grant.share)
    _keep(context, spot, limit, [node for node in nodes if node.id not in grant.on_demand_nodes])
    # A copy of --data may take hours, so a spot agent takes an on-demand one's place only once it has the data.
    supplied = [agent for agent in spot if agent.phase not in UNPREPARED]
    gap = state.fewest_workers - sum(agent.id in state.agents for agent in supplied)
    on_demand = [node for node in nodes if node.id in grant.on_demand_nodes and grant.may_use_on_demand]
    _keep(context, [a for a in lasting if a.node.id in grant.on_demand_nodes], max(0, gap), on_demand)


def demand(state: State, now: float) -> Demand:
    # Until the script has shown how many workers it can use, an open-ended job pays only for its minimum.
    growing = (state.reference or state.distributed or state.spec.max_workers) and not state.loop_over
    return Demand(
        job=state.spec.name,
        fewest=state.fewest_workers,
        most=installs.room(state)
        if growing and not state.gpus.enough_tried
        else max(state.fewest_workers, len(state.agents)),
        gpus=state.spec.gpus_per_worker if state.gpus_per_worker is None else state.gpus_per_worker,
        cpus=state.spec.cpus_per_worker,
        on_demand_after=state.spec.on_demand_after,
        draining=notices.draining(state, now),
        at_risk=notices.only_at_risk(state, now),
        gpu_types=frozenset(state.spec.gpu_types),
        gpu_model=state.gpu_model,
        zone=state.grant.zone,
        movable=state.mode.may_grow,
    )


def choose(state: State, candidates: list[Agent], now: float) -> list[Agent]:
    """The candidates with no notice that the job has room for, earlier ones first. On-demand ones only fill gaps."""
    draining = notices.draining(state, now) | state.grant.unsuitable
    candidates = [] if _is_stranded(state) else in_one_zone(state, candidates)
    usable = [a for a in candidates if a.node.id not in state.network.excluded and a.node.id not in state.notices]
    spot = [agent for agent in usable if agent.node.id not in state.grant.on_demand_nodes]
    # A node that is only at risk keeps its place, and does not count toward the job's share of the fleet.
    lasting = [agent for agent in spot if agent.node.id not in draining]
    beyond_share = [] if state.grant.share is None else lasting[state.grant.share :]
    chosen = without(spot, beyond_share)[: state.most_workers]
    return chosen + without(usable, spot)[: max(0, state.fewest_workers - len(chosen))]


def in_group_order(agents: list[Agent], size: int) -> list[Agent]:
    """Orders the agents so that each `size` in a row share a node. What is left over on each node comes last."""
    nodes = [(neighbours, len(neighbours) - len(neighbours) % size) for neighbours in launching.by_node(agents)]
    local = [agent for neighbours, whole in nodes for agent in neighbours[:whole]]
    return local + [agent for neighbours, whole in nodes for agent in neighbours[whole:]]


def in_one_zone(state: State, candidates: list[Agent]) -> list[Agent]:
    """When the fleet has moved the job, its members train on in the old zone until the new one can take over."""
    if not (unsuitable := state.grant.unsuitable):
        return candidates
    new, members = [agent for agent in candidates if agent.node.id not in unsuitable], state.mode.members
    if len(members) < state.fewest_workers or not any(agent.node.id in unsuitable for agent in members):
        return new
    starting = (agent for agent in without([*state.agents.values()], candidates) if agent.node.id not in unsuitable)
    lasting = sum(agent.node.id not in state.notices for agent in members)
    more_coming = state.grant.booting or any(map(state.expects, starting))
    takes_over = len(new) >= state.fewest_workers and (len(new) >= lasting or not more_coming)
    return new if takes_over else members


def _is_stranded(state: State) -> bool:
    """Whether the job is below its minimum for good. Its members then save, and it fails."""
    if not state.hopeless or state.loop_over or state.cancelled_at is not None:
        return False
    return sum(agent.node.id not in state.notices for agent in state.agents.values()) < state.fewest_workers


def worker_shape(state: State) -> tuple[float, int]:
    """The CPUs and GPUs that one worker needs. The first agent to be placed settles whether the job uses GPUs."""
    choices = state.gpus_per_worker, state.spec.gpus_per_worker, state.grant.gpus
    if (gpus := next((n for n in choices if n is not None), None)) is None:
        gpus = int(any(other.gpus for other in state.nodes.values()))
    return cpus_per_worker(state.spec.cpus_per_worker, gpus, 0, 0), gpus


def room_on(state: State, node: Node) -> int:
    """How many of the job's workers fit on the node when it is empty."""
    _, gpus = worker_shape(state)
    return _fit(node.cpus, node.gpus, cpus_per_worker(state.spec.cpus_per_worker, gpus, node.cpus, node.gpus), gpus)


def _keep(context: Context, agents: list[Agent], limit: int, nodes: list[Node]) -> None:
    """Starts or releases agents until there are `limit` of them."""
    state = context.state
    caps = _whole_groups_on(state, nodes, limit)
    for node_id, cap in caps.items():
        here = [agent for agent in agents if agent.node.id == node_id]
        idle = [agent for agent in reversed(here) if agent.phase in state.mode.unneeded_phases]
        for agent in idle[: max(0, len(here) - cap)]:
            context.release(agent)
            agents = without(agents, [agent])
    if sum(agent.phase is not Phase.REQUESTED for agent in agents) >= limit:
        unneeded = state.mode.unneeded_phases  # Any other agent leaves when the mode changes the world size.
        ranked = sorted(agents, key=lambda agent: unneeded.index(agent.phase) if agent.phase in unneeded else -1)
        if state.group_size > 1:
            idle = in_group_order([agent for agent in ranked if agent.phase in unneeded], state.group_size)
            ranked = without(ranked, idle) + idle
        for agent in ranked[limit:]:
            if agent.phase in unneeded:
                context.release(agent)
        return
    # Ray may list a silent node as alive for a minute. A start there must not hold up one elsewhere.
    counted = sum(a.phase is not Phase.REQUESTED or a.node.id not in state.unconfirmed_nodes for a in agents)
    placed = Counter(agent.node.id for agent in state.agents.values())
    requested = Counter(agent.node.id for agent in state.in_phase(Phase.REQUESTED))
    _, gpus = worker_shape(state)
    for node in sorted(nodes, key=lambda node: node.id in state.unconfirmed_nodes):
        cpus = cpus_per_worker(state.spec.cpus_per_worker, gpus, node.cpus, node.gpus)
        # Ray's count of free resources lags, so this job's own agents are counted as well.
        if (slots := caps.get(node.id, room_on(state, node)) - placed[node.id]) <= 0:
            continue
        slots = min(slots, _fit(node.free_cpus, node.free_gpus, cpus, gpus) - requested[node.id])
        if node.id in state.unconfirmed_nodes:
            slots = min(slots, not requested[node.id])
        for _ in range(min(slots, limit - counted)):
            state.gpus_per_worker = gpus
            state.last_agent += 1
            state.agents[state.last_agent] = Agent(state.last_agent, node, cpus, context.now)
            context.actions.append(StartAgent(state.last_agent, node.id, cpus, gpus))
            counted += 1


def _whole_groups_on(state: State, nodes: list[Node], limit: int) -> dict[str, int]:
    """How many workers each node may have so that no shard group spans nodes, if the job can be had that way."""
    if (size := state.group_size) < 2 or not any(room_on(state, node) % size for node in nodes):
        return {}
    placed, (_, gpus), caps = Counter(agent.node.id for agent in state.agents.values()), worker_shape(state), {}
    for node in nodes:
        cpus = cpus_per_worker(state.spec.cpus_per_worker, gpus, node.cpus, node.gpus)
        room = min(room_on(state, node), placed[node.id] + _fit(node.free_cpus, node.free_gpus, cpus, gpus))
        caps[node.id] = room - room % size
    certain = sum(cap for node_id, cap in caps.items() if node_id not in state.unconfirmed_nodes)
    return caps if certain >= limit else {}


def greet(context: Context, agent: Agent, hello: m.Hello) -> None:
    state = context.state
    if problem := hello.problem or _torch_problem(hello.torch):
        return refuse(context, agent, f"{agent} {problem}")
    others = {a.hello.torch for a in state.agents.values() if a.hello} | {state.spec.client_torch or hello.torch}
    for other in sorted(others):
        if _release_of(other) != _release_of(hello.torch):
            context.warn_once(
                f"Node {agent.node.address} has torch {hello.torch}, but torch {other} is in use too "
                "(on another node, or where the job was submitted). Results may differ between them."
            )
    agent.hello, agent.heard, state.failed_starts = hello, context.now, 0
    state.unconfirmed_nodes.discard(agent.node.id)
    needs.begin(context, agent)
    if hello.notice:
        notices.note_report(context, agent, hello.notice)


def refuse(context: Context, agent: Agent, reason: str, pause: float = _PAUSE_AFTER_PROBLEM, advice: str = "") -> None:
    """Releases an unfit agent, and tries its node again later. Before the job has trained, it fails instead."""
    if not context.state.has_trained:
        return context.finish("failed", reason + advice)
    context.record("warning", reason)
    context.state.retry_at[agent.node.id] = context.now + pause
    context.release(agent)


def exclude(context: Context, agent: Agent, reason: str, seconds: float = EXCLUDED_FOR) -> None:
    """Releases an agent whose node is at fault, and has the fleet replace that node."""
    context.record("warning", reason)
    context.state.excluded_until[agent.node.id] = context.now + seconds
    context.release(agent)


def _release_of(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def _torch_problem(version: str) -> str | None:
    if _release_of(version) >= OLDEST_TORCH:
        return None
    return (
        f"has torch {version}, and elastic-train needs {OLDEST_TORCH[0]}.{OLDEST_TORCH[1]} or newer. Upgrade it there."
    )


@lru_cache(maxsize=256)
def _fit(has_cpus: float, has_gpus: float, cpus: float, gpus: int) -> int:
    return int(min(has // needs for has, needs in ((has_cpus, cpus), (has_gpus, gpus)) if needs))
