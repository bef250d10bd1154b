"""Goes on with nodes that all reach each other. The rest are left out, and their workers stand by until they do."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection

from elastic_agent.control import faults
from elastic_agent.control.context import Context
from elastic_agent.control.inplace import generations
from elastic_agent.control.network import probing
from elastic_agent.control.network.state import Pair
from elastic_agent.control.state import Agent, Phase, State

# Time for a replacement to boot and be probed, which shows whether the fault is on the other side.
STAND_BY_FOR = 300.0
# Longer than Ray's autoscaler keeps an idle node.
EXCLUDED_FOR = 600.0


def watch(context: Context) -> None:
    if not (failed := probing.watch(context)):
        return
    keep_connected(context)  # Before the ranks that wait are taken for hung.
    # One round excuses a failed collective, which could be held against the script before a second had ended.
    if probing.in_trouble(context.state) and _spans(probing.talkers(context.state), failed):
        context.record("warning", "A collective failed because of the network.")
        _break_up(context, [])


def keep_connected(context: Context) -> None:
    state, network = context.state, context.state.network
    if not (network.cut or network.excluded):
        return
    network.cut = {(a, b) for a, b in network.cut if a in state.nodes and b in state.nodes}
    agents = [agent for agent in state.agents.values() if agent.hello]
    kept, better = _sides(state, agents)
    _note_changes(context, agents, kept)
    outside = [agent for agent in agents if agent.node.id not in kept]
    if state.gang:  # One that is whole moves to a larger side as in any resize.
        running = [agent for agent in probing.talkers(state) if agent.phase is Phase.SETTING_UP]
        if _spans(running, network.cut) and not all(_is_moving(context, agent) for agent in running):
            _break_up(context, [])
    elif stranded := [agent for agent in outside if agent.phase in (Phase.MEMBER, Phase.LEAVING)]:
        _break_up(context, stranded)
    if better and not (state.halting or state.loop_over):
        context.record("warning", "More workers are out of reach of the state than have it. It moves by a checkpoint.")
        state.evacuees |= {agent.id for agent in state.holders}
    for agent in outside:
        if context.now - network.excluded[agent.node.id] > STAND_BY_FOR and agent not in state.gang_members:
            _give_up(context, agent)


def news(state: State) -> str | None:
    if not state.network.cut:
        return None
    a, b = (state.nodes[node].address for node in min(state.network.cut))
    pairs = len(state.network.cut)
    return f"Nodes {a} and {b} cannot reach each other" + (f" (one of {pairs} such pairs)." if pairs > 1 else ".")


def _sides(state: State, agents: list[Agent]) -> tuple[set[str], bool]:
    """The nodes to keep, and whether a larger side has no copy of the state. Greedy: the least cut off come first."""
    room = Counter(agent.node.id for agent in agents if agent.node.id not in state.notices)
    cut_from: dict[str, set[str]] = defaultdict(set)
    for a, b in state.network.cut:
        cut_from[a].add(b)
        cut_from[b].add(a)
    sound = (a for a in state.holders if not (a.worker.failing or a.worker.left))
    holding = {agent.node.id for agent in sound} or {agent.node.id for agent in state.holders}

    def promise(node: str) -> tuple[int, bool]:
        return sum(room[other] for other in cut_from[node]) - room[node], node in state.network.excluded

    def gather(first: Collection[str]) -> set[str]:
        side: set[str] = set()
        for node in sorted(nodes, key=lambda node: node not in first):
            if side.isdisjoint(cut_from[node]):
                side.add(node)
        return side

    def size(side: set[str]) -> int:
        return state.allowed(min(sum(room[node] for node in side), state.most_workers))

    nodes = sorted(dict.fromkeys(agent.node.id for agent in agents), key=promise)
    staying, largest = gather(holding or {agent.node.id for agent in probing.talkers(state)}), gather(())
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


def _is_moving(context: Context, agent: Agent) -> bool:
    """Open connections may work where new ones do not, and a restart would cost the steps since the last save."""
    heard_at, report = agent.worker.stall or (0.0, None)
    return report is not None and context.now - heard_at + report.seconds < context.state.spec.heartbeat_timeout


def _spans(agents: list[Agent], pairs: set[Pair]) -> bool:
    nodes = {agent.node.id for agent in agents}
    return any(a in nodes and b in nodes for a, b in pairs)


def _break_up(context: Context, stranded: list[Agent]) -> None:
    state = context.state
    if not state.gang:
        needed = not stranded or any(generations.depends_on(state, agent.phase) for agent in stranded)
        context.kill_workers(stranded)
        if needed:
            faults.interrupt(context)
    elif not (state.gang.signalled or state.gang.halted):  # Or else it is ending anyway, perhaps with a save.
        faults.restart_all(context)


def _give_up(context: Context, agent: Agent) -> None:
    state, node = context.state, agent.node
    if state.excluded_until.get(node.id, context.now) <= context.now:
        context.record(
            "warning", f"Node {node.address} is still cut off. It is avoided for {EXCLUDED_FOR / 60:g} minutes."
        )
        state.excluded_until[node.id] = context.now + EXCLUDED_FOR
    context.release(agent)
