"""Combines the changes that the workers' forward passes made to buffers, so that the world size does not matter.

BatchNorm ends as if one process had run every micro-batch in order. For any other buffer, each micro-batch starts from
the value at the step's start. Integer buffers then add up their changes, and the rest take the mean.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from elastic_agent import torch_private
from elastic_agent.comm.process_group import Group
from elastic_agent.parallel.buffer_trial import BufferTrial, saved_ids, unsaved_buffers
from elastic_agent.protocol.errors import UsageError


class _NormStatistics:
    """Combines a BatchNorm's statistics. A rank's micro-batches map them from r to a*r + b, and such maps compose."""

    def __init__(self, module: Any) -> None:
        self._module = module

    def begin(self) -> None:
        self.start = self._statistics()
        self._start_count = self._module.num_batches_tracked.clone()

    def calls(self) -> torch.Tensor:
        return self._module.num_batches_tracked - self._start_count  # type: ignore[no-any-return]

    def allreduce_input(self, calls: list[int], rank: int) -> torch.Tensor:
        if self._module.momentum is None:
            seen = self._start_count
            return (seen + calls[rank]) * self._statistics() - seen * self.start  # type: ignore[no-any-return]
        kept: float = 1 - self._module.momentum
        return kept ** sum(calls[rank + 1 :]) * (self._statistics() - kept ** calls[rank] * self.start)

    def apply(self, total: torch.Tensor, calls: list[int], samples: int) -> None:
        seen, total = self._start_count, total.to(self.start).view_as(self.start)
        if self._module.momentum is None:
            self._set((seen * self.start + total) / (seen + sum(calls)), seen + sum(calls))
        else:
            self._set((1 - self._module.momentum) ** sum(calls) * self.start + total, seen + sum(calls))

    def roll_back(self) -> None:
        self._set(self.start, self._start_count)

    def bookmark(self) -> Callable[[], None]:
        """Returns a function that restores the current statistics."""
        statistics, count = self._statistics(), self._module.num_batches_tracked.clone()
        return lambda: self._set(statistics, count)

    def set_aside(self) -> Callable[[], None]:
        """Goes back to the step's start, and returns a function that brings the changes back."""
        way_back = self.bookmark()
        self.roll_back()
        return way_back

    def _statistics(self) -> torch.Tensor:
        return torch.stack([self._module.running_mean, self._module.running_var]).double()

    def _set(self, statistics: torch.Tensor, count: torch.Tensor) -> None:
        self._module.running_mean.copy_(statistics[0])
        self._module.running_var.copy_(statistics[1])
        self._module.num_batches_tracked.copy_(count)


class _OtherBuffer:
    """Combines a buffer that is not a BatchNorm's, by collecting and then undoing each micro-batch's change to it."""

    def __init__(self, module: torch.nn.Module, name: str) -> None:
        self._module, self._name = module, name

    def begin(self) -> None:
        self.start = self._value.detach().clone()
        self._adds = not (self.start.is_floating_point() or self.start.dtype == torch.bool)
        self._sum: torch.Tensor | None = None
        self._samples = 0

    def changed(self) -> torch.Tensor:
        if self._value.shape != self.start.shape:
            raise UsageError(
                f"The buffer {self._name} of {type(self._module).__name__} changed shape in the inner loop. "
                "If it is a cache, register it with persistent=False."
            )
        return (self._value != self.start).any()

    def collect(self, samples: int) -> None:
        value = self._value.detach()
        part = (value - self.start).double() if self._adds else samples * value.double()
        self._sum = part if self._sum is None else self._sum + part
        self._samples += samples
        self.roll_back()

    def activity(self) -> int:
        return self._samples

    def allreduce_input(self, changed: list[int], rank: int) -> torch.Tensor:
        return torch.zeros_like(self.start, dtype=torch.float64) if self._sum is None else self._sum

    def apply(self, total: torch.Tensor, changed: list[int], samples: int) -> None:
        total = total.to(self.start.device).view(self.start.shape)
        if self._adds:
            self._value.copy_(self.start + total.to(self.start.dtype))
        elif unchanged := samples - sum(changed):
            self._value.copy_((total + unchanged * self.start.double()) / samples)
        else:
            self._value.copy_(total / samples)

    def roll_back(self) -> None:
        if self._value.requires_grad:  # The module assigned it a result that still has its autograd graph.
            setattr(self._module, self._name, self._value.detach())
        self._value.copy_(self.start)

    def set_aside(self) -> Callable[[], None]:
        """Forgets what has been collected, and returns a function that brings it back."""
        collected, self._sum, self._samples = self._sum, None, 0
        return lambda: setattr(self, "_sum", collected)

    @property
    def _value(self) -> torch.Tensor:
        return self._module.get_buffer(self._name)  # Looked up each time, since a module may assign a new one.


class Buffers:
    """Tracks the modules' buffers through a step, and then applies all ranks' changes or rolls this rank's back."""

    def __init__(self, modules: list[torch.nn.Module]) -> None:
        saved = saved_ids(modules)
        self._unsaved = unsaved_buffers(modules)
        self.trial = BufferTrial(dict(self._unsaved))
        self._norms: list[_NormStatistics] = []
        self._others: list[_OtherBuffer] = []
        for part in dict.fromkeys(part for module in modules for part in module.modules()):
            if isinstance(part, torch_private.BatchNorm) and part.track_running_stats:
                self._norms.append(_NormStatistics(part))
                continue
            for name, buffer in part.named_buffers(recurse=False):
                if id(buffer) in saved:
                    saved.remove(id(buffer))  # A shared buffer counts once.
                    self._others.append(_OtherBuffer(part, name))
        self._all: list[_NormStatistics | _OtherBuffer] = [*self._norms, *self._others]
        self._active: list[tuple[_NormStatistics | _OtherBuffer, list[int], int]] = []

    def begin(self, trained: list[str], count: int) -> None:
        """Notes the values before `count` micro-batches. `trained` names non-persistent buffers to combine too."""
        for path in trained:
            if path in self._unsaved:
                self._others.append(_OtherBuffer(*self._unsaved.pop(path)))
                self._all.append(self._others[-1])
        for entry in self._all:
            entry.begin()

    @contextlib.contextmanager
    def unchanged(self) -> Iterator[None]:
        """Undoes the block's changes to the buffers. It is for a micro-batch that is only padding."""
        ways_back = [*(norm.bookmark() for norm in self._norms), *(other.roll_back for other in self._others)]
        yield
        with torch.no_grad():
            for go_back in ways_back:
                go_back()

    @torch.no_grad()
    def after_micro_batch(self, number: int, samples: int) -> None:
        if self._others:
            changes = _read([entry.changed() for entry in self._others])
            for entry, changed in zip(self._others, changes, strict=True):
                if changed:
                    entry.collect(samples)

    @torch.no_grad()
    def allreduce_inputs(self, group: Group) -> list[torch.Tensor]:
        """Returns this rank's all-reduce inputs for the buffers that any rank changed. All ranks must call it."""
        self._active, inputs = [], []
        if self._all:
            table = group.gather_rows(self._activities())
            for entry, column in zip(self._all, map(list, zip(*table, strict=True)), strict=True):
                if any(column):
                    inputs.append(entry.allreduce_input(column, group.rank()).flatten())
                    self._active.append((entry, column, len(inputs[-1])))
        # Each copy between the host and the GPU waits for the GPU, so all buffers travel as one tensor.
        return [torch.cat([each.to(inputs[0].device) for each in inputs]).cpu()] if inputs else []

    @torch.no_grad()
    def apply(self, totals: torch.Tensor, samples: int) -> None:
        if self._active:
            totals = totals.to(self._active[0][0].start.device)
        for entry, column, length in self._active:
            entry.apply(totals[:length], column, samples)
            totals = totals[length:]

    @torch.no_grad()
    def roll_back(self) -> None:
        for entry in self._all:
            entry.roll_back()

    def _activities(self) -> list[int]:
        """Says for each entry how much this rank has changed it: in how many calls, or with how many samples."""
        return [*_read([norm.calls() for norm in self._norms]), *(other.activity() for other in self._others)]


def _read(scalars: list[torch.Tensor]) -> list[int]:
    """Reads the values with one wait for the GPU."""
    return torch.stack([each.to(scalars[0].device) for each in scalars]).tolist() if scalars else []
