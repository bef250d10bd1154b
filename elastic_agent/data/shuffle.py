"""Computes the order of an epoch's samples. Stored jobs depend on that order, so no formula here may change."""

from __future__ import annotations

import torch

from elastic_agent.data import seeds
from elastic_agent.protocol.batches import BatchPlan

_ROUNDS = 8
_WORD = 2**64 - 1


def epoch_order(plan: BatchPlan, epoch: int) -> torch.Tensor | None:
    """Returns the index of the sample at each position of the epoch, or None if the job does not shuffle."""
    generator = torch.Generator().manual_seed(seeds.derive(plan.seed, "epoch", epoch))
    return torch.randperm(plan.samples, generator=generator, device="cpu") if plan.shuffle else None


class Permutation:
    """A shuffled `range(count)` that needs no table: a Feistel network, applied until its result is in range."""

    def __init__(self, count: int, seed: int) -> None:
        self._count = count
        # With fewer bits, the network reaches some orders far more often than others.
        self._half = max(3, ((count - 1).bit_length() + 1) // 2)
        self._keys = [seeds.derive(seed, number) for number in range(_ROUNDS)]

    def __getitem__(self, position: int) -> int:
        if not 0 <= position < self._count:
            raise IndexError(position)
        half, value = self._half, position
        while True:
            left, right = divmod(value, 1 << half)
            for key in self._keys:
                mixed = (right + key) * 0x9E3779B97F4A7C15 & _WORD
                mixed = (mixed ^ mixed >> 32) * 0xD6E8FEB86659FD93 & _WORD
                left, right = right, left ^ mixed >> 64 - half
            if (value := left << half | right) < self._count:
                return value
