"""Sums one term for each micro-batch in a fixed order, so that no bit depends on which rank computed which.

The order is that of a binary tree over the micro-batches' numbers: ((0 + 1) + (2 + 3)) + ((4 + 5) + ...). A rank has a
run of consecutive numbers, and adds up the subtrees that lie within it. Each rank then receives a slice of everyone's
partial sums, finishes the tree for that slice, and shares the result.

These are ordinary floating-point additions, so infinity, NaN and signed zeros behave as in any sum. A term passes
through log2(n) roundings, where adding one term after another would pass it through up to n - 1.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import torch
import torch.distributed as dist

from elastic_agent.comm.process_group import Group

# Ranks exchange this much of a sum at a time, which bounds the memory that they receive into.
_SEGMENT_BYTES = 64 * 2**20
_ALIGNMENT = 16  # In elements. Kernels are faster on aligned tensors.
# Adding this changes no value, whereas 0.0 would turn -0.0 into 0.0.
_NOTHING = -0.0

Terms = Sequence[torch.Tensor | None]


class TreeSum:
    """Sums lists of tensors like `templates`, in the real type `dtype`. Its memory is reused from one sum to the next.

    After an interrupted `finish`, use a new one, since gloo may still write to that memory.
    """

    def __init__(self, templates: Sequence[torch.Tensor], dtype: torch.dtype, world_size: int) -> None:
        self._dtype, self._device, self._world_size = dtype, templates[0].device, world_size
        self._templates = [torch.empty_like(each, device="meta") for each in templates]
        sizes = (_round_up(each.numel() * (1 + each.is_complex()), _ALIGNMENT) for each in templates)
        *self._offsets, length = itertools.accumulate(sizes, initial=0)
        self._length = _round_up(length, world_size * _ALIGNMENT)
        self._slots: list[tuple[torch.Tensor, list[torch.Tensor]]] = []  # Flat memory, and a view for each template.
        self._received = torch.empty(0, dtype=dtype, device=self._device)
        self._starts: list[int] = []  # The first number in each partial sum. They are in the first slots, in order.
        self._count = 0

    def begin(self, count: int) -> None:
        self._count, self._starts = count, []

    @torch.no_grad()
    def add(self, number: int, terms: Terms) -> None:
        """Adds a micro-batch's terms. Numbers must rise, and those that are skipped must be no other rank's."""
        self._merge(number)
        if self._starts and self._owns(self._starts[-1], number, number + 1):
            for view, term in zip(self._slot(len(self._starts) - 1)[1], terms, strict=True):
                if term is not None:
                    view.add_(_as_real(term))
        else:
            for view, term in zip(self._slot(len(self._starts))[1], terms, strict=True):
                view.fill_(_NOTHING) if term is None else view.copy_(_as_real(term))
            self._starts.append(number)
        self._merge(number + 1)

    @torch.no_grad()
    def finish(self, group: Group) -> list[torch.Tensor]:
        """Returns the sums over all ranks, which are valid until the next `add`. All ranks must call it."""
        starts = [self._starts]
        if group.size() > 1:
            rows = group.gather_rows(self._starts + [-1] * (2 * self._count.bit_length() - len(self._starts)))
            starts = [[start for start in row if start >= 0] for row in rows]
        total, views = self._slot(0)
        if not any(starts):
            total.fill_(_NOTHING)
        elif group.size() == 1:
            _add_up([(start, flat) for start, (flat, _) in zip(self._starts, self._slots, strict=False)])
        else:
            self._exchange(group, starts)
        pairs = zip(views, self._templates, strict=True)
        return [torch.view_as_complex(view) if template.is_complex() else view for view, template in pairs]

    def _owns(self, one: int, other: int, done: int) -> bool:
        """Whether the least subtree that holds both numbers lies within this rank's numbers below `done`."""
        size = 1 << (one ^ other).bit_length()
        start = one - one % size
        return self._starts[0] <= start and min(start + size, self._count) <= done

    def _merge(self, done: int) -> None:
        while len(self._starts) > 1 and self._owns(self._starts[-2], self._starts[-1], done):
            self._starts.pop()
            self._slots[len(self._starts) - 1][0].add_(self._slots[len(self._starts)][0])

    def _slot(self, place: int) -> tuple[torch.Tensor, list[torch.Tensor]]:
        if place == len(self._slots):
            flat = torch.zeros(self._length, dtype=self._dtype, device=self._device)
            # The views have the templates' strides, since fused optimizers expect a gradient to have its parameter's.
            pairs = zip(map(_as_real, self._templates), self._offsets, strict=True)
            self._slots.append((flat, [flat.as_strided(like.shape, like.stride(), offset) for like, offset in pairs]))
        return self._slots[place]

    def _exchange(self, group: Group, starts: list[list[int]]) -> None:
        """Leaves the total in the first slot. It moves as much as an all-reduce if each rank has one partial sum."""
        size, total, partial_sums = self._world_size, self._slots[0][0], sum(map(len, starts))
        segment = _round_up(_SEGMENT_BYTES // total.element_size(), size * _ALIGNMENT)
        if len(self._received) < (needed := partial_sums * min(segment, self._length) // size):
            self._received = total.new_empty(needed)
        shared = []
        for offset in range(0, self._length, segment):
            result = total[offset : offset + segment]
            width = len(result) // size
            parts: list[tuple[int, torch.Tensor]] = []
            works = []
            for place in range(max(map(len, starts))):
                sends = place < len(self._starts)
                theirs = [row[place] for row in starts if place < len(row)]
                into = self._received[len(parts) * width :][: len(theirs) * width]
                mine = self._slots[place][0][offset : offset + segment] if sends else result[:0]
                widths = [width * (place < len(row)) for row in starts]
                works.append(group.alltoall_base(into, mine, widths, [width * sends] * size, dist.AllToAllOptions()))
                parts += zip(theirs, into.split(width), strict=True)
            for work in works:
                work.wait()
            slices = list(result.split(width))
            slices[group.rank()].copy_(_add_up(sorted(parts, key=lambda part: part[0])))
            shared += [group.broadcast_from(each, root) for root, each in enumerate(slices)]
        for work in shared:
            work.wait()


def _add_up(parts: list[tuple[int, torch.Tensor]]) -> torch.Tensor:
    """Adds partial sums into the first of them, in the tree's order. Each comes with its first number, in order."""
    if len(parts) == 1:
        return parts[0][1]
    level = (parts[0][0] ^ parts[-1][0]).bit_length() - 1
    middle = next(place for place, (start, _) in enumerate(parts) if start >> level & 1)
    return _add_up(parts[:middle]).add_(_add_up(parts[middle:]))


def _as_real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _round_up(number: int, multiple: int) -> int:
    return math.ceil(number / multiple) * multiple
