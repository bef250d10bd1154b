"""Weights each micro-batch's loss within its step: by its samples, or by the weight that the script gives.

The step's total weight is known only when the step ends. So each backward pass divides by an estimate, which keeps half
precision in range, and the summed gradient is corrected afterwards. The estimate is the step's samples times a power of
two, called `unit`, so that in wider formats its value does not change one bit of the result.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from numbers import Real

import torch
import torch.distributed as dist

from elastic_agent.comm.process_group import Group
from elastic_agent.parallel.buckets import leaves
from elastic_agent.protocol.errors import UsageError

Weight = float | torch.Tensor


@dataclass(frozen=True)
class Outcome:
    """The mean loss of a finished step, and how to correct its gradient. `empty` means that all weights were zero."""

    loss: float
    correction: float  # The factor to multiply the summed gradient by.
    unit: float  # The estimated weight of a sample, for the next step.
    empty: bool = False


class LossWeights:
    """Collects the losses and weights of one attempt at a step. Without a `unit`, the ranks agree on one first.

    With `bitwise`, that comes from the first micro-batch that has any weight, whichever rank has it.
    """

    def __init__(self, sizes: list[int], group: Group, unit: float | None, bitwise: bool = False) -> None:
        self._sizes, self._samples, self._group, self._bitwise = sizes, sum(sizes), group, bitwise
        self._unit, self._first = unit, unit is None
        self._offers: tuple[torch.Tensor, dist.Work] | None = None
        self.losses: dict[int, torch.Tensor] = {}
        self._weights: dict[int, Weight] = {}

    def add(self, number: int, loss: torch.Tensor, weight: Weight | None) -> Weight:
        """Records a micro-batch's mean loss, and returns the factor to scale it by before the backward pass."""
        self.losses[number] = loss.detach().reshape(())
        if weight is None:
            self._offer(0.0)
            return self._sizes[number] / self._samples
        self._weights[number] = weight
        if self._bitwise and self._unit is None and weight == 0:
            return 0.0  # The offer can wait, since a bitwise backward pass starts no collective.
        self._offer(weight / self._sizes[number])
        return weight / (self._agreed_unit() * self._samples)

    def prepare(self) -> None:
        """Agrees on the unit before the reduction, so that a rank with no backward pass keeps collectives in order."""
        self._offer(0.0)
        self._agreed_unit()

    def allreduce_input(self) -> torch.Tensor:
        # Each micro-batch has its own slot, so that the total does not depend on which rank computed which.
        calls = [len(self._weights), len(self.losses) - len(self._weights)]
        slots = [_slots(values, len(self._sizes)) for values in (self.losses, self._weights)]
        return torch.cat([torch.tensor(calls, dtype=torch.float64, device="cpu"), *slots])

    def outcome(self, summed: torch.Tensor) -> Outcome:
        (weighted, unweighted), (losses, weights) = summed[:2].tolist(), summed[2:].view(2, -1).tolist()
        unit = self._agreed_unit()
        if not weighted:
            mean = sum(loss * (size / self._samples) for loss, size in zip(losses, self._sizes, strict=True))
            return Outcome(mean, 1.0, unit)
        if unweighted:
            raise UsageError(
                "step.backward() was called both with and without weight= in one step. Give every call a weight."
            )
        if not (total := sum(map(_in_range, weights))):
            return Outcome(0.0, 1.0, unit, empty=True)
        mean = sum(loss * (weight / total) for loss, weight in zip(losses, weights, strict=True) if weight)
        # The unit never falls, so that a GradScaler settles on the heaviest steps and does not chase each one.
        next_unit = max(_power_of_two(total / self._samples), 0.0 if self._first else unit)
        return Outcome(mean, unit * self._samples / total, next_unit)

    def _offer(self, per_sample: Weight) -> None:
        """Starts the all-reduce in which each rank proposes a unit, unless a unit is known or proposed already."""
        if self._unit is None and self._offers is None:
            offers = torch.zeros(self._group.size(), dtype=torch.float64, device="cpu")
            offers[self._group.rank()] = float(per_sample)
            self._offers = offers, self._group.allreduce([offers])

    def _agreed_unit(self) -> float:
        if self._unit is None:
            assert self._offers is not None
            offers, work = self._offers
            work.wait()
            self._unit = next((_power_of_two(offer) for offer in offers.tolist() if 0 < offer < math.inf), 1.0)
        return self._unit


def as_weight(weight: object, loss: torch.Tensor) -> Weight:
    """Checks a weight. The range of a tensor on the loss's device is checked when the step ends, on all ranks."""
    if isinstance(weight, torch.Tensor) and weight.numel() == 1 and not weight.is_complex():
        if weight.device == loss.device:
            return weight.detach().reshape(()).to(torch.float64, copy=True)
        weight = weight.item()
    if not isinstance(weight, Real):
        raise UsageError(
            "The weight in step.backward() must be one number, such as the micro-batch's count of tokens, "
            f"not {f'a tensor of shape {tuple(weight.shape)}' if isinstance(weight, torch.Tensor) else repr(weight)}."
        )
    return _in_range(float(weight))


@contextlib.contextmanager
def nothing_if_weightless(loss: torch.Tensor, weight: Weight | None) -> Iterator[None]:
    """Zeroes the block's gradients if the weight is zero. A mean over no tokens may give NaN, and 0 * NaN is NaN.

    Reading a tensor waits for the forward pass. That costs less than a hook and a masked copy for every gradient.
    """
    with contextlib.ExitStack() as hooks:
        if weight is not None and not weight > 0:

            def mask(gradients: tuple[torch.Tensor | None, ...]) -> tuple[torch.Tensor | None, ...]:
                return tuple(each if each is None else torch.zeros_like(each) for each in gradients)

            for leaf in leaves(loss):
                hooks.enter_context(leaf.register_prehook(mask))
        yield


def _slots(values: Mapping[int, Weight], count: int) -> torch.Tensor:
    slots = torch.zeros(count, dtype=torch.float64, device="cpu")
    tensors = {number: value for number, value in values.items() if isinstance(value, torch.Tensor)}
    if tensors:
        slots[list(tensors)] = torch.stack(list(tensors.values())).to(slots)
    for number in values.keys() - tensors.keys():
        slots[number] = values[number]
    return slots


def _in_range(weight: float) -> float:
    if not 0 <= weight < math.inf:
        raise UsageError(f"The weight in step.backward() must be finite and not negative, but one was {weight:g}.")
    return weight


def _power_of_two(least: float) -> float:
    return math.ldexp(1, math.frexp(least)[1])
