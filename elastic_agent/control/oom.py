"""What to make of a script that runs out of memory."""

from __future__ import annotations

from elastic_agent.control.state import Agent, State

# Cards of one kind differ a little, with their driver and error correction.
_LARGER = 1.1


def is_too_small(state: State, agent: Agent) -> bool:
    """Whether enough workers with larger GPUs have the state to train on without this one's node."""
    size = agent.worker.gpu_memory
    larger = [a for a in state.holders if a.worker.gpu_memory > _LARGER * size and a.node.id != agent.node.id]
    return size > 0 and len(larger) >= state.fewest_workers


def remedy(state: State) -> str:
    if not (state.elastic and (state.reference is None or state.reference.plan)):
        return "Lower the micro-batch size, the samples in one forward pass, or use nodes with more memory."
    if state.reference is None:
        return "It has not reached a micro-batch yet, so use nodes with more memory, or job.shard() for the model."
    if state.saves.step is None:
        return "Lower micro_batch in job.steps(), which leaves the global batch as it is, and submit it again."
    return (
        "Lower micro_batch in job.steps() and start over under another --name, since a checkpoint fixes it. "
        "To resume this job instead, use activation checkpointing or nodes with more memory."
    )
