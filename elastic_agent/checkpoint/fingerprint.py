"""Computes cheap checksums of tensors, to check that replicas are still equal or that a tensor has not changed."""

from __future__ import annotations

import ctypes
import math
import zlib
from collections.abc import Callable, Iterable

import torch

from elastic_agent.checkpoint import tree

_READ_WHOLE = 4096
_SAMPLED = 251
# A prime, so that values which move by whole rows of a weight land in other columns.
_COLUMNS = 1031
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def fingerprint(
    parameters: Iterable[torch.Tensor],
    optimizers: Iterable[torch.optim.Optimizer],
    finite: bool = True,
    reduce: Callable[[torch.Tensor], torch.Tensor] | None = None,
) -> int:
    """Returns a checksum that is the same on any device. It is never 0, and is negative unless `finite`.

    Checkpoints hold the fingerprints of datasets, so a release must not change the value. Where none is stored,
    `reduce=checksum` takes half the time.
    """
    values: list[object] = [*parameters]
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            values.append(group.get("lr"))
            for parameter in group["params"]:
                state = optimizer.state.get(parameter, {})
                values += [state[name] for name in sorted(state)]
    values = [*map(tree.local_part, values)]
    total = zlib.crc32(repr([float(value) for value in values if isinstance(value, int | float)]).encode())
    # All sums are started before the first is read, so that a GPU is kept busy.
    for sums in [(reduce or _sums)(each) for each in values if isinstance(each, torch.Tensor) and is_plain(each)]:
        total = crc(sums, total)
    return (total % 2**30 + 1) * (1 if finite else -1)


def checksum(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a few KB that change with the tensor's bytes. It reads them once, and does not wait for a GPU.

    The bytes are laid out in rows of 64-bit integers, and the columns are summed. Integer sums wrap around, need no
    copy, and do not depend on the order of the additions, so they are the same on any device.
    """
    values = tensor.detach().resolve_conj().resolve_neg().reshape(-1)
    if values.stride(0) != 1 or values.storage_offset() * values.element_size() % 8 or values.data_ptr() % 8:
        values = values.clone(memory_format=torch.contiguous_format)
    data = values.view(torch.uint8)
    if len(data) <= 8 * _COLUMNS:
        return data
    summed = (len(data) - 1) // (8 * _COLUMNS) * 8 * _COLUMNS
    return torch.cat([data[:summed].view(torch.int64).view(-1, _COLUMNS).sum(0).view(torch.uint8), data[summed:]])


def crc(tensor: torch.Tensor, start: int = 0) -> int:
    """The CRC-32 of the tensor's bytes. It needs no NumPy, which a worker may lack."""
    on_host = tensor.cpu().contiguous()
    return zlib.crc32(ctypes.string_at(on_host.data_ptr(), on_host.nbytes), start)


def sample(tensor: torch.Tensor) -> torch.Tensor:
    """Returns all of a small tensor, or evenly spaced values of a large one. Only this rank's rows are read."""
    own = tree.local_part(tensor).detach()
    if own.numel() <= _READ_WHOLE:
        return own
    return own.take(torch.arange(0, own.numel(), own.numel() // _SAMPLED | 1, device=own.device))


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether the tensor can be read as bits, which lazy, meta, sparse, sharded and quantized ones cannot."""
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta or tensor.is_quantized:
        return False
    return tensor.layout == torch.strided and type(tensor.detach()) is torch.Tensor


def _sums(tensor: torch.Tensor) -> torch.Tensor:
    """Lays the bits out as a square, and sums its rows and its columns: a value that moves changes one of them.

    Integer sums wrap around, need no copy, and do not depend on the order of the additions.
    """
    real = torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor.detach()
    kind = _INTEGERS[real.element_size()]
    bits = real.view(kind).reshape(-1)
    if len(bits) <= _READ_WHOLE:
        return bits
    side = math.isqrt(len(bits))
    square = bits[: side * side].view(side, side)
    return torch.cat([square.sum(0, dtype=kind), square.sum(1, dtype=kind), bits[side * side :]])
