"""Defines the training work that every system is given, and the log in which each records its progress."""

from __future__ import annotations

import json
import os
import time
from dataclasses import asdict, dataclass

import torch
from torch import nn

WORKLOAD, NODE, NOTES, CHECKPOINT = "BENCH_WORKLOAD", "BENCH_NODE", "BENCH_NOTES", "BENCH_CHECKPOINT"
_LAYERS, _STEPS_AN_EPOCH = 10, 50


@dataclass(frozen=True)
class Workload:
    """An MLP with AdamW: 10M parameters by default. A sleep in each micro-batch stands in for GPU time."""

    width: int = 1000
    micro_batches: int = 6
    micro_batch: int = 4
    sleep: float = 0.03
    checkpoint_every: float = 10.0

    @classmethod
    def of_this_node(cls) -> Workload:
        return cls(**json.loads(os.environ[WORKLOAD]))

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @property
    def global_batch(self) -> int:
        return self.micro_batches * self.micro_batch

    def build(self) -> tuple[nn.Module, torch.optim.Optimizer, torch.Tensor]:
        torch.manual_seed(0)
        model = nn.Sequential(
            *(part for _ in range(_LAYERS) for part in (nn.Linear(self.width, self.width), nn.Tanh()))
        )
        data = torch.randn(_STEPS_AN_EPOCH * self.global_batch, self.width)
        return model, torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True), data

    def share(self, data: torch.Tensor, step: int, rank: int, world_size: int) -> tuple[torch.Tensor, ...]:
        """Returns a rank's micro-batches. The global batch is the same at any world size."""
        first = step * self.global_batch % len(data)
        return data[first : first + self.global_batch].split(self.micro_batch)[rank::world_size]

    def loss(self, model: nn.Module, batch: torch.Tensor) -> torch.Tensor:
        time.sleep(self.sleep)
        # The model can never reach this target. Vanishing gradients would turn into slow denormal numbers.
        return nn.functional.mse_loss(model(batch), batch)


def note_ready() -> None:
    """Logs that the script has imported and built all that it needs, so that this node could take a step."""
    _note()


def note_step(index: int, world_size: int, samples: int) -> None:
    """Logs a finished step. `samples` counts those of all ranks."""
    _note(index, world_size, samples)


def _note(*fields: int) -> None:
    with open(os.environ[NOTES], "a") as notes:
        notes.write(" ".join(map(str, (os.environ[NODE], time.time(), *fields))) + "\n")
