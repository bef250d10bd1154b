"""Seeds the random generators from the position in the job, so that no draw depends on the rank or on history."""

from __future__ import annotations

import hashlib
import random
import sys

import torch


def derive(*position: int | str) -> int:
    """Hashes a position, such as `(job_seed, step, "load", 3)`, to a seed. Stored jobs depend on this formula."""
    return int.from_bytes(hashlib.blake2b(repr(position).encode(), digest_size=8).digest()) >> 1


def seed_host(seed: int) -> None:
    random.seed(seed)
    # torch.manual_seed would spend far longer, queueing work for devices that are not in use.
    torch.default_generator.manual_seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed % 2**32)


def seed_unless_seeded(seed: int) -> None:
    """Seeds the generators unless the script has. torch's default seed has 64 bits, and people pick small ones."""
    if torch.initial_seed() >= 2**32:
        seed_host(seed)
        torch.cuda.manual_seed_all(seed)  # Takes effect if CUDA is ever used.


def seed_all(seed: int, device: torch.device) -> None:
    seed_host(seed)
    if device.type == "cuda":
        seed_gpus(seed)


def seed_gpus(seed: int) -> None:
    """Seeds every GPU, which also resets the dropout state of cuDNN's RNNs. It does nothing in a forked process."""
    if torch.cuda.is_initialized():
        for generator in torch.cuda.default_generators:
            generator.manual_seed(seed)
