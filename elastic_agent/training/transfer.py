"""Sends the job's state to newcomers. Every holder sends an equal part."""

from __future__ import annotations

from typing import Any

import torch

from elastic_agent.checkpoint import tree
from elastic_agent.checkpoint.shards import portion
from elastic_agent.checkpoint.tree import FlatState
from elastic_agent.protocol.errors import UNEQUAL_STATE, UsageError
from elastic_agent.protocol.manifest import Layout
from elastic_agent.training.group import Group


def send_state(group: Group, holders: list[int], state: FlatState) -> None:
    _share_layout(group, holders, state.layout)
    newcomers = [rank for rank in range(group.size()) if rank not in holders]
    mine = [rows.of(state.tensors) for rows in portion(state.tensors, holders.index(group.rank()), len(holders))]

    def send(gloo: Any) -> None:
        for tag, values in enumerate(mine):
            data = _as_bytes(values.cpu().contiguous())
            for work in [gloo.send([data], rank, tag) for rank in newcomers]:
                work.wait()

    group.run_on_gloo(send)


def receive_state(group: Group, holders: list[int]) -> FlatState:
    """Into fresh memory: an abandoned transfer may go on writing, and must leave the model alone."""
    layout = _share_layout(group, holders, None)
    tensors = tree.allocate(layout)

    def receive(gloo: Any) -> None:
        works = [
            gloo.recv([_as_bytes(rows.of(tensors))], rank, tag)
            for part, rank in enumerate(holders)
            for tag, rows in enumerate(portion(tensors, part, len(holders)))
        ]
        for work in works:
            work.wait()

    group.run_on_gloo(receive)
    return FlatState(layout, tensors)


def _share_layout(group: Group, holders: list[int], layout: Layout | None) -> Layout:
    digests = group.table([layout.digest if layout else 0])
    if len({digests[rank][0] for rank in holders}) > 1:
        raise UsageError(UNEQUAL_STATE)
    text = bytearray(layout.to_json() if layout and group.rank() == holders[0] else b" ")
    received = group.spread(torch.frombuffer(text, dtype=torch.uint8), holders[0])
    return layout or Layout.from_json(bytes(received.tolist()))


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    # as_strided and not reshape, which leaves a one-element view with whatever stride it had.
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
