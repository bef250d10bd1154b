"""One rank's part of a checkpoint: choosing it, copying it and storing it."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from elastic_agent.checkpoint.catalog import key_of
from elastic_agent.checkpoint.tree import FlatState
from elastic_agent.protocol.errors import StorageError
from elastic_agent.protocol.manifest import CheckpointId, Layout, Piece, Shard
from elastic_agent.storage import Storage, file_checksum


@dataclass(frozen=True)
class Rows:
    """Consecutive rows of one of the state's tensors. A scalar has one row."""

    tensor: int
    first: int
    count: int

    def of(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        whole = tensors[self.tensor]
        return whole.narrow(0, self.first, self.count) if whole.dim() else whole


def portion(tensors: Sequence[torch.Tensor], part: int, parts: int) -> Iterator[Rows]:
    """Lay the tensors end to end, cut them into equal parts at row boundaries, and yield one part."""
    total = sum(tensor.nbytes for tensor in tensors)
    low, high = total * part // parts, total * (part + 1) // parts
    start = 0
    for index, tensor in enumerate(tensors):
        if tensor.nbytes:
            rows = len(tensor) if tensor.dim() else 1
            # A row belongs to the part that holds its first byte.
            first, last = (min(rows, max(0, -((start - edge) * rows // tensor.nbytes))) for edge in (low, high))
            if first < last:
                yield Rows(index, first, last - first)
        start += tensor.nbytes


@dataclass(frozen=True)
class Snapshot:
    """A rank's share of the state, copied so that training can go on."""

    rank: int
    world_size: int
    layout: Layout
    copies: list[tuple[Rows, torch.Tensor]]
    seconds: float


def take_snapshot(state: FlatState, rank: int, world_size: int) -> Snapshot:
    began, (layout, tensors) = time.monotonic(), state
    copies = [
        (rows, rows.of(tensors).to("cpu", copy=True, memory_format=torch.contiguous_format))
        for rows in portion(tensors, rank, world_size)
    ]
    return Snapshot(rank, world_size, layout, copies, time.monotonic() - began)


def write_shard(storage: Storage, checkpoint: CheckpointId, snapshot: Snapshot) -> Shard:
    """Store the snapshot as torch.distributed.checkpoint does: `torch.save` outputs, one after another."""
    name = f"__{snapshot.rank}_0.distcp"
    pieces = []
    try:
        with tempfile.NamedTemporaryFile() as file:
            for rows, values in snapshot.copies:
                offset = file.tell()
                torch.save(values, file)
                length = file.tell() - offset
                pieces.append(
                    Piece(
                        tensor=rows.tensor,
                        first_row=rows.first,
                        rows=rows.count,
                        offset=offset,
                        length=length,
                    )
                )
            file.flush()
            path = Path(file.name)
            storage.upload(key_of(checkpoint, name), path)
            return Shard(file=name, size=file.tell(), sha256=file_checksum(path), pieces=tuple(pieces))
    except (OSError, RuntimeError) as error:  # torch.save reports a full disk as a RuntimeError.
        raise StorageError(f"cannot stage a shard in {tempfile.gettempdir()} ({error})") from error
