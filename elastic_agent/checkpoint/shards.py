"""Chooses one rank's part of a checkpoint, copies it to host memory, and writes it to storage as a shard."""

from __future__ import annotations

import heapq
import math
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from elastic_agent.checkpoint.catalog import key_of
from elastic_agent.checkpoint.framing import MOST_FRAMING, Framed
from elastic_agent.checkpoint.staging import Copy, Staging
from elastic_agent.checkpoint.tree import FlatState, dtype_named, is_sharded, local_part
from elastic_agent.protocol.manifest import CheckpointId, Layout, Piece, Shard
from elastic_agent.storage import Storage

# A reader fetches whole pieces, so a piece's size limits how much it reads beyond the rows that it wants.
PIECE_BYTES = 2**22
# Fewer frozen bytes than this are not worth a file of their own, and are stored anew each time.
LEAST_SHARED = 2**18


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
        """Returns a rank's rows of a sharded tensor. As with `torch.chunk`, the last ranks may get few or none."""
        most = -(-shape[0] // world_size)
        first = min(shape[0], most * rank)
        return cls(tensor, first, min(most, shape[0] - first))

    def of(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        whole = tensors[self.tensor]
        return whole.narrow(0, self.first, self.count) if whole.dim() else whole


def portion(tensors: Sequence[torch.Tensor], part: int, parts: int) -> Iterator[RowRange]:
    """Lays the tensors end to end, cuts them into `parts` equal parts at row boundaries, and yields one part."""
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


def own_rows(index: int, sharded: Any, rank: int, world_size: int) -> tuple[RowRange, torch.Tensor]:
    """Returns the rows of a sharded tensor that a rank stores, and their values. Ranks with the same shard share it."""
    size = sharded.device_mesh.size()
    held = RowRange.of_rank(index, sharded.shape, rank % size, size)
    part = RowRange.of_rank(0, [held.count], rank // size, world_size // size)
    return RowRange(index, held.first + part.first, part.count), part.of([local_part(sharded)])


def _pieces_of(rows: RowRange, values: torch.Tensor) -> Iterator[tuple[RowRange, torch.Tensor]]:
    """Cuts `values`, which holds `rows`, into views of about PIECE_BYTES. A piece has at least one whole row."""
    if values.nbytes:
        most = max(1, PIECE_BYTES * rows.count // values.nbytes)
        for first in range(0, rows.count, most):
            part = values[first : first + most] if values.dim() else values
            yield RowRange(rows.tensor, rows.first + first, min(most, rows.count - first)), part


class Superseded(Exception):
    """Raised when a newer snapshot has overwritten the memory of the snapshot that is being written."""


class Unstaged(NamedTuple):
    """Frozen rows that a snapshot has no copy of. `values` is the script's own tensor, and had this digest."""

    rows: RowRange
    values: torch.Tensor
    digest: str
    stored: bool  # If not, they are uploaded from `values`, which must not change until then.


# Given a rank's pieces, chooses those that need no copy, by their places in the list.
LeaveOut = Callable[[Layout, Sequence[tuple[RowRange, torch.Tensor]]], dict[int, Unstaged]]


@dataclass(frozen=True)
class Snapshot:
    """A rank's share of the state, copied so that training can go on."""

    rank: int
    world_size: int
    layout: Layout
    copies: list[tuple[RowRange, Copy]]
    overwritten: threading.Event
    seconds: float
    fingerprint: int = 0  # That of the replica, if the ranks have not compared theirs at the boundary.
    unstaged: Collection[Unstaged] = ()


def take_snapshot(
    state: FlatState,
    rank: int,
    world_size: int,
    staging: Staging | None = None,
    rank_0_only: Collection[int] = (),
    leave_out: LeaveOut = lambda *_: {},
) -> Snapshot:
    """Copies this rank's share at once."""
    began = time.monotonic()
    pieces = share_of(state, rank, world_size, rank_0_only)
    left_out = leave_out(state.layout, pieces)
    pieces = [piece for at, piece in enumerate(pieces) if at not in left_out]
    copies, overwritten = (staging or Staging()).fill([values for _, values in pieces])
    placed = [(rows, copy) for (rows, _), copy in zip(pieces, copies, strict=True)]
    return Snapshot(
        rank, world_size, state.layout, placed, overwritten, time.monotonic() - began, 0, [*left_out.values()]
    )


def untrained(layout: Layout) -> set[int]:
    """Returns the indices of the tensors whose rows are stored only if they have changed."""
    found = {index: entry for index, entry in enumerate(layout.tensors) if entry.role != "trained"}
    size = sum(math.prod(entry.shape) * dtype_named(entry.dtype).itemsize for entry in found.values())
    return set(found) if size >= LEAST_SHARED else set()


def share_of(
    state: FlatState, rank: int, world_size: int, rank_0_only: Collection[int] = ()
) -> list[tuple[RowRange, torch.Tensor]]:
    """Returns views of an equal part of what all ranks have, and of this rank's rows of what is sharded.

    `rank_0_only` has the indices of tensors that may differ between the ranks. Rank 0 takes those whole.
    """
    replicated = [
        torch.empty(0) if is_sharded(tensor) or index in rank_0_only else tensor
        for index, tensor in enumerate(state.tensors)
    ]
    steady = untrained(state.layout)
    trained = [torch.empty(0) if index in steady else tensor for index, tensor in enumerate(replicated)]
    share = [(rows, rows.of(trained)) for rows in portion(trained, rank, world_size)]
    # Rows that may be frozen are cut alike at any world size, so that their digests still fit after a resize.
    loads = [(0, each) for each in range(world_size)]
    for index in sorted(steady):
        for rows, values in _pieces_of(RowRange.whole(index, replicated[index].shape), replicated[index]):
            load, taker = loads[0]
            heapq.heapreplace(loads, (load + values.nbytes, taker))
            share += [(rows, values)] if taker == rank else []
    for index, tensor in enumerate(state.tensors):
        if is_sharded(tensor):
            share.append(own_rows(index, tensor, rank, world_size))
        elif index in rank_0_only and rank == 0:
            share.append((RowRange.whole(index, tensor.shape), tensor))
    return [piece for each in share for piece in _pieces_of(*each)]


def write_shard(storage: Storage, checkpoint: CheckpointId, snapshot: Snapshot) -> Shard:
    return write_file(storage, checkpoint, snapshot, f"__{snapshot.rank}_0.distcp")


def write_file(storage: Storage, checkpoint: CheckpointId, snapshot: Snapshot, name: str) -> Shard:
    """Stores the snapshot as torch.distributed.checkpoint does: `torch.save` outputs, one after another."""
    pieces: list[Piece] = []

    def chunks(outputs: Iterable[Framed]) -> Iterator[bytes | memoryview]:
        for (rows, _), saved in zip(snapshot.copies, outputs, strict=True):
            yield from saved.chunks
            # Storage reads the staging memory directly, so check afterwards that no newer snapshot overwrote it.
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
        most = sum(len(copy.data) + MOST_FRAMING for copy in copies)
        storage.put_chunks(key_of(checkpoint, name), chunks(pool.map(Framed, copies)), most)
    finally:
        pool.shutdown(cancel_futures=True)
    return Shard(file=name, size=pieces[-1].end if pieces else 0, pieces=tuple(pieces))
