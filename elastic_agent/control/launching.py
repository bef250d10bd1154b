"""When scripts start, and with what environment."""

from __future__ import annotations

from elastic_agent.control.state import RUNNING_SCRIPT, Phase, Script, State, Turn, Worker
from elastic_agent.protocol import messages as m

GATHER = 5.0


def launch_scripts(turn: Turn) -> None:
    state = turn.state
    idle = state.in_phase(Phase.IDLE)
    if not idle or state.loop_over or state.in_phase(Phase.DONE):
        return
    if state.elastic:
        for worker in idle:
            _launch(turn, [worker])
        return
    # Until the script calls init() it may be any torchrun script, whose ranks must start together.
    if state.in_phase(*RUNNING_SCRIPT, Phase.KILLING) or len(idle) < state.fewest_workers:
        return
    if not state.in_phase(Phase.REQUESTED) or turn.now - min(worker.since for worker in idle) >= GATHER:
        _launch(turn, idle[: state.most_workers])


def _launch(turn: Turn, workers: list[Worker]) -> None:
    by_node: dict[str, list[Worker]] = {}
    for worker in workers:
        by_node.setdefault(worker.node.id, []).append(worker)
    rank = 0
    for node_rank, neighbours in enumerate(by_node.values()):
        for local_rank, worker in enumerate(neighbours):
            env = _shared_environment(turn.state, workers[0], len(workers), len(by_node)) | {
                "RANK": rank,
                "ROLE_RANK": rank,
                "GROUP_RANK": node_rank,
                "LOCAL_RANK": local_rank,
                "LOCAL_WORLD_SIZE": len(neighbours),
                "OMP_NUM_THREADS": max(1, int(worker.cpus)),
                "MKL_NUM_THREADS": max(1, int(worker.cpus)),
                # In local rank order, so that LOCAL_RANK names the worker's own GPU.
                "CUDA_VISIBLE_DEVICES": ",".join(w.hello.device for w in neighbours if w.hello and w.hello.device),
            }
            worker.script = Script()
            turn.move(worker, Phase.SETTING_UP)
            turn.send([worker], m.Launch(env={name: str(value) for name, value in env.items()}))
            rank += 1


def _shared_environment(state: State, first: Worker, world_size: int, nodes: int) -> dict[str, int | str]:
    assert first.hello
    return {
        "WORLD_SIZE": world_size,
        "ROLE_WORLD_SIZE": world_size,
        "GROUP_WORLD_SIZE": nodes,
        "ROLE_NAME": "default",
        "MASTER_ADDR": first.node.address,
        "MASTER_PORT": first.hello.free_port,
        "TORCHELASTIC_RUN_ID": state.spec.name,
        "TORCHELASTIC_RESTART_COUNT": state.restarts,
        "TORCHELASTIC_MAX_RESTARTS": state.spec.max_failures,
        "TORCHELASTIC_USE_AGENT_STORE": "False",
    }
