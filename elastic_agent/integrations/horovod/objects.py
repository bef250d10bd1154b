"""Collectives over Python objects and whole states."""

from __future__ import annotations

import pickle
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from elastic_agent.checkpoint import tree
from elastic_agent.checkpoint.strides import match_strides
from elastic_agent.integrations.horovod import collectives, world
from elastic_agent.recovery.state_transfer import broadcast_state


def broadcast_object(obj: Any, root_rank: int = 0, name: str | None = None) -> Any:
    collectives.meet_at_root("hvd.broadcast_object", root_rank, name)
    is_root = world.rank() == root_rank
    data = world.group().broadcast_bytes(pickle.dumps(obj) if is_root else b"", root_rank)
    return obj if is_root else pickle.loads(data)


def allgather_object(obj: Any, name: str | None = None) -> list[Any]:
    parts = collectives.gather_parts(_to_tensor(pickle.dumps(obj)), name or "objects").wait()
    return [pickle.loads(_to_bytes(part)) for part in parts]


def broadcast_parameters(params: Mapping[str, torch.Tensor] | Iterable[Any], root_rank: int) -> None:
    """Takes a `state_dict()`, `named_parameters()` or `parameters()`."""
    for each in sorted(params.items()) if isinstance(params, Mapping) else params:
        name, tensor = each if isinstance(each, tuple) else (None, each)
        collectives.broadcast_(tensor, root_rank, name)


def broadcast_optimizer_state(optimizer: torch.optim.Optimizer, root_rank: int, model: object = None) -> None:
    """Horovod needs `model` to find sparse gradients."""
    collectives.meet_at_root("hvd.broadcast_optimizer_state", root_rank, None)
    is_root = world.rank() == root_rank
    state = broadcast_state(world.group(), root_rank, tree.split(optimizer.state_dict()) if is_root else None)
    if not is_root:
        optimizer.load_state_dict(tree.join(*state))
        match_strides(optimizer)


def _to_tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _to_bytes(tensor: torch.Tensor) -> bytes:
    data = bytearray(len(tensor))
    torch.frombuffer(data, dtype=torch.uint8).copy_(tensor)
    return bytes(data)
