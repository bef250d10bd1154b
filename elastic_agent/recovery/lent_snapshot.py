"""A snapshot that is copied and checked in the background, while the next step's passes run.

If there is any doubt about it, it is dropped. The driver then asks for one that is copied and checked at the boundary.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from elastic_agent.checkpoint import shards
from elastic_agent.checkpoint.fingerprint import checksum, fingerprint
from elastic_agent.checkpoint.lending import SMALL, Lender, Torn
from elastic_agent.checkpoint.shards import LeaveOut, Snapshot, Superseded
from elastic_agent.checkpoint.staging import Staging
from elastic_agent.checkpoint.tree import FlatState


class DeferredChecks(NamedTuple):
    """The checks that the ranks have left out of the boundary's sync."""

    replicated: Sequence[torch.Tensor]  # These must be equal on all ranks. The driver compares their fingerprints.
    # Given the name of a tensor and some of its values, returns a text such as "model.0.weight holds NaN", or None.
    problem_in: Callable[[str, torch.Tensor], str | None]


class Unsound(Exception):
    """The snapshot must not be committed. The text says why."""


class LentSnapshot:
    """Create it at the boundary, and then call `take` from another thread."""

    def __init__(self, state: FlatState, rank: int, world_size: int, lender: Lender, checks: DeferredChecks) -> None:
        began = time.monotonic()
        self._layout, self._rank, self._world_size, self._checks = state.layout, rank, world_size, checks
        self._replicated = [
            each.detach().clone() if each.nbytes <= SMALL else each.detach() for each in checks.replicated
        ]
        pieces = shards.share_of(state, rank, world_size)
        self._rows, self._loan = [rows for rows, _ in pieces], lender.lend([values for _, values in pieces])
        self._seconds = time.monotonic() - began

    def take(self, staging: Staging, leave_out: LeaveOut) -> Snapshot:
        with self._loan.reading() as tensors:
            # The replicas are read without a checksum. An early write can make them seem to differ, which is safe.
            replica = fingerprint(self._replicated, (), reduce=checksum)
            left_out = leave_out(self._layout, list(zip(self._rows, tensors, strict=True)))
            for index in list(left_out):
                try:
                    self._loan.verify(index, tensors[index])
                except Torn:  # The digest may be of later values than the boundary's, so the copy is checked instead.
                    del left_out[index]
            staged = [index for index in range(len(tensors)) if index not in left_out]
            copies, overwritten = staging.fill([tensors[index] for index in staged])
        for index, copy in zip(staged, copies, strict=True):
            name = self._layout.tensors[self._rows[index].tensor].name
            try:
                self._loan.verify(index, copy.values)
                problem = self._checks.problem_in(name, copy.values)
            except Torn:
                problem = f"the script writes to {name} before the inner loop ends"
            if overwritten.is_set():
                raise Superseded
            if problem:
                raise Unsound(problem)
        placed = [(self._rows[index], copy) for index, copy in zip(staged, copies, strict=True)]
        pause, unstaged = self._seconds + self._loan.waited, [*left_out.values()]
        return Snapshot(self._rank, self._world_size, self._layout, placed, overwritten, pause, replica, unstaged)
