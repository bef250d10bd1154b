"""Compares gradients and buffers, which are sums over micro-batches and so depend on the order of summation.

AdamW turns the last bit of a gradient near zero into a whole update. So the disturbed run measures how far its sums are
from the calm run's, and then continues with the calm run's. Everything computed from them can be compared exactly.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path

import torch

from elastic_agent.checkpoint import tree
from elastic_agent.checkpoint.shards import RowRange
from elastic_agent.parallel.buffer_trial import saved_ids
from elastic_agent.verify.readings import whole
from elastic_agent.verify.records import Gap, noise

# A GPU's backward kernels and FSDP's reduction may round in half precision, whatever the gradient's own type.
_HIDDEN_NOISE = 0.05

Tensors = dict[str, torch.Tensor]


def store(modules: Mapping[str, torch.nn.Module], file: Path) -> None:
    kinds = _gradients(modules), _buffers(modules)
    with file.open("wb") as stream:  # With a Python file, a full disk raises an error that says so.
        torch.save([{name: whole(each).to("cpu", copy=True) for name, each in kind.items()} for kind in kinds], stream)


@torch.no_grad()
def adopt(
    modules: Mapping[str, torch.nn.Module], file: Path, rank: int, world_size: int, exact: bool = False
) -> tuple[Gap, ...]:
    """Overwrites the gradients and buffers with the calm run's, and returns the gaps. All ranks must call it."""

    def take(own: torch.Tensor, calm: torch.Tensor) -> tuple[float, float]:
        distances = _distances(whole(own).cpu(), calm)
        rows = RowRange.of_rank(0, calm.shape, rank, world_size).of([calm]) if tree.is_sharded(own) else calm
        tree.local_part(own).copy_(rows)
        return distances

    def allowed(own: torch.Tensor) -> float:
        return 0.0 if exact else _allowed(own, world_size)

    gradients, buffers = _gradients(modules), _buffers(modules)
    calm_gradients, calm_buffers = torch.load(file, mmap=True, weights_only=True)
    if odd := (_shapes(gradients) ^ _shapes(calm_gradients)) or (_shapes(buffers) ^ _shapes(calm_buffers)):
        name = min(odd)[0]
        return (Gap(name=name if name in buffers else f"the gradient of {name}", size=math.inf, allowed=0),)
    gaps = []
    # Compare all gradients as one vector. A single one may be all noise, like that of a bias before a BatchNorm.
    if parts := [take(own, calm_gradients[name]) for name, own in gradients.items()]:
        apart, size = (math.hypot(*column) for column in zip(*parts, strict=True))
        gaps.append(Gap(name="the gradient", size=_ratio(apart, size), allowed=max(map(allowed, gradients.values()))))
    for name, own in buffers.items():
        gaps.append(Gap(name=name, size=_ratio(*take(own, calm_buffers[name])), allowed=allowed(own)))
    return tuple(gaps)


def _gradients(modules: Mapping[str, torch.nn.Module]) -> Tensors:
    named = (pair for prefix, module in modules.items() for pair in module.named_parameters(prefix))
    return {name: parameter.grad for name, parameter in named if parameter.grad is not None}


def _buffers(modules: Mapping[str, torch.nn.Module]) -> Tensors:
    saved = saved_ids(modules.values())
    named = (pair for prefix, module in modules.items() for pair in module.named_buffers(prefix))
    return {name: buffer for name, buffer in named if id(buffer) in saved and buffer.is_floating_point()}


def _shapes(tensors: Tensors) -> set[tuple[str, tuple[int, ...]]]:
    return {(name, tuple(tensor.shape)) for name, tensor in tensors.items()}


def _distances(own: torch.Tensor, calm: torch.Tensor) -> tuple[float, float]:
    """Returns the norms of `own - calm` and of `calm`. Elements that overflowed in both count as equal."""
    wide = torch.promote_types(calm.dtype, torch.float64)
    counts = own.isfinite() | calm.isfinite()
    own, calm = own.to(wide).where(counts, 0), calm.to(wide).where(counts, 0)
    return float((own - calm).norm()), float(calm.norm())


def _ratio(apart: float, size: float) -> float:
    return apart / size if 0 < size < math.inf and math.isfinite(apart) else math.inf if apart else 0.0


def _allowed(own: torch.Tensor, world_size: int) -> float:
    if world_size == 1 and not own.is_cuda:
        return 0.0
    return max(noise(torch.finfo(own.dtype).eps), _HIDDEN_NOISE if own.is_cuda or tree.is_sharded(own) else 0.0)
