"""One rank's part of a checkpoint: choosing it, copying it and storing it."""

from __future__ import annotations

import threading
import time
import zlib
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import IO, cast

import torch

from elastic_agent.checkpoint.catalog import key_of
from elastic_agent.checkpoint.staging import Copy, Staging
from elastic_agent.checkpoint.tree import FlatState, held, is_sharded
from elastic_agent.protocol.manifest import CheckpointId, Layout, Piece, Shard
from elastic_agent.storage import Storage

# A reader fetches whole pieces, so this bounds what it reads beyond the rows that it wants.
PIECE_BYTES = 2**22
# More than `torch.save` adds to a tensor's values, which is about 1.5 KB.
_MOST_FRAMING = 2**13


@dataclass(frozen=True)
class RowRange:
    """Consecutive rows of one of the state's tensors. A scalar has one row."""

    tensor: int
    first: int
    count: int

    @classmethod
    def whole(cls, tensor: int, shape: Sequence[int]) -> RowRange:
        return cls(tensor, 0, shape[0] if shape else 1)

    @classmethod
    def of_rank(cls, tensor: int, shape: Sequence[int], rank: int, world_size: int) -> RowRange:
        """Of a sharded tensor. `torch.chunk` cuts those, so the last ranks may have few rows or none."""
        most = -(-shape[0] // world_size)
        first = min(shape[0], most * rank)
        return cls(tensor, first, min(most, shape[0] - first))

    def of(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        whole = tensors[self.tensor]
        return whole.narrow(0, self.first, self.count) if whole.dim() else whole


def portion(tensors: Sequence[torch.Tensor], part: int, parts: int) -> Iterator[RowRange]:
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
                yield RowRange(index, first, last - first)
        start += tensor.nbytes


def _pieces_of(rows: RowRange, values: torch.Tensor) -> Iterator[tuple[RowRange, torch.Tensor]]:
    """Views of `values`, which holds those rows. A row is never cut, so a wide one makes a larger piece."""
    if values.nbytes:
        most = max(1, PIECE_BYTES * rows.count // values.nbytes)
        for first in range(0, rows.count, most):
            part = values[first : first + most] if values.dim() else values
            yield RowRange(rows.tensor, rows.first + first, min(most, rows.count - first)), part


class Superseded(Exception):
    """A newer snapshot has taken this one's memory."""


@dataclass(frozen=True)
class Snapshot:
    """A rank's share of the state, copied so that training can go on."""

    rank: int
    world_size: int
    layout: Layout
    copies: list[tuple[RowRange, Copy]]
    overwritten: threading.Event
    seconds: float


def take_snapshot(state: FlatState, rank: int, world_size: int, staging: Staging | None = None) -> Snapshot:
    """An equal part of what all ranks have, and this rank's rows of what is sharded."""
    replicated = [torch.empty(0) if is_sharded(tensor) else tensor for tensor in state.tensors]
    share = [(rows, rows.of(replicated)) for rows in portion(replicated, rank, world_size)]
    for index, tensor in enumerate(state.tensors):
        if is_sharded(tensor):
            share.append((RowRange.of_rank(index, tensor.shape, rank, world_size), held(tensor)))
    return _snapshot_of(state.layout, share, rank, world_size, staging)


def _snapshot_of(
    layout: Layout,
    share: Sequence[tuple[RowRange, torch.Tensor]],
    rank: int,
    world_size: int,
    staging: Staging | None = None,
) -> Snapshot:
    """Each tensor of `share` holds just its rows. The shares of all ranks together hold each row once."""
    began = time.monotonic()
    pieces = [piece for each in share for piece in _pieces_of(*each)]
    copies, overwritten = (staging or Staging()).fill([values for _, values in pieces])
    placed = [(rows, copy) for (rows, _), copy in zip(pieces, copies, strict=True)]
    return Snapshot(rank, world_size, layout, placed, overwritten, time.monotonic() - began)


def write_shard(storage: Storage, checkpoint: CheckpointId, snapshot: Snapshot) -> Shard:
    """Store the snapshot as torch.distributed.checkpoint does: `torch.save` outputs, one after another."""
    name = f"__{snapshot.rank}_0.distcp"
    pieces: list[Piece] = []

    def chunks(outputs: Iterable[_Saved]) -> Iterator[bytes | memoryview]:
        for (rows, _), saved in zip(snapshot.copies, outputs, strict=True):
            yield from saved.chunks
            # Only now, when storage has taken the bytes, can it be known that they were still this snapshot's.
            if snapshot.overwritten.is_set():
                raise Superseded
            pieces.append(
                Piece(
                    tensor=rows.tensor,
                    first_row=rows.first,
                    rows=rows.count,
                    offset=pieces[-1].end if pieces else 0,
                    length=sum(map(len, saved.chunks)),
                    crc32=saved.crc32,
                )
            )

    copies = [copy for _, copy in snapshot.copies]
    pool = ThreadPoolExecutor(2)
    try:
        most = sum(len(copy.data) + _MOST_FRAMING for copy in copies)
        storage.put_chunks(key_of(checkpoint, name), chunks(pool.map(_Saved, copies)), most)
    finally:
        pool.shutdown(cancel_futures=True)
    return Shard(file=name, size=pieces[-1].end if pieces else 0, pieces=tuple(pieces))


class _Saved:
    """What `torch.save` writes for a copy, with the values left where they are."""

    def __init__(self, copy: Copy) -> None:
        self._data = copy.data
        self.chunks: list[bytes | memoryview] = []
        self.crc32 = 0
        torch.save(copy.values, cast(IO[bytes], self))

    def write(self, data: memoryview) -> None:
        self.crc32 = zlib.crc32(data, self.crc32)
        self.chunks.append(self._data if len(data) == len(self._data) > _MOST_FRAMING else bytes(data))

    def flush(self) -> None:
        """`torch.save` calls it."""
