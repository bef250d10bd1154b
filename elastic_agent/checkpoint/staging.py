"""Provides the host memory that holds a rank's snapshot while it is written to storage."""

from __future__ import annotations

import contextlib
import mmap
import threading
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch

_ALIGNMENT = 16
# The memory comes in blocks of at most this size, so that a share that grows after a resize only adds to it.
_BLOCK = 2**26
# A block's size is rounded up to this, so that a state that grows a little between checkpoints still fits.
_ROUNDING = 2**21
# The end of a block is lost if the next piece does not fit.
_SLACK = 1.1
_CUDA_HOST_REGISTER_PORTABLE = 1


class Copy(NamedTuple):
    """One staged tensor, and the same memory as bytes. The storage is no larger, as `torch.save` writes all of it."""

    values: torch.Tensor
    data: memoryview


class Staging:
    """Memory for one snapshot. It is reused, since touching and pinning new pages costs more than copying."""

    def __init__(self) -> None:
        self._blocks: list[_Block] = []
        self._lock = threading.Lock()
        self._overwritten = threading.Event()

    def reserve(self, size: int, device: torch.device) -> None:
        """Prepares memory for a snapshot of about `size` bytes from this device. Any thread may call it."""
        with self._lock:
            while (missing := int(size * _SLACK) - sum(len(block.memory) for block in self._blocks)) > 0:
                self._blocks.append(_Block(min(missing, _BLOCK)))
                self._blocks[-1].touch()
            for block in self._blocks if device.type == "cuda" else ():
                block.pin(device)

    def fill(self, sources: Sequence[torch.Tensor]) -> tuple[list[Copy], threading.Event]:
        """Copies non-empty tensors. Also returns an event that is set before the next call overwrites the copies."""
        with self._lock:
            self._overwritten.set()
            self._overwritten = threading.Event()
            places = self._place([_round_up(source.nbytes, _ALIGNMENT) for source in sources])
            copies = []
            for source, (block, offset) in zip(sources, places, strict=True):
                if source.is_cuda:
                    block.pin(source.device)
                data = block.memory[offset : offset + source.nbytes]
                values = torch.frombuffer(data, dtype=source.dtype).view(source.shape)
                copies.append(Copy(values.copy_(source.detach(), non_blocking=True), data))
            for gpu in {source.device for source in sources if source.is_cuda}:
                torch.cuda.current_stream(gpu).synchronize()
            return copies, self._overwritten

    def _place(self, sizes: list[int]) -> list[tuple[_Block, int]]:
        """Lays the sizes out in order. It adds blocks as needed, and frees unused ones beyond twice the need."""
        blocks, places = self._blocks, []
        number, offset, left = 0, 0, sum(sizes)
        for size in sizes:
            while number < len(blocks) and offset + size > len(blocks[number].memory):
                number, offset = number + 1, 0
            if number == len(blocks):
                blocks.append(_Block(max(size, min(left, _BLOCK))))
            places.append((blocks[number], offset))
            offset, left = offset + size, left - size
        while len(blocks) > number + 1 and sum(len(block.memory) for block in blocks) > 2 * sum(sizes):
            blocks.pop()
        return places


class _Block:
    def __init__(self, size: int) -> None:
        self._map = mmap.mmap(-1, _round_up(size, _ROUNDING), flags=mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError, AttributeError):  # Huge pages are much quicker to touch, where they exist.
            self._map.madvise(mmap.MADV_HUGEPAGE)
        self.memory, self._pinned = memoryview(self._map), False

    def touch(self) -> None:
        torch.frombuffer(self.memory, dtype=torch.uint8)[:: mmap.PAGESIZE].zero_()  # torch releases the GIL.

    def pin(self, gpu: torch.device) -> None:
        if self._pinned:
            return
        # A DataLoader's fork would copy the pinned pages, or on older kernels leave the GPU writing to the child's
        # pages.
        self._map.madvise(mmap.MADV_DONTFORK)
        # `pin_memory=True` is avoided, since its allocator rounds up to a power of two and keeps freed memory.
        cudart, address = torch.cuda.cudart(), torch.frombuffer(self.memory, dtype=torch.uint8).data_ptr()
        with torch.cuda.device(gpu):  # A new thread's current device would be GPU 0.
            torch.cuda.check_error(
                int(cudart.cudaHostRegister(address, len(self.memory), _CUDA_HOST_REGISTER_PORTABLE))
            )
        self._pinned = True
        weakref.finalize(self, _unpin, gpu, address, self.memory).atexit = False


def _unpin(gpu: torch.device, address: int, _memory: memoryview) -> None:
    """Is given the memory so that it stays mapped until now."""
    with torch.cuda.device(gpu):
        torch.cuda.cudart().cudaHostUnregister(address)


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit
