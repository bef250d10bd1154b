"""Random numbers that depend on the position in the job, never on rank or history."""

from __future__ import annotations

import hashlib
import random
import sys

import torch


def derive(*position: int | str) -> int:
    return int.from_bytes(hashlib.blake2b(repr(position).encode(), digest_size=8).digest()) >> 1


def seed_host(seed: int) -> None:
    random.seed(seed)
    # Not torch.manual_seed, which spends far longer queueing work for devices that are not in use.
    torch.default_generator.manual_seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed % 2**32)


def seed_unless_seeded(seed: int) -> None:
    """A script's own seed stands. torch starts with a random one of 64 bits, and people choose far smaller ones."""
    if torch.initial_seed() >= 2**32:
        seed_host(seed)
        torch.cuda.manual_seed_all(seed)  # Takes effect if CUDA is ever used.


def seed_all(seed: int, device: torch.device) -> None:
    seed_host(seed)
    if device.type == "cuda":
        seed_gpus(seed)


def seed_gpus(seed: int) -> None:
    """This also makes cuDNN's RNNs draw their dropout state anew. In a forked process it does nothing."""
    if torch.cuda.is_initialized():
        for generator in torch.cuda.default_generators:
            generator.manual_seed(seed)
