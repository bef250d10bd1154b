"""Collectives over Python objects and whole states."""

from __future__ import annotations

import pickle
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from elastic_agent.checkpoint import tree
from elastic_agent.checkpoint.tree import FlatState
from elastic_agent.integrations.horovod import collectives, world
from elastic_agent.protocol.manifest import Layout


def broadcast_object(obj: Any, root_rank: int = 0, name: str | None = None) -> Any:
    collectives.meet_at_root("hvd.broadcast_object", root_rank, name)
    if world.rank() == root_rank:
        _spread(pickle.dumps(obj), root_rank)
        return obj
    return pickle.loads(_spread(b"", root_rank))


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
    if world.rank() == root_rank:
        share_state(tree.split(optimizer.state_dict()), root_rank)
    else:
        optimizer.load_state_dict(tree.join(*share_state(None, root_rank)))


def share_state(state: FlatState | None, root: int) -> FlatState:
    """The root's state. The others need not know its structure, and get it in fresh host memory."""
    if world.rank() == root:
        assert state
        _spread(state.layout.to_json(), root)
        for tensor in state.tensors:
            collectives.overwrite(tensor.cpu().contiguous(), root).wait()
        return state
    layout = Layout.from_json(_spread(b"", root))
    return FlatState(layout, [collectives.overwrite(tensor, root).wait() for tensor in tree.allocate(layout)])


def _spread(data: bytes, root: int) -> bytes:
    return _to_bytes(world.group().spread(_to_tensor(data or b" "), root))


def _to_tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _to_bytes(tensor: torch.Tensor) -> bytes:
    data = bytearray(len(tensor))
    torch.frombuffer(data, dtype=torch.uint8).copy_(tensor)
    return bytes(data)
