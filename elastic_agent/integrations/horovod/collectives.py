"""The collectives that autograd does not see: those in place, and those that give a handle."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from elastic_agent.integrations.horovod import world
from elastic_agent.integrations.horovod.reduction import AsyncHandle, Op, Reduction, check_dense, choose_op
from elastic_agent.protocol.errors import UsageError

T = TypeVar("T")
U = TypeVar("U")


def synchronize(handle: AsyncHandle[T]) -> T:
    return handle.wait()


def poll(handle: AsyncHandle[T]) -> bool:
    return all(work.is_completed() for work in handle.works)


def barrier() -> None:
    world.meet("hvd.barrier()")


def allreduce_async(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: Op | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> AsyncHandle[Tensor]:
    handle = grouped_allreduce_async([tensor], average, name, op, prescale_factor, postscale_factor)
    return _then(handle, lambda results: results[0])


def allreduce_async_(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: Op | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> AsyncHandle[Tensor]:
    return _then(allreduce_async(tensor, average, name, op, prescale_factor, postscale_factor), tensor.copy_)


def allreduce_(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: Op | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Tensor:
    return allreduce_async_(tensor, average, name, op, prescale_factor, postscale_factor).wait()


def grouped_allreduce_async(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: Op | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> AsyncHandle[list[Tensor]]:
    return Reduction(choose_op(op, average), name, prescale_factor, postscale_factor).start(tensors)


def grouped_allreduce_async_(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: Op | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> AsyncHandle[list[Tensor]]:
    handle = grouped_allreduce_async(tensors, average, name, op, prescale_factor, postscale_factor)
    return _then(handle, lambda results: [old.copy_(new) for old, new in zip(tensors, results, strict=True)])


def grouped_allreduce_(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: Op | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[Tensor]:
    return grouped_allreduce_async_(tensors, average, name, op, prescale_factor, postscale_factor).wait()


def allgather_async(tensor: Tensor, name: str | None = None) -> AsyncHandle[Tensor]:
    return _then(gather_parts(tensor, name), torch.cat)


def gather_parts(tensor: Tensor, name: str | None) -> AsyncHandle[list[Tensor]]:
    """Gathers every rank's tensor. Their first dimensions may differ."""
    check_dense(tensor, "hvd.allgather()")
    tensor = torch.atleast_1d(tensor.detach())
    details = tensor.shape[1:], tensor.dtype, tensor.device.type
    lengths = [row[0] for row in world.meet(f"hvd.allgather(name={name!r})", len(tensor), details=details)]
    padded = tensor.new_zeros(max(lengths), *tensor.shape[1:])
    padded[: len(tensor)] = tensor
    parts = [torch.empty_like(padded) for _ in lengths]
    works = [world.group().allgather([list(map(_as_bytes, parts))], [_as_bytes(padded)])] if padded.numel() else []
    return AsyncHandle(works, lambda: [part[:length] for part, length in zip(parts, lengths, strict=True)])


def broadcast_async(tensor: Tensor, root_rank: int, name: str | None = None) -> AsyncHandle[Tensor]:
    check_dense(tensor, "hvd.broadcast()")
    meet_at_root("hvd.broadcast", root_rank, name, details=(tensor.shape, tensor.dtype, tensor.device.type))
    return overwrite(tensor.detach().clone(memory_format=torch.contiguous_format), root_rank)


def broadcast_async_(tensor: Tensor, root_rank: int, name: str | None = None) -> AsyncHandle[Tensor]:
    return _then(broadcast_async(tensor, root_rank, name), tensor.copy_)


def broadcast_(tensor: Tensor, root_rank: int, name: str | None = None) -> Tensor:
    return broadcast_async_(tensor, root_rank, name).wait()


def meet_at_root(call: str, root_rank: int, name: str | None, details: object = None) -> None:
    if not 0 <= root_rank < world.size():
        raise UsageError(f"{call}() got root_rank={root_rank}, but the world size is {world.size()}. Use rank 0.")
    world.meet(f"{call}(root_rank={root_rank}, name={name!r})", details=details)


def overwrite(buffer: Tensor, root: int) -> AsyncHandle[Tensor]:
    """Fills a contiguous tensor that nothing else uses with the root's."""
    work = [world.group().broadcast_from(_as_bytes(buffer), root)] if buffer.numel() else []
    return AsyncHandle(work, lambda: buffer)


def _as_bytes(tensor: Tensor) -> Tensor:
    """Views the tensor as bytes, so that any dtype can be sent."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _then(handle: AsyncHandle[T], action: Callable[[T], U]) -> AsyncHandle[U]:
    return AsyncHandle(handle.works, lambda: action(handle.finish()))
