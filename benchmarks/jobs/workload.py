"""Defines the training work that every system is given, and the log in which each records its progress."""

from __future__ import annotations

import json
import os
import re
import time
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from torch import nn

WORKLOAD, NODE, NOTES, CHECKPOINT = "BENCH_WORKLOAD", "BENCH_NODE", "BENCH_NOTES", "BENCH_CHECKPOINT"
NODES = 3
# The wait for stragglers is the command's default. A shorter one than a step would drop healthy replicas.
LIGHTHOUSE_TUNING = {"heartbeat_timeout_ms": 1000, "join_timeout_ms": 60000, "quorum_tick_ms": 20}
_LAYERS, _STEPS_AN_EPOCH, _GROUPS = 10, 50, 2


@dataclass(frozen=True)
class Workload:
    """An MLP with AdamW: 10M parameters by default. A sleep in each micro-batch stands in for GPU time."""

    width: int = 1000
    micro_batches: int = 6
    micro_batch: int = 4
    sleep: float = 0.03
    checkpoint_every: float = 10.0
    frozen_layers: int = 0  # They come before the trained ones.
    group_size: int = 0  # If given, a node has so many workers, and they shard one copy of the model.

    @classmethod
    def of_this_node(cls) -> Workload:
        return cls(**json.loads(os.environ[WORKLOAD]))

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @property
    def nodes(self) -> int:
        return _GROUPS if self.group_size else NODES

    @property
    def workers_a_node(self) -> int:
        return self.group_size or 1

    @property
    def global_batch(self) -> int:
        return self.micro_batches * self.micro_batch

    @property
    def steps_between_saves(self) -> int:
        """For the frameworks, which count steps. One takes about 0.3 s."""
        return round(self.checkpoint_every / 0.3)

    @property
    def state_bytes(self) -> int:
        return 4 * (self.width + 1) * self.width * (3 * _LAYERS + self.frozen_layers)

    def build(self) -> tuple[nn.Module, torch.optim.Optimizer, torch.Tensor]:
        torch.manual_seed(0)
        layers = [nn.Linear(self.width, self.width) for _ in range(self.frozen_layers + _LAYERS)]
        for layer in layers[: self.frozen_layers]:
            layer.requires_grad_(False)
        model = nn.Sequential(*(part for layer in layers for part in (layer, nn.Tanh())))
        data = torch.randn(_STEPS_AN_EPOCH * self.global_batch, self.width)
        return model, self.optimizer(model), data

    def optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        return torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=1e-4, fused=True)

    def share(self, data: torch.Tensor, step: int, rank: int, world_size: int) -> tuple[torch.Tensor, ...]:
        """Returns a rank's micro-batches. The global batch is the same at any world size."""
        first = step * self.global_batch % len(data)
        return data[first : first + self.global_batch].split(self.micro_batch)[rank::world_size]

    def loss(self, model: nn.Module, batch: torch.Tensor) -> torch.Tensor:
        time.sleep(self.sleep * len(batch) / self.micro_batch)
        # The model can never reach this target. Vanishing gradients would turn into slow denormal numbers.
        return nn.functional.mse_loss(model(batch), batch)


def note_ready(model: nn.Module) -> None:
    """Logs that the script has built its model, and at its first forward pass, the memory that it has given back."""

    def note_memory(*_: object) -> None:
        hook.remove()
        kilobytes = dict(re.findall(r"(Vm\w+):\s*(\d+)", Path("/proc/self/status").read_text()))
        _note("memory", 1024 * (int(kilobytes["VmHWM"]) - int(kilobytes["VmRSS"])))

    Path("/proc/self/clear_refs").write_text("5")  # Resets the kernel's record of peak memory.
    hook = model.register_forward_pre_hook(note_memory)
    _note("ready")


def note_step(index: int, nodes: int, samples: int) -> None:
    """Logs a finished step. One worker on each node calls it, and `samples` counts those of all ranks."""
    _note("step", index, nodes, samples)


def _note(*fields: object) -> None:
    with open(os.environ[NOTES], "a") as notes:
        notes.write(" ".join(map(str, (os.environ[NODE], time.time(), *fields))) + "\n")
