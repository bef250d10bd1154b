"""Checks that every worker has the same parameters and optimizers, and repairs those that do not."""

from __future__ import annotations

import torch

from elastic_agent.checkpoint import tree
from elastic_agent.checkpoint.fingerprint import fingerprint
from elastic_agent.checkpoint.strides import match_strides
from elastic_agent.integrations.horovod import world
from elastic_agent.recovery.protocol import odd_ones_out
from elastic_agent.recovery.state_transfer import broadcast_state


def equalize(parts: list[object], at_end: bool, finite: bool) -> list[int]:
    """Collective. Returns the ranks that differed. What no optimizer trains, such as an average, stays a rank's own.

    At the end rank 0 is right if it is finite, since scripts often put their best weights back there alone.
    """
    optimizers = [part for part in parts if isinstance(part, torch.optim.Optimizer)]
    held = [each for optimizer in optimizers for group in optimizer.param_groups for each in group["params"]]
    parameters = [each for each in dict.fromkeys(held) if each.requires_grad]
    rows = world.meet("a comparison of the replicas", fingerprint(parameters, optimizers, finite))
    values = [value for (value,) in rows]
    if not (odd := odd_ones_out(values, by_majority=not at_end)):
        return []
    root = min(set(range(world.size())) - set(odd))
    mine = {"parameters": [each.detach() for each in parameters], "optimizers": [o.state_dict() for o in optimizers]}
    # Buffers are each rank's own, unless that rank's are not finite.
    buffers = [each for part in parts if isinstance(part, torch.nn.Module) for each in part.buffers()]
    mine["buffers"] = buffers if min(values) < 0 else []
    shared = broadcast_state(world.group(), root, tree.split(mine) if world.rank() == root else None)
    if world.rank() in odd:
        theirs = tree.join(*shared)
        for parameter, value in zip(parameters, theirs["parameters"], strict=True):
            parameter.detach().copy_(value)
        for buffer, value in zip(buffers, () if finite else theirs["buffers"], strict=False):
            if buffer.shape == value.shape:
                buffer.detach().copy_(value)
        for optimizer, state in zip(optimizers, theirs["optimizers"], strict=True):
            optimizer.load_state_dict(state)
            match_strides(optimizer)
    return odd
