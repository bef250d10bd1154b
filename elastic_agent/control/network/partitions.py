"""Goes on with nodes that all reach each other. The rest are left out, and their workers stand by until they do."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection

from elastic_agent.control import faults
from elastic_agent.control.context import Context
from elastic_agent.control.inplace import generations
from elastic_agent.control.network import probing
from elastic_agent.control.network.state import Pair
from elastic_agent.control.state import Phase, State, Worker

# Time for a replacement to boot and be probed, which shows whether the fault is on the other side.
STAND_BY_FOR = 300.0
# Longer than Ray's autoscaler keeps an idle node.
AVOIDED_FOR = 600.0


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
    if not (network.cut or network.left_out):
        return
    network.cut = {(a, b) for a, b in network.cut if a in state.nodes and b in state.nodes}
    workers = [worker for worker in state.workers.values() if worker.hello]
    kept, better = _sides(state, workers)
    _note_changes(context, workers, kept)
    outside = [worker for worker in workers if worker.node.id not in kept]
    if state.gang:  # One that is whole moves to a larger side as in any resize.
        running = [worker for worker in probing.talkers(state) if worker.phase is Phase.SETTING_UP]
        if _spans(running, network.cut) and not all(_is_moving(context, worker) for worker in running):
            _break_up(context, [])
    elif stranded := [worker for worker in outside if worker.phase in (Phase.MEMBER, Phase.LEAVING)]:
        _break_up(context, stranded)
    if better and not (state.halting or state.loop_over):
        context.record("warning", "More workers are out of reach of the state than have it. It moves by a checkpoint.")
        state.evacuees |= {worker.id for worker in state.holders}
    for worker in outside:
        if context.now - network.left_out[worker.node.id] > STAND_BY_FOR and worker not in state.gang_members:
            _give_up(context, worker)


def news(state: State) -> str | None:
    if not state.network.cut:
        return None
    a, b = (state.nodes[node].address for node in min(state.network.cut))
    pairs = len(state.network.cut)
    return f"Nodes {a} and {b} cannot reach each other" + (f" (one of {pairs} such pairs)." if pairs > 1 else ".")


def _sides(state: State, workers: list[Worker]) -> tuple[set[str], bool]:
    """The nodes to keep, and whether a larger side has no copy of the state. Greedy: the least cut off come first."""
    room = Counter(worker.node.id for worker in workers if worker.node.id not in state.warnings)
    cut_from: dict[str, set[str]] = defaultdict(set)
    for a, b in state.network.cut:
        cut_from[a].add(b)
        cut_from[b].add(a)
    sound = (w for w in state.holders if not (w.script.failing or w.script.left))
    holding = {worker.node.id for worker in sound} or {worker.node.id for worker in state.holders}

    def promise(node: str) -> tuple[int, bool]:
        return sum(room[other] for other in cut_from[node]) - room[node], node in state.network.left_out

    def gather(first: Collection[str]) -> set[str]:
        side: set[str] = set()
        for node in sorted(nodes, key=lambda node: node not in first):
            if side.isdisjoint(cut_from[node]):
                side.add(node)
        return side

    def size(side: set[str]) -> int:
        return state.allowed(min(sum(room[node] for node in side), state.most_workers))

    nodes = sorted(dict.fromkeys(worker.node.id for worker in workers), key=promise)
    staying, largest = gather(holding or {worker.node.id for worker in probing.talkers(state)}), gather(())
    if size(largest) <= size(staying) or size(largest) < state.fewest_workers:
        return staying, False
    return (staying, True) if holding and holding.isdisjoint(largest) else (largest, False)


def _note_changes(context: Context, workers: list[Worker], kept: set[str]) -> None:
    network, addresses = context.state.network, {worker.node.id: worker.node.address for worker in workers}
    for node, address in addresses.items():
        if node in kept and node in network.left_out:
            context.record("info", f"Node {address} is taken back: it reaches the others that train.")
        elif node not in kept and node not in network.left_out:
            context.record("loss", f"Leaving out node {address} until the network heals. {news(context.state)}")
    network.left_out = {node: network.left_out.get(node, context.now) for node in addresses if node not in kept}


def _is_moving(context: Context, worker: Worker) -> bool:
    """Open connections may work where new ones do not, and a restart would cost the steps since the last save."""
    heard_at, report = worker.script.stall or (0.0, None)
    return report is not None and context.now - heard_at + report.seconds < context.state.spec.heartbeat_timeout


def _spans(workers: list[Worker], pairs: set[Pair]) -> bool:
    nodes = {worker.node.id for worker in workers}
    return any(a in nodes and b in nodes for a, b in pairs)


def _break_up(context: Context, stranded: list[Worker]) -> None:
    state = context.state
    if not state.gang:
        needed = not stranded or any(generations.depends_on(state, worker.phase) for worker in stranded)
        context.kill_scripts(stranded)
        if needed:
            faults.interrupt(context)
    elif not (state.gang.signalled or state.gang.halted):  # Or else it is ending anyway, perhaps with a save.
        faults.restart_all(context)


def _give_up(context: Context, worker: Worker) -> None:
    state, node = context.state, worker.node
    if state.avoided_until.get(node.id, context.now) <= context.now:
        context.record(
            "warning", f"Node {node.address} is still cut off. It is avoided for {AVOIDED_FOR / 60:g} minutes."
        )
        state.avoided_until[node.id] = context.now + AVOIDED_FOR
    context.release(worker)
