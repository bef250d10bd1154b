"""Which nodes get a worker."""

from __future__ import annotations

import math
import re

from elastic_agent.control.actions import StartWorker
from elastic_agent.control.events import Node
from elastic_agent.control.state import Phase, State, Turn, Worker
from elastic_agent.protocol import messages as m

OLDEST_TORCH = (2, 11)
PAUSE_AFTER_FAILED_START = 3.0
PAUSE_AFTER_PROBLEM = 60.0


def place_workers(turn: Turn) -> None:
    state = turn.state
    _release_surplus(turn)
    if state.loop_over or state.cancelled_at is not None:
        return
    nodes = [node for node in state.nodes.values() if turn.now >= state.barred_until.get(node.id, -math.inf)]
    # Ray lists a silent node as alive for a minute. A start there must not hold up one elsewhere.
    counted = sum(
        w.phase is not Phase.REQUESTED or w.node.id not in state.suspect_nodes for w in state.workers.values()
    )
    for node in sorted(nodes, key=lambda node: node.id in state.suspect_nodes):
        cpus, gpus = worker_shape(state, node)
        slots = _free_slots(state, node, cpus, gpus)
        if node.id in state.suspect_nodes:
            slots = min(slots, not any(w.node.id == node.id for w in state.in_phase(Phase.REQUESTED)))
        for _ in range(int(min(slots, state.most_workers - counted))):
            state.gpus_per_worker = gpus
            state.last_worker += 1
            state.workers[state.last_worker] = Worker(state.last_worker, node, cpus, turn.now)
            turn.actions.append(StartWorker(state.last_worker, node.id, cpus, gpus))
            counted += 1


def worker_shape(state: State, node: Node | None = None) -> tuple[float, int]:
    """CPUs and GPUs. The first worker settles whether the job uses GPUs."""
    gpus = state.spec.gpus_per_worker if state.gpus_per_worker is None else state.gpus_per_worker
    if gpus is None:
        gpus = int(any(other.gpus for other in state.nodes.values()))
    default = node.cpus // node.gpus if gpus and node and node.gpus else 1
    return state.spec.cpus_per_worker or default, gpus


def greet(turn: Turn, worker: Worker, hello: m.Hello) -> None:
    state = turn.state
    if problem := hello.problem or _torch_problem(hello.torch):
        if state.has_trained:
            bar(turn, worker, f"{worker} {problem}", PAUSE_AFTER_PROBLEM)
        else:
            turn.finish("failed", f"{worker} {problem}")
        return
    others = {w.hello.torch for w in state.workers.values() if w.hello} | {state.spec.client_torch or hello.torch}
    for other in sorted(others):
        if _release_of(other) != _release_of(hello.torch):
            turn.warn_once(
                f"Node {worker.node.address} has torch {hello.torch}, but torch {other} is in use too "
                "(on another node, or where the job was submitted). Results may differ between them."
            )
    worker.hello = hello
    state.suspect_nodes.discard(worker.node.id)
    turn.move(worker, Phase.IDLE)


def bar(turn: Turn, worker: Worker, reason: str, seconds: float) -> None:
    turn.record("warning", reason)
    turn.state.barred_until[worker.node.id] = turn.now + seconds
    turn.release(worker)


def _release_of(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def _torch_problem(version: str) -> str | None:
    if _release_of(version) >= OLDEST_TORCH:
        return None
    return (
        f"has torch {version}, and elastic-train needs {OLDEST_TORCH[0]}.{OLDEST_TORCH[1]} or newer. Upgrade it there."
    )


def _free_slots(state: State, node: Node, cpus: float, gpus: int) -> int:
    def fit(has_cpus: float, has_gpus: float) -> int:
        return int(min(has // needs for has, needs in ((has_cpus, cpus), (has_gpus, gpus)) if needs))

    here = [worker for worker in state.workers.values() if worker.node.id == node.id]
    # Ray's count of free resources lags, so this job's own workers are counted as well.
    requested = sum(worker.phase is Phase.REQUESTED for worker in here)
    return min(fit(node.cpus, node.gpus) - len(here), fit(node.free_cpus, node.free_gpus) - requested)


def _release_surplus(turn: Turn) -> None:
    state = turn.state
    order = [
        Phase.MEMBER,
        Phase.DONE,
        Phase.READY,
        Phase.SETTING_UP,
        Phase.KILLING,
        Phase.IDLE,
        Phase.REQUESTED,
    ]
    ranked = sorted(state.workers.values(), key=lambda worker: order.index(worker.phase))
    present = sum(worker.phase is not Phase.REQUESTED for worker in ranked)
    if present >= state.most_workers:
        for worker in ranked[int(state.most_workers) :]:
            turn.release(worker)
