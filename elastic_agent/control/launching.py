"""Launches workers with the environment that torchrun would give them."""

from __future__ import annotations

from collections.abc import Mapping

from elastic_agent.control.context import Context
from elastic_agent.control.state import Agent, Phase, State, Worker
from elastic_agent.protocol import messages as m


def may_launch(state: State) -> bool:
    """No worker is launched into a job that is ending."""
    return not (state.loop_over or state.in_phase(Phase.DONE) or state.cancelled_at is not None)


def by_node(agents: list[Agent]) -> list[list[Agent]]:
    nodes: dict[str, list[Agent]] = {}
    for agent in agents:
        nodes.setdefault(agent.node.id, []).append(agent)
    return list(nodes.values())


def launch(context: Context, agents: list[Agent], extra_env: Mapping[str, int | str]) -> None:
    """Starts a worker on each agent. Their environment describes these agents as one world."""
    state, nodes, first = context.state, by_node(agents), agents[0]
    assert first.hello
    shared = {
        "WORLD_SIZE": len(agents),
        "ROLE_WORLD_SIZE": len(agents),
        "GROUP_WORLD_SIZE": len(nodes),
        "ROLE_NAME": "default",
        "MASTER_ADDR": first.node.address,
        "MASTER_PORT": first.hello.free_port,
        "TORCHELASTIC_RUN_ID": state.spec.name,
        "TORCHELASTIC_RESTART_COUNT": state.restarts,
        "TORCHELASTIC_MAX_RESTARTS": state.spec.max_failures,
        "TORCHELASTIC_USE_AGENT_STORE": "False",
        "TORCHELASTIC_SIGNALS_TO_HANDLE": "SIGTERM",
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": 1,
        m.GENERATION_VARIABLE: state.mode.generation,
        **extra_env,
    }
    rank = 0
    for node_rank, neighbours in enumerate(nodes):
        for local_rank, agent in enumerate(neighbours):
            env = shared | {
                "RANK": rank,
                "ROLE_RANK": rank,
                "GROUP_RANK": node_rank,
                "NODE_RANK": node_rank,
                "LOCAL_RANK": local_rank,
                "LOCAL_WORLD_SIZE": len(neighbours),
                # In local rank order, so that LOCAL_RANK names the agent's own GPU.
                "CUDA_VISIBLE_DEVICES": ",".join(a.hello.device for a in neighbours if a.hello and a.hello.device),
            }
            agent.worker, agent.warm, agent.activity = Worker(launched=True, progressed_at=context.now), False, "clean"
            context.move(agent, Phase.SETTING_UP)
            context.send([agent], m.Launch(env={name: str(value) for name, value in env.items()}))
            rank += 1
