"""A cheap check that the replicas are still equal, bit for bit."""

from __future__ import annotations

import ctypes
import math
import zlib
from collections import Counter
from collections.abc import Iterable

import torch

from elastic_agent.checkpoint import tree

COMPARE_EVERY = 100
_READ_WHOLE = 4096
_SAMPLED = 251
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def fingerprint(
    parameters: Iterable[torch.Tensor], optimizers: Iterable[torch.optim.Optimizer], finite: bool = True
) -> int:
    """A checksum that is the same on any device. It is never 0, and is negative if the replica is not `finite`."""
    values: list[object] = [*parameters]
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            values.append(group.get("lr"))
            for parameter in group["params"]:
                state = optimizer.state.get(parameter, {})
                values += [state[name] for name in sorted(state)]
    checksum = zlib.crc32(repr([float(value) for value in values if isinstance(value, int | float)]).encode())
    # All sums are started before the first is read, so that a GPU is kept busy.
    for sums in [_sums(value) for value in values if isinstance(value, torch.Tensor) and is_plain(value)]:
        on_host = sums.cpu().contiguous()
        checksum = zlib.crc32(ctypes.string_at(on_host.data_ptr(), on_host.nbytes), checksum)
    return (checksum % 2**30 + 1) * (1 if finite else -1)


def sample(tensor: torch.Tensor) -> torch.Tensor:
    """A small tensor whole, or values from all over a large one. Of a sharded one, only this rank's rows count."""
    own = tree.held(tensor).detach()
    if own.numel() <= _READ_WHOLE:
        return own
    return own.take(torch.arange(0, own.numel(), own.numel() // _SAMPLED | 1, device=own.device))


def odd_ones_out(fingerprints: list[int], by_majority: bool = True) -> list[int]:
    """The ranks that differ from the right replica. 0 means that a fingerprint was not taken.

    A finite replica always beats one that is not. Then the most common one wins, and in a tie the lowest rank's.
    """
    if not all(fingerprints):
        return []
    candidates = [value for value in fingerprints if value > 0] or fingerprints
    right = Counter(candidates).most_common(1)[0][0] if by_majority else candidates[0]
    return [rank for rank, value in enumerate(fingerprints) if value != right]


def repair_report(step: int, odd: int, world_size: int) -> str:
    """For each of the `odd` ranks."""
    return (
        f"Its parameters or optimizer state differed from {'most' if 2 * odd < world_size else 'some'} others' at "
        f"step {step}, and were replaced with theirs. Either the script changes them on some ranks only, or hardware "
        "differs or is faulty."
    )


def is_plain(tensor: torch.Tensor) -> bool:
    """Lazy, sparse, sharded and quantized tensors cannot be read as bits."""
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
