"""The collectives that autograd sees. Their gradients are Horovod 0.28's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from elastic_agent.integrations.horovod import collectives, world
from elastic_agent.integrations.horovod.compression import Compression, Compressor
from elastic_agent.integrations.horovod.reduction import Average, Op, Reduction, Sum, check_dense, choose_op
from elastic_agent.protocol.errors import UsageError


def allreduce(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    compression: Compressor = Compression.none,
    op: Op | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Tensor:
    return grouped_allreduce([tensor], average, name, compression, op, prescale_factor, postscale_factor)[0]


def grouped_allreduce(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    compression: Compressor = Compression.none,
    op: Op | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[Tensor]:
    reduction = Reduction(choose_op(op, average), name, prescale_factor, postscale_factor)
    for tensor in tensors:
        check_dense(tensor, "hvd.allreduce()")
    packed = [compression.compress(tensor) for tensor in tensors]
    results = _Reduce.apply(reduction, *(tensor for tensor, _ in packed))  # type: ignore[no-untyped-call]
    return [compression.decompress(result, context) for result, (_, context) in zip(results, packed, strict=True)]


def allgather(tensor: Tensor, name: str | None = None) -> Tensor:
    gathered: Tensor = _Gather.apply(tensor, name)  # type: ignore[no-untyped-call]
    return gathered


def broadcast(tensor: Tensor, root_rank: int, name: str | None = None) -> Tensor:
    received: Tensor = _Broadcast.apply(tensor, root_rank, name)  # type: ignore[no-untyped-call]
    return received


class _Reduce(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, reduction: Reduction, *tensors: Tensor) -> tuple[Tensor, ...]:
        context.reduction = reduction
        # Autograd would not let the caller change views of one buffer in place.
        return tuple(result.clone() for result in reduction.start(tensors).wait())

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        if context.reduction.op not in (Average, Sum):
            raise UsageError(f"hvd.allreduce(op=hvd.{context.reduction.op.name}) has no gradient. Detach its input.")
        return None, *_Reduce.apply(context.reduction, *gradients)  # type: ignore[no-untyped-call]


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor, name: str | None) -> Tensor:
        parts, rank = collectives.gather_parts(tensor, name).wait(), world.rank()
        context.rows = sum(map(len, parts[:rank])), len(parts[rank])
        context.shape = tensor.shape
        return torch.cat(parts)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return allreduce(gradients[0]).narrow(0, *context.rows).reshape(context.shape), None


class _Broadcast(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor, root_rank: int, name: str | None) -> Tensor:
        context.is_root = world.rank() == root_rank
        return collectives.broadcast_async(tensor, root_rank, name).wait()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        average = allreduce(gradients[0])
        return average if context.is_root else torch.zeros_like(average), None, None
