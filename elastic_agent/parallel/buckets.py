"""Gathers gradients in flat buckets, and all-reduces each bucket as soon as the last backward pass has filled it.

DDP's reducer does the same, but it is bound to one group, cannot be used again after a failed reduction, and holds a
second copy of the gradients from the first micro-batch to the last.
"""

from __future__ import annotations

import functools
import itertools
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch

from elastic_agent import torch_private
from elastic_agent.comm.process_group import Group
from elastic_agent.protocol.errors import UsageError

BUCKET_BYTES = 25 * 2**20


class _Bucket:
    def __init__(self, parameters: list[torch.nn.Parameter]) -> None:
        self.parameters = parameters
        self.awaited: set[torch.Tensor] = set()
        self.allocate()

    def allocate(self) -> None:
        self.views: dict[torch.Tensor, torch.Tensor] = {}
        self.flat = torch.empty(0)  # The old memory is freed first.
        first, sizes = self.parameters[0], [parameter.numel() for parameter in self.parameters]
        flat = torch.zeros(sum(sizes), dtype=gradient_dtype(first), device=first.device)
        for parameter, offset in zip(self.parameters, itertools.accumulate(sizes, initial=0), strict=False):
            # Fused optimizers need a gradient to be laid out like its parameter.
            strides = torch.empty_like(parameter, device="meta").stride()
            self.views[parameter] = flat.as_strided(parameter.shape, strides, offset)
        self.flat = torch.view_as_real(flat) if flat.is_complex() else flat
        del flat
        self._own_references = self._references()

    @property
    def is_kept(self) -> bool:
        """Whether the script has kept one of the gradients, or a view of one. Clear the parameters' first."""
        return self._references() != self._own_references

    def _references(self) -> int:
        return torch_private.sharers(self.flat) + sum(map(sys.getrefcount, self.views.values()))

    def take(self, parameter: torch.Tensor) -> None:
        """Moves the parameter's gradient into the bucket, where later micro-batches add to it."""
        view, gradient = self.views[parameter], parameter.grad
        if gradient is not view:
            view.zero_() if gradient is None else view.copy_(gradient.detach().to_dense())
            parameter.grad = view


class Buckets:
    """The buckets of some parameters. Every rank reduces all of them in the same order, whichever it has used."""

    def __init__(self, parameters: list[torch.nn.Parameter]) -> None:
        self._buckets = [_Bucket(each) for each in _divide(parameters[::-1])]  # Backward passes begin at the end.
        self._hooks = [
            parameter.register_post_accumulate_grad_hook(functools.partial(_accumulated, weakref.ref(self), number))
            for number, bucket in enumerate(self._buckets)
            for parameter in bucket.parameters
        ]
        self._lock = threading.Lock()  # Autograd has a thread for each device.
        self._group: Group | None = None  # It is set during the backward pass that reduces.
        self._reductions: list[Any] = []
        self._listening = False
        self._idle: set[torch.Tensor] = set()  # The parameters that the last reducing pass did not reach.
        self.unused: set[torch.Tensor] = set()  # Those that have no gradient from this rank.

    def begin(self) -> None:
        for number, bucket in enumerate(self._buckets):
            # An aborted all-reduce may go on writing to its bucket.
            if number < len(self._reductions) or bucket.is_kept:
                bucket.allocate()
        self._reductions, self.unused = [], set()

    def accumulate(self, loss: torch.Tensor) -> None:
        self._listening = True
        try:
            loss.backward()
        finally:
            self._listening, self._group = False, None

    def reduce(self, group: Group, loss: torch.Tensor | None, on_computed: Callable[[], None]) -> None:
        """Accumulates the last loss, if this rank has one, and sums the gradients over the group."""
        if loss is not None:
            # One unused parameter would hold up all later buckets, but searching the graph for it takes time.
            absent = self._idle - {getattr(leaf, "variable", None) for leaf in leaves(loss)} if self._idle else set()
            for bucket in self._buckets:
                bucket.awaited = bucket.views.keys() - absent
            self._group = group
            self.accumulate(loss)
            self._idle = absent.union(*(bucket.awaited for bucket in self._buckets))
        on_computed()
        while len(self._reductions) < len(self._buckets):
            self._start_next(group)
        for reduction in self._reductions:
            reduction.wait()

    def confirm(self) -> None:
        """Notes that the reduction is known to be complete, so that its memory may be used again."""
        self._reductions = []

    def release(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _take(self, number: int, parameter: torch.Tensor) -> None:
        with self._lock:
            if number < len(self._reductions):
                raise UsageError(
                    "A parameter got a gradient after its reduction had begun. Reentrant activation checkpointing "
                    "does that: pass use_reentrant=False."
                )
            bucket = self._buckets[number]
            bucket.take(parameter)
            if self._group is not None:
                bucket.awaited.discard(parameter)
                while len(self._reductions) < len(self._buckets) - 1 and not self._next.awaited:
                    self._start_next(self._group)

    @property
    def _next(self) -> _Bucket:
        return self._buckets[len(self._reductions)]

    def _start_next(self, group: Group) -> None:
        bucket = self._next
        for parameter in bucket.parameters:
            if parameter.grad is None:
                self.unused.add(parameter)
            bucket.take(parameter)
        self._reductions.append(None)  # The bucket counts as spoiled even if the start fails.
        # A sum, since DDP's division by the world size would make float16 overflow depend on that size.
        self._reductions[-1] = group.allreduce([bucket.flat]).get_future()


def _accumulated(owner: weakref.ref[Buckets], number: int, parameter: torch.Tensor) -> None:
    if (buckets := owner()) and buckets._listening and parameter.grad is not None:
        buckets._take(number, parameter)


def _divide(parameters: list[torch.nn.Parameter]) -> list[list[torch.nn.Parameter]]:
    """Returns buckets of one kind of gradient each, in the order in which their last parameters come."""
    filling: dict[tuple[torch.device, torch.dtype], tuple[list[torch.nn.Parameter], int]] = {}
    full = []
    for parameter in parameters:
        kind = parameter.device, gradient_dtype(parameter)
        members, size = filling.pop(kind, ([], 0))
        members.append(parameter)
        if size + parameter.nbytes >= BUCKET_BYTES:
            full.append(members)
        else:
            filling[kind] = members, size + parameter.nbytes
    return full + [members for members, _ in filling.values()]


def gradient_dtype(parameter: torch.nn.Parameter) -> torch.dtype:
    return getattr(parameter, "grad_dtype", None) or parameter.dtype


def leaves(loss: torch.Tensor) -> list[Any]:
    """Returns the nodes of the loss's graph that accumulate gradients."""
    seen: set[Any] = set()
    waiting: list[Any] = [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return [node for node in seen if not node.next_functions]
