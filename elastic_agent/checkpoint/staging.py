"""Provides the host memory that holds a rank's snapshot while it is written to storage."""

from __future__ import annotations

import itertools
import mmap
import threading
import weakref
from collections.abc import Sequence
from typing import NamedTuple, cast

import torch

_ALIGNMENT = 16
# The size is rounded up to this, so that a state that grows a little between checkpoints can reuse the memory.
_ROUNDING = 2**20
_CUDA_HOST_REGISTER_PORTABLE = 1


class Copy(NamedTuple):
    """One staged tensor, and the same memory as bytes. The storage is no larger, as `torch.save` writes all of it."""

    values: torch.Tensor
    data: memoryview


class Staging:
    """Memory for one snapshot. It is reused, since touching and pinning new pages costs more than copying."""

    def __init__(self) -> None:
        self._memory = memoryview(b"")
        self._unpin: weakref.finalize[[int], Staging] | None = None
        self._overwritten = threading.Event()

    def fill(self, sources: Sequence[torch.Tensor]) -> tuple[list[Copy], threading.Event]:
        """Copies non-empty tensors. Also returns an event that is set before the next call overwrites the copies."""
        self._overwritten.set()
        self._overwritten = threading.Event()
        offsets = [0, *itertools.accumulate(_round_up(source.nbytes, _ALIGNMENT) for source in sources)]
        gpus = {source.device for source in sources if source.is_cuda}
        self._resize(_round_up(offsets[-1] + 1, _ROUNDING))
        if gpus and not self._unpin:
            with torch.cuda.device(next(iter(gpus))):  # A new thread's current device would be GPU 0.
                self._pin()
        copies = []
        for source, offset in zip(sources, offsets, strict=False):
            data = self._memory[offset : offset + source.nbytes]
            values = torch.frombuffer(data, dtype=source.dtype).view(source.shape)
            copies.append(Copy(values.copy_(source.detach(), non_blocking=True), data))
        for gpu in gpus:
            torch.cuda.current_stream(gpu).synchronize()
        return copies, self._overwritten

    def _resize(self, size: int) -> None:
        if size != len(self._memory):
            if self._unpin:
                self._unpin()
            self._memory, self._unpin = memoryview(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)), None

    def _pin(self) -> None:
        # A DataLoader's fork would copy the pinned pages, or on older kernels leave the GPU writing to the child's
        # pages.
        cast(mmap.mmap, self._memory.obj).madvise(mmap.MADV_DONTFORK)
        # `pin_memory=True` is avoided, since its allocator rounds up to a power of two and keeps freed memory.
        cudart, address = torch.cuda.cudart(), torch.frombuffer(self._memory, dtype=torch.uint8).data_ptr()
        torch.cuda.check_error(int(cudart.cudaHostRegister(address, len(self._memory), _CUDA_HOST_REGISTER_PORTABLE)))
        self._unpin = weakref.finalize(self, cudart.cudaHostUnregister, address)
        self._unpin.atexit = False


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit
