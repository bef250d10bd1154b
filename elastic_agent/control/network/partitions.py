"""Trains on with nodes that all reach each other. The others are excluded, and stand by until the network heals."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection

from elastic_agent.control import placement
from elastic_agent.control.context import Context
from elastic_agent.control.network import probing
from elastic_agent.control.network.state import Pair
from elastic_agent.control.state import Agent, State

# Time for a replacement to boot and be probed, which shows whether the fault is on the other side.
STAND_BY_FOR = 300.0
# Longer than Ray's autoscaler keeps an idle node.
EXCLUDED_FOR = 600.0


def watch(context: Context) -> None:
    if not (failed := probing.watch(context)):
        return
    keep_connected(context)  # Before the ranks that wait are taken for hung.
    # One round is enough to excuse a failed collective, which could be blamed on the script before a second ended.
    if probing.in_trouble(context.state) and spans(context.state.mode.connected, failed):
        context.record("warning", "A collective failed because of the network.")
        context.state.mode.interrupt(context)


def keep_connected(context: Context) -> None:
    state, network = context.state, context.state.network
    if not (network.cut or network.excluded):
        return
    network.cut = {(a, b) for a, b in network.cut if a in state.nodes and b in state.nodes}
    agents = [agent for agent in state.agents.values() if agent.hello]
    kept, better = _sides(state, agents)
    _note_changes(context, agents, kept)
    outside = [agent for agent in agents if agent.node.id not in kept]
    state.mode.on_partition(context, outside, better)
    for agent in outside:
        if context.now - network.excluded[agent.node.id] > STAND_BY_FOR and agent not in state.mode.members:
            _give_up(context, agent)


def news(state: State) -> str | None:
    if not state.network.cut:
        return None
    a, b = (state.nodes[node].address for node in min(state.network.cut))
    pairs = len(state.network.cut)
    return f"Nodes {a} and {b} cannot reach each other" + (f" (one of {pairs} such pairs)." if pairs > 1 else ".")


def _sides(state: State, agents: list[Agent]) -> tuple[set[str], bool]:
    """The nodes to keep, and whether a larger side has no copy of the state.

    A side is gathered greedily, starting with the nodes that are cut off from the fewest agents.
    """
    room = Counter(agent.node.id for agent in agents if agent.node.id not in state.notices)
    cut_from: dict[str, set[str]] = defaultdict(set)
    for a, b in state.network.cut:
        cut_from[a].add(b)
        cut_from[b].add(a)
    holding = state.mode.nodes_with_state

    def cost(node: str) -> tuple[int, bool]:
        return sum(room[other] for other in cut_from[node]) - room[node], node in state.network.excluded

    def gather(first: Collection[str]) -> set[str]:
        side: set[str] = set()
        for node in sorted(nodes, key=lambda node: node not in first):
            if side.isdisjoint(cut_from[node]):
                side.add(node)
        return side

    def size(side: set[str]) -> int:
        return state.allowed(min(sum(room[node] for node in side), state.most_workers))

    nodes = sorted(dict.fromkeys(agent.node.id for agent in agents), key=cost)
    staying, largest = gather(holding or {agent.node.id for agent in state.mode.connected}), gather(())
    if size(largest) <= size(staying) or size(largest) < state.fewest_workers:
        return staying, False
    return (staying, True) if holding and holding.isdisjoint(largest) else (largest, False)


def _note_changes(context: Context, agents: list[Agent], kept: set[str]) -> None:
    network, addresses = context.state.network, {agent.node.id: agent.node.address for agent in agents}
    for node, address in addresses.items():
        if node in kept and node in network.excluded:
            context.record("info", f"Node {address} is taken back: it reaches the others that train.")
        elif node not in kept and node not in network.excluded:
            context.record("loss", f"Leaving out node {address} until the network heals. {news(context.state)}")
    network.excluded = {node: network.excluded.get(node, context.now) for node in addresses if node not in kept}


def spans(agents: list[Agent], pairs: set[Pair]) -> bool:
    """Whether the agents are on both nodes of any of these pairs."""
    nodes = {agent.node.id for agent in agents}
    return any(a in nodes and b in nodes for a, b in pairs)


def _give_up(context: Context, agent: Agent) -> None:
    if context.state.excluded_until.get(agent.node.id, context.now) > context.now:
        return context.release(agent)  # Another agent on its node has just been given up.
    reason = f"Node {agent.node.address} is still cut off. It is avoided for {EXCLUDED_FOR / 60:g} minutes."
    placement.exclude(context, agent, reason, EXCLUDED_FOR)
