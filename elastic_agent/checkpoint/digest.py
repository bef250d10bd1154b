"""Computes strong digests of tensors on their own device, so that equal tensors need not be stored or sent again.

The bytes are read as blocks of 64-bit words, and each block is reduced to three sums of its words times fixed random
keys. Only those sums reach the host, where SHA-256 joins them. A change to a single word always changes the digest,
and any other change that was not made to fit the keys is missed with a chance of at most 2**-47.

Digests are stored in manifests, so the result must never change. `fingerprint.py` has the weaker checksum that is cheap
enough for every step.
"""

from __future__ import annotations

import ctypes
import functools
import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch

from elastic_agent.checkpoint import tree

_WORDS = 2**12
_BLOCK_BYTES = 8 * _WORDS
# A product that wraps around loses most of a change in a word's high bits, so two of the sums move those bits down.
_SHIFTS = (0, 16, 32)
# The bytes that one operation reads. A CPU keeps them in its cache, and a GPU needs twice as much for scratch.
_CPU_BYTES, _GPU_BYTES = 2**20, 2**25


def digests(tensors: Sequence[torch.Tensor]) -> list[str]:
    """Returns 32 hex digits for each tensor's dtype, shape and bytes, which are the same for any device and strides.

    Of a sharded tensor, only this rank's rows count. A GPU works on the calling thread's current stream, and is waited
    for once. The GIL is free while the bytes are read.
    """
    local = [tree.local_part(tensor).detach() for tensor in tensors]
    hashes = [hashlib.sha256(f"{tensor.dtype}{tuple(tensor.shape)}".encode()) for tensor in local]
    by_device: dict[torch.device, list[tuple[int, torch.Tensor]]] = defaultdict(list)
    for index, tensor in enumerate(local):
        for sums in map(_sums, _blocks(tensor)):
            # Small tensors that are kept between large scratch ones would fragment the heap, by up to the input's size.
            if sums.is_cpu:
                hashes[index].update(ctypes.string_at(sums.data_ptr(), sums.nbytes))
            else:
                by_device[tensor.device].append((index, sums))
    for parts in by_device.values():
        on_host = torch.cat([sums for _, sums in parts]).cpu()
        for (index, _), sums in zip(parts, on_host.split([len(sums) for _, sums in parts]), strict=True):
            hashes[index].update(ctypes.string_at(sums.data_ptr(), sums.nbytes))
    return [each.hexdigest()[:32] for each in hashes]


def _blocks(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Yields the tensor's bytes as matrices with a block in each row. The last block is padded to whole words."""
    if not tensor.numel():
        return
    flat = tensor.resolve_conj().resolve_neg().contiguous()
    data = flat.as_strided((flat.numel(),), (1,)).view(torch.uint8)  # A lone element may have any stride.
    whole = len(data) - len(data) % _BLOCK_BYTES
    most = _CPU_BYTES if tensor.is_cpu else _GPU_BYTES
    for part in (*data[:whole].split(most), data[whole:]):
        if len(part) % 8 or part.storage_offset() % 8 or part.data_ptr() % 8:
            part = torch.cat([part, part.new_zeros(-len(part) % 8)])
        if len(part):
            yield part.view(torch.int64).view(-1, min(_WORDS, len(part) // 8))


def _sums(words: torch.Tensor) -> torch.Tensor:
    """Integer sums wrap around, so they do not depend on the order of the additions."""
    sums = []
    for shift, keys in zip(_SHIFTS, _keys(words.device)[:, : words.shape[1]], strict=True):
        shifted = words >> shift if shift else words
        sums.append(shifted @ keys if words.is_cpu else (shifted * keys).sum(1))  # CUDA has no integer `@`.
    return torch.stack(sums, 1)


@functools.cache
def _keys(device: torch.device) -> torch.Tensor:
    random = bytearray(hashlib.shake_128(b"elastic-train").digest(len(_SHIFTS) * _BLOCK_BYTES))
    return (torch.frombuffer(random, dtype=torch.int64).view(len(_SHIFTS), _WORDS) | 1).to(device)
