"""Implements Horovod's all-reduce, which takes several tensors at once."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Generic, TypeVar

import torch
import torch.distributed as dist

from elastic_agent.integrations.horovod import world
from elastic_agent.protocol.errors import UsageError

T = TypeVar("T")


class Op(Enum):
    # These are Horovod's own numbers, since they end up in configuration files.
    Average, Sum, Adasum, Min, Max, Product = range(6)


Average, Sum, Adasum, Min, Max, Product = Op

_TORCH_OPS = {
    Average: dist.ReduceOp.SUM,
    Sum: dist.ReduceOp.SUM,
    Min: dist.ReduceOp.MIN,
    Max: dist.ReduceOp.MAX,
    Product: dist.ReduceOp.PRODUCT,
}
# Gloo fails on other dtypes only in mid-collective, which would look like a lost peer.
_INTEGERS = (torch.uint8, torch.int8, torch.int32, torch.int64)
_REDUCIBLE = (*_INTEGERS, torch.float16, torch.bfloat16, torch.float32, torch.float64)


@dataclass(frozen=True)
class AsyncHandle(Generic[T]):
    """A collective under way. It works on copies: an aborted one may go on writing, and must not reach the model."""

    works: list[dist.Work]
    finish: Callable[[], T]

    def wait(self) -> T:
        for work in self.works:
            work.wait()
        with torch.no_grad():
            return self.finish()


def choose_op(op: Op | None, average: bool | None = None) -> Op:
    if op is not None and average is not None:
        raise UsageError("Give Horovod either op= or average=, not both.")
    chosen = Op(op) if op is not None else Average if average is None or average else Sum
    if chosen is Adasum:
        raise UsageError("hvd.Adasum is not supported. Use hvd.Average, and scale the learning rate by hvd.size().")
    return chosen


def check_dense(tensor: torch.Tensor, call: str) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise UsageError(f"{call} takes tensors, not a {type(tensor).__name__}.")
    if tensor.layout != torch.strided:
        raise UsageError(f"{call} does not support sparse tensors. Pass tensor.to_dense().")


@dataclass(frozen=True)
class Reduction:
    op: Op
    name: str | None = None
    prescale: float = 1.0
    postscale: float = 1.0

    def start(self, tensors: Sequence[torch.Tensor]) -> AsyncHandle[list[torch.Tensor]]:
        kinds: dict[tuple[torch.device, torch.dtype], list[int]] = {}
        for index, tensor in enumerate(tensors):
            check_dense(tensor, "hvd.allreduce()")
            if tensor.dtype not in _REDUCIBLE:
                raise UsageError(f"hvd.allreduce() does not support {tensor.dtype}. Convert the tensor first.")
            kinds.setdefault((tensor.device, tensor.dtype), []).append(index)
        shapes = [tensor.shape for tensor in tensors]
        details = shapes, [(device.type, dtype, indices) for (device, dtype), indices in kinds.items()]
        world.meet(f"hvd.allreduce(name={self.name!r}, op=hvd.{self.op.name})", details=details)
        group, options = world.group(), dist.AllreduceOptions()
        options.reduceOp = _TORCH_OPS[self.op]  # type: ignore[assignment, unused-ignore]
        flats = [torch.cat([tensors[index].detach().flatten() for index in indices]) for indices in kinds.values()]
        works = [group.allreduce([_scale(flat, self.prescale)], options) for flat in flats if flat.numel()]

        def finish() -> list[torch.Tensor]:
            results: dict[int, torch.Tensor] = {}
            for flat, indices in zip(flats, kinds.values(), strict=True):
                _scale(flat, self.postscale)
                if self.op is Average:
                    flat.div_(group.size(), rounding_mode=None if flat.is_floating_point() else "trunc")
                parts = flat.split([shapes[index].numel() for index in indices])
                results |= {index: part.view(shapes[index]) for index, part in zip(indices, parts, strict=True)}
            return [results[index] for index in range(len(shapes))]

        # The result is cached, since a second wait must not scale again.
        return AsyncHandle(works, functools.cache(finish))


def _scale(flat: torch.Tensor, factor: float) -> torch.Tensor:
    if factor == 1:
        return flat
    return flat.mul_(factor) if flat.is_floating_point() else flat.copy_(flat.double() * factor)
