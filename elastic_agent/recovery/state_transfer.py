"""Sends a state from the ranks that hold it to all others. Every holder sends an equal part, a chunk at a time.

Gloo is given only a buffer of one chunk. An aborted transfer may go on reading or writing that, but nothing else.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from elastic_agent.checkpoint import tree
from elastic_agent.checkpoint.restore import Allocate
from elastic_agent.checkpoint.shards import portion
from elastic_agent.checkpoint.tree import FlatState
from elastic_agent.comm.process_group import Group
from elastic_agent.protocol.errors import UNEQUAL_STATE, UsageError
from elastic_agent.protocol.manifest import Layout

# The chunks of all holders together, which a newcomer receives at once.
ROUND_BYTES = 2**25
_ALIGNMENT = 16

# Views of the state's tensors, and where each lies in the chunk.
_Chunk = list[tuple[int, torch.Tensor]]


def send_state(group: Group, holders: list[int], state: FlatState) -> None:
    _share_layout(group, holders, state.layout)
    newcomers = [rank for rank in range(group.size()) if rank not in holders]
    chunks = _chunks(state.tensors, holders.index(group.rank()), len(holders)) if newcomers else []
    buffer = _buffer_for(chunks)
    for tag, chunk in enumerate(chunks):
        for slot, values in _slots(buffer, chunk):
            slot.copy_(values)
        _move(group, holders, "send", dict.fromkeys(newcomers, buffer[: _length(chunk)]), tag)


def receive_state(group: Group, holders: list[int], allocate: Allocate = tree.allocate) -> FlatState:
    """Uses fresh memory. If the holders are lost halfway, this rank's present state may be the only one left."""
    layout = _share_layout(group, holders, None)
    tensors = allocate(layout)
    parts = {rank: _chunks(tensors, part, len(holders)) for part, rank in enumerate(holders)}
    buffers = {rank: _buffer_for(chunks) for rank, chunks in parts.items()}
    for tag in range(max(map(len, parts.values()))):
        due = {rank: chunks[tag] for rank, chunks in parts.items() if tag < len(chunks)}
        _move(group, holders, "recv", {rank: buffers[rank][: _length(chunk)] for rank, chunk in due.items()}, tag)
        for rank, chunk in due.items():
            for slot, values in _slots(buffers[rank], chunk):
                values.copy_(slot)
    return FlatState(layout, tensors)


def broadcast_state(group: Group, root: int, state: FlatState | None) -> FlatState:
    """Returns the root's state on every rank. The others pass None, and need not know its structure."""
    if group.rank() != root:
        return receive_state(group, [root])
    assert state
    send_state(group, [root], state)
    return state


def _share_layout(group: Group, holders: list[int], layout: Layout | None) -> Layout:
    digests = group.gather_rows([layout.digest if layout else 0])
    if len({digests[rank][0] for rank in holders}) > 1:
        raise UsageError(UNEQUAL_STATE)
    text = group.broadcast_bytes(layout.to_json() if layout and group.rank() == holders[0] else b"", holders[0])
    return layout or Layout.from_json(text)


def _move(group: Group, holders: list[int], method: str, messages: dict[int, torch.Tensor], tag: int) -> None:
    if len(holders) == 1 and group.size() > 2:  # A broadcast spares the one holder from sending a copy to each rank.
        group.broadcast_from(next(iter(messages.values())), holders[0]).wait()
    else:
        group.run_on_gloo(functools.partial(exchange_chunks, method, messages, tag))


def exchange_chunks(method: str, messages: dict[int, torch.Tensor], tag: int, gloo: Any) -> None:
    for work in [getattr(gloo, method)([data], rank, tag) for rank, data in messages.items()]:
        work.wait()


def _chunks(tensors: Sequence[torch.Tensor], part: int, parts: int) -> list[_Chunk]:
    """The chunks follow from shapes and dtypes alone, so the sender and the receiver compute the same ones."""
    most = max(ROUND_BYTES // parts, _ALIGNMENT)
    chunks: list[_Chunk] = []
    for values in itertools.chain(*(_cut(rows.of(tensors), most) for rows in portion(tensors, part, parts))):
        offset = -(-_length(chunks[-1]) // _ALIGNMENT) * _ALIGNMENT if chunks else most
        if offset + values.nbytes <= most:
            chunks[-1].append((offset, values))
        else:
            chunks.append([(0, values)])
    return chunks


def _cut(values: torch.Tensor, most: int) -> Iterator[torch.Tensor]:
    if values.nbytes <= most:
        yield values
    elif rows := most * len(values) // values.nbytes:
        yield from values.split(rows)
    else:
        for row in values:
            yield from _cut(row, most)


def _length(chunk: _Chunk) -> int:
    offset, last = chunk[-1]
    return offset + last.nbytes


def _buffer_for(chunks: list[_Chunk]) -> torch.Tensor:
    on_gpu = any(values.is_cuda for chunk in chunks for _, values in chunk)
    return torch.empty(max(map(_length, chunks), default=0), dtype=torch.uint8, device="cpu", pin_memory=on_gpu)


def _slots(buffer: torch.Tensor, chunk: _Chunk) -> list[tuple[torch.Tensor, torch.Tensor]]:
    return [(buffer[at : at + values.nbytes].view(values.dtype).view(values.shape), values) for at, values in chunk]
