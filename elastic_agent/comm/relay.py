"""Passes tensors along chains of ranks, a chunk at a time, so that copies and the network's hops all overlap.

It uses no collective, so it can run on another thread while the group's collectives do. Gloo is only ever given buffers
of one chunk to write to, since an aborted transfer may go on writing there.
"""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from elastic_agent.comm.process_group import Group

CHUNK_BYTES = 2**22
_AHEAD = 2  # How many further chunks may be arriving while one is unpacked.
_BUFFERS = _AHEAD + 2
_ALIGNMENT = 16
_FIRST_TAG = 2**30  # The script's own messages have smaller tags.

# Pieces, and where each lies in the chunk.
_Chunk = list[tuple[int, torch.Tensor]]
_Post = Callable[[torch.Tensor], dist.Work]


class _Leg(NamedTuple):
    chunk: _Chunk
    receive: _Post | None
    send: _Post | None


class Stream(NamedTuple):
    """One rank's part in moving some pieces: it reads them if there is no `source`, and otherwise writes them."""

    pieces: Sequence[torch.Tensor]
    source: int | None
    target: int | None


def cut(values: torch.Tensor) -> Iterator[torch.Tensor]:
    """Cuts a tensor into views that fit a chunk. They follow from its shape and dtype alone."""
    if values.nbytes <= CHUNK_BYTES:
        yield from [values] if values.nbytes else []
    elif rows := CHUNK_BYTES * len(values) // values.nbytes:
        yield from values.split(rows // 8 * 8 or rows)  # Pieces that begin at a whole word are read with no copy.
    else:
        for row in values:
            yield from cut(row)


class Relay:
    """Moves one rank's streams.

    `check` is given each piece that the rank reads and its copy, before the copy is sent. `on_write` is called before
    each chunk is unpacked.
    """

    def __init__(
        self,
        group: Group,
        check: Callable[[torch.Tensor, torch.Tensor], None] = lambda piece, copy: None,
        on_write: Callable[[], None] = lambda: None,
    ) -> None:
        self._group, self._check, self._on_write = group, check, on_write
        self._messages = Counter[tuple[str, int]]()

    def run(self, streams: Sequence[Stream]) -> None:
        """Returns once all has been sent and written. Ranks must list the streams that they share in the same order."""
        turns = itertools.zip_longest(*([(chunk, each) for chunk in _chunks(each.pieces)] for each in streams))
        legs = [self._leg(*each) for turn in turns for each in turn if each]
        size = max((_length(leg.chunk) for leg in legs), default=0)
        on_gpu = any(piece.is_cuda for each in streams for piece in each.pieces)
        buffers = [torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=on_gpu) for _ in legs[:_BUFFERS]]
        using: dict[int, dist.Work] = {}  # The message that each buffer is in use for.

        def begin(slot: int, leg: _Leg) -> None:
            if slot in using:
                using.pop(slot).wait()
            data = buffers[slot][: _length(leg.chunk)]
            if leg.receive:
                using[slot] = leg.receive(data)
            elif leg.send:
                _copy(pairs := _slots(data, leg.chunk))
                for copy, piece in pairs:
                    self._check(piece, copy)
                using[slot] = leg.send(data)

        def end(slot: int, leg: _Leg) -> None:
            using.pop(slot).wait()
            data = buffers[slot][: _length(leg.chunk)]
            if leg.send:
                using[slot] = leg.send(data)
            self._on_write()
            _copy([(piece, copy) for copy, piece in _slots(data, leg.chunk)])

        for at in range(len(legs) + _AHEAD):
            if at < len(legs):
                begin(at % _BUFFERS, legs[at])
            if at >= _AHEAD and legs[at - _AHEAD].receive:
                end((at - _AHEAD) % _BUFFERS, legs[at - _AHEAD])
        for work in using.values():
            work.wait()

    def _leg(self, chunk: _Chunk, stream: Stream) -> _Leg:
        return _Leg(chunk, self._message("recv", stream.source), self._message("send", stream.target))

    def _message(self, method: str, peer: int | None) -> _Post | None:
        """Both ends number their messages alike, so the order in which threads post them does not matter."""
        if peer is None:
            return None
        self._messages[method, peer] += 1
        group, tag = self._group, _FIRST_TAG + self._messages[method, peer]
        return lambda data: group.start_on_gloo(functools.partial(exchange_chunk, method, data, peer, tag))


def exchange_chunk(method: str, data: torch.Tensor, peer: int, tag: int, gloo: Any) -> None:
    getattr(gloo, method)([data], peer, tag).wait()


def _copy(pairs: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
    """Copies the second of each pair to the first, and waits for a GPU only once."""
    for target, source in pairs:
        target.copy_(source, non_blocking=True)
    for gpu in {each.device for pair in pairs for each in pair if each.is_cuda}:
        torch.cuda.current_stream(gpu).synchronize()


def _chunks(pieces: Sequence[torch.Tensor]) -> list[_Chunk]:
    chunks: list[_Chunk] = []
    for piece in pieces:
        offset = -(-_length(chunks[-1]) // _ALIGNMENT) * _ALIGNMENT if chunks else CHUNK_BYTES
        if offset + piece.nbytes <= CHUNK_BYTES:
            chunks[-1].append((offset, piece))
        else:
            chunks.append([(0, piece)])
    return chunks


def _length(chunk: _Chunk) -> int:
    offset, last = chunk[-1]
    return offset + last.nbytes


def _slots(data: torch.Tensor, chunk: _Chunk) -> list[tuple[torch.Tensor, torch.Tensor]]:
    return [(data[at : at + piece.nbytes].view(piece.dtype).view(piece.shape), piece) for at, piece in chunk]
