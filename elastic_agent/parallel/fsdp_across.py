"""Adds up the gradients of a sharded job's groups, once a pass. Each rank sums its own rows with its counterparts'.

FSDP would do this itself on a mesh with two dimensions. But every parameter and its optimizer state keep their mesh, so
the number of groups could change only by sharding the model again.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from typing import Any

import torch

from elastic_agent.comm.process_group import Group

_BUCKET_BYTES = 2**25
_LARGEST_COPIED = 2**20


@torch.no_grad()
def sum_across(across: Group, parameters: list[torch.nn.Parameter]) -> None:
    """Only two buckets are under way at a time, which bounds the memory of their copies."""
    pending = deque[tuple[Any, torch.Tensor, list[torch.Tensor]]]()
    for parts in _buckets(parameters):
        flat = torch.cat(parts) if len(parts) > 1 else parts[0]
        pending.append((across.allreduce([flat]), flat, parts))
        if len(pending) > 1:
            _finish(*pending.popleft())
    for bucket in pending:
        _finish(*bucket)


def _finish(work: Any, flat: torch.Tensor, parts: list[torch.Tensor]) -> None:
    work.wait()
    if len(parts) > 1:
        for part, summed in zip(parts, flat.split([len(part) for part in parts]), strict=True):
            part.copy_(summed)


def _buckets(parameters: list[torch.nn.Parameter]) -> Iterator[list[torch.Tensor]]:
    """Yields flat views of the gradients. A large one is summed where it is, in a bucket of its own."""
    small: list[torch.Tensor] = []
    size = 0
    for parameter in parameters:
        if not parameter.requires_grad:
            continue
        gradient: Any = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        parameter.grad, rows = gradient, gradient.to_local().view(-1)
        if rows.nbytes > _LARGEST_COPIED:
            yield [rows]
        elif rows.nbytes:
            if small and (small[0].dtype != rows.dtype or size >= _BUCKET_BYTES):
                yield small
                small, size = [], 0
            small.append(rows)
            size += rows.nbytes
    if small:
        yield small
