"""Handles what is not a plain loss: failed collectives, workers that cannot regroup, exceptions and lack of memory."""

from __future__ import annotations

from typing import TYPE_CHECKING

from elastic_agent.control import faults, gpus, placement
from elastic_agent.control.context import Context
from elastic_agent.control.state import Agent, Phase, State
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.errors import STATE_TORN

if TYPE_CHECKING:
    from elastic_agent.control.inplace.mode import InPlaceMode

_REGROUP_DEADLINE = 120.0
_CHECK_NETWORK = "Check that the nodes can reach each other on any TCP port."
# GPUs of one kind differ a little in memory, with their driver and error correction.
_LARGER = 1.1


def note_broken(context: Context, mode: InPlaceMode, agent: Agent, broken: m.Broken) -> None:
    """A collective has failed. Usually the loss that explains it is reported a moment later."""
    # Once the loop is over, no collective needs the driver's help: the worker that it fails under reports that.
    if broken.generation < mode.floor or context.state.loop_over:
        return
    if broken.reason == STATE_TORN:
        context.record("info", f"{STATE_TORN} The step runs again, and the others then wait while the state is sent.")
        return mode.interrupt(context)
    if mode.broken_at is None:
        mode.broken_at, mode.broken_reason, mode.nccl_failure = context.now, broken.reason, None
    if broken.reason.startswith(m.NCCL_FAILED):
        mode.nccl_failure = mode.nccl_failure or (agent, broken.reason)


def watch(context: Context, mode: InPlaceMode) -> None:
    """Acts on failed collectives that no loss has explained within a heartbeat timeout, and on late regroups."""
    timeout = context.state.spec.heartbeat_timeout
    for agent in mode.members if mode.live else []:
        since = agent.since if mode.broken_at is None else min(agent.since, mode.broken_at)
        if agent.worker.exited and context.now - since > timeout:
            faults.note_crash(context, agent, agent.worker.exited)
            break
    if mode.broken_at is not None and context.now - mode.broken_at > timeout:
        context.record("warning", f"{mode.broken_reason} No worker was lost, so the job regroups.")
        # A newcomer that its peers cannot reach must not keep them from training.
        for agent in [a for a in mode.members if not a.worker.entered] if mode.holders else []:
            placement.refuse(context, agent, f"{agent} could not join. {_CHECK_NETWORK}")
        if mode.nccl_failure:
            gpus.blame_for_nccl(context, *mode.nccl_failure)
        mode.interrupt(context)
        faults.count_setback(context, f"{mode.broken_reason} {_CHECK_NETWORK}")
    late = stragglers(mode) if context.now - mode.ordered_at > _REGROUP_DEADLINE else []
    if late and any(agent not in late for agent in mode.holders):
        for agent in late:
            context.record("warning", f"Restarting {agent}: it did not regroup within {_REGROUP_DEADLINE:g} s.")
        context.kill_workers(late)
        mode.interrupt(context)


def stragglers(mode: InPlaceMode) -> list[Agent]:
    """The members that have not come to the rendezvous after a loss. A planned one waits for any step to end."""
    if mode.generation != mode.floor or mode.state.loop_over:
        return []
    return [agent for agent in mode.members if agent.worker.arrived < mode.generation]


def restart_casualties(context: Context, mode: InPlaceMode) -> None:
    """Restarts workers that a loss has reached outside the loop, where they cannot regroup. That is no failure."""
    floor = mode.floor
    for agent in mode.members:
        worker = agent.worker
        hit = (worker.left and worker.entered < floor) or (worker.failing and (worker.failing.broken or 0) < floor)
        if hit and agent.phase is Phase.MEMBER:
            context.record("info", f"Restarting {agent}: the loss reached the script's own code.")
            context.kill_workers([agent])
            mode.interrupt(context)


def note_failing(context: Context, mode: InPlaceMode, agent: Agent, failing: m.Failing) -> None:
    agent.worker.failing = failing
    if failing.broken is None and failing.exhausted == "GPU" and _has_too_small_a_gpu(mode, agent):
        faults.lose_agent(context, agent, f"its GPU of {agent.worker.gpu_memory / 2**30:.0f} GiB ran out of memory")
        placement.exclude(
            context,
            agent,
            f"Node {agent.node.address} is avoided for {placement.EXCLUDED_FOR / 60:g} minutes, and larger GPUs train "
            "on. Take its kind out of the cluster, or submit again with a smaller micro_batch.",
        )
    elif failing.broken is None and not gpus.blames_for_exception(context, agent, failing):
        faults.fail(context, agent, "raised an exception", failing.traceback)


def _has_too_small_a_gpu(mode: InPlaceMode, agent: Agent) -> bool:
    """Whether enough workers with larger GPUs have the state to train on without this agent's node."""
    size = agent.worker.gpu_memory
    larger = [a for a in mode.holders if a.worker.gpu_memory > _LARGER * size and a.node.id != agent.node.id]
    return size > 0 and len(larger) >= mode.state.fewest_workers


def memory_advice(state: State) -> str:
    if state.reference is None:
        return "It has not reached a micro-batch yet, so use nodes with more memory, or job.shard() for the model."
    advice = "Lower micro_batch in job.steps(), which leaves the global batch as it is, and submit it again."
    if size := state.group_size:
        advice += f" The model is sharded over {size} workers: a larger group_size in job.shard() leaves each less."
    return advice
