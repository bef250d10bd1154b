"""When scripts start, and with what environment."""

from __future__ import annotations

import json

from elastic_agent.control import files
from elastic_agent.control.context import Context
from elastic_agent.control.inplace import selection
from elastic_agent.control.restart import restoring
from elastic_agent.control.restart.state import Gang
from elastic_agent.control.state import RUNNING, Agent, Phase, State, Worker
from elastic_agent.protocol import messages as m

GATHER = 5.0


def launch_workers(context: Context) -> None:
    state = context.state
    if state.loop_over or state.in_phase(Phase.DONE) or state.cancelled_at is not None:
        return
    if state.elastic:
        for agent in state.in_phase(Phase.IDLE):
            if files.prepare_launch(context, agent):
                _launch(context, [agent])
        return
    # Until the script calls init() it may be any torchrun script, whose ranks must start together.
    if state.gang and state.gang.launched_at is None and not _still_fits(state, state.gang):
        state.gang = None
    if not (gang := state.gang or _gather(context)) or gang.launched_at is not None:
        return
    if not (gang.streams or state.sync.capture or state.sync.committing):
        restoring.restore_before_launch(context, gang)
    if gang.streams and not gang.restoring:
        _launch_gang(context, gang)


def _still_fits(state: State, gang: Gang) -> bool:
    """A loss or a `scale` may come while the gang's files are restored."""
    size = len(state.gang_members)
    return state.fewest_workers <= size <= state.most_workers and len(gang.agents) == size == state.allowed(size)


def _gather(context: Context) -> Gang | None:
    state = context.state
    idle = selection.choose(state, state.in_phase(Phase.IDLE), context.now)
    if state.in_phase(*RUNNING, Phase.KILLING) or state.sync.capture or len(idle) < state.fewest_workers:
        return None
    coming = selection.any_expected(state, state.in_phase(Phase.REQUESTED))
    if coming and len(idle) < state.most_workers and context.now - min(agent.since for agent in idle) < GATHER:
        return None
    if state.sync.held and state.sync.held.has_save:
        context.record("warning", "The newest save lacks files that earlier ones had, so the one before is used.")
    nodes = _by_node(idle[: state.allowed(len(idle))])
    state.sync.held, state.sync.pattern = None, state.sync.pattern.for_next_gang(len(nodes))
    state.gang = Gang(
        [agent.id for node in nodes for agent in node], [node[0].id for node in nodes], state.sync.pattern
    )
    return state.gang


def _launch_gang(context: Context, gang: Gang) -> None:
    state, members = context.state, context.state.gang_members
    version = next((each for each in state.sync.versions if (each.run, each.number) == state.sync.tree.version), None)
    if version and version.step is not None:
        context.record("resume", f"Resumed from the checkpoint at step {version.step}.")
    elif version and gang.latest_save:
        context.record("resume", f"Starting with the job's stored files. The newest save is {gang.latest_save}.")
    state.launches += 1
    if not state.sync.tree.checkpoint:
        state.saves.resume_from(version.step if version else None)
    state.saves.due, state.metrics = None, {}
    state.step, gang.launched_at = (version and version.step) or 0, context.now
    _launch(context, members)
    for rank, agent in enumerate(members):
        agent.worker.rank, agent.worker.generation = rank, state.launches
        agent.worker.stream = gang.streams[agent.node.id]


def _by_node(agents: list[Agent]) -> list[list[Agent]]:
    nodes: dict[str, list[Agent]] = {}
    for agent in agents:
        nodes.setdefault(agent.node.id, []).append(agent)
    return list(nodes.values())


def _launch(context: Context, agents: list[Agent]) -> None:
    nodes, rank = _by_node(agents), 0
    for node_rank, neighbours in enumerate(nodes):
        for local_rank, agent in enumerate(neighbours):
            env = _shared_environment(context.state, agents[0], len(agents), len(nodes)) | {
                "RANK": rank,
                "ROLE_RANK": rank,
                "GROUP_RANK": node_rank,
                "NODE_RANK": node_rank,
                "LOCAL_RANK": local_rank,
                "LOCAL_WORLD_SIZE": len(neighbours),
                # In local rank order, so that LOCAL_RANK names the worker's own GPU.
                "CUDA_VISIBLE_DEVICES": ",".join(a.hello.device for a in neighbours if a.hello and a.hello.device),
            }
            agent.worker, agent.warm, agent.activity = (
                Worker(launched=True, progressed_at=context.now),
                False,
                "clean",
            )
            context.move(agent, Phase.SETTING_UP)
            context.send([agent], m.Launch(env={name: str(value) for name, value in env.items()}))
            rank += 1


def _shared_environment(state: State, first: Agent, world_size: int, nodes: int) -> dict[str, int | str]:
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
        "TORCHELASTIC_SIGNALS_TO_HANDLE": "SIGTERM",
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": 1,
        m.GENERATION_VARIABLE: state.generations.number if state.elastic else state.launches,
        m.NOTES_VARIABLE: json.dumps(state.notes),
        m.AS_SUBMITTED_VARIABLE: int(bool(state.gang and state.gang.as_submitted)),
    }
