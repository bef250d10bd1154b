"""`step.gather`, and the gradient of a loss over what it returns.

One pass computes each micro-batch's outputs, drops their graphs, and gives every rank all of them. Each rank then
computes the same loss, and its gradient with respect to those outputs. A second pass computes the outputs again with
the same random numbers, and sends each micro-batch's rows of that gradient back through the model.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from elastic_agent.comm.process_group import Group
from elastic_agent.protocol.errors import UsageError
from elastic_agent.training.passes import GradientPass, Pass, StepParts, StepState

STALE = (
    "A loss uses tensors from step.gather(), and their gradient would not reach the model. Pass it to step.backward() "
    "outside the inner loop, before any other backward pass. For values that need no gradient, call step.gather() "
    "under torch.no_grad()."
)


class _Output(NamedTuple):
    """Describes one tensor that the script's function returned for one micro-batch."""

    key: str | int | None  # Its key in a dictionary, its place in a tuple, or None if it was returned alone.
    dtype: str
    shape: list[int]
    requires_grad: bool


class GatherPass(Pass):
    """Runs `function` on every micro-batch. It leaves gradients and buffers as they were."""

    def __init__(self, parts: StepParts, step: StepState, function: Callable[[Any], Any]) -> None:
        super().__init__(parts, step)
        self._function = function
        self._autocasts = [
            torch.autocast(kind, torch.get_autocast_dtype(kind), enabled=torch.is_autocast_enabled(kind))
            for kind in sorted({"cpu", parts.device.type})
        ]
        self._wholes: dict[Any, torch.Tensor] = {}
        self._starts: dict[Any, list[int]] = {}  # The row at which each micro-batch begins, for each output.

    @property
    def leaves(self) -> list[torch.Tensor]:
        return [whole for whole in self._wholes.values() if whole.requires_grad]

    def run(self) -> Any:
        """Returns the function's outputs for the global batch, joined in the order of the micro-batches."""
        for batch in self.micro_batches():
            self._keep(self._function(batch))
        copies = {key: whole.clone() for key, whole in self._wholes.items()}  # The script may change these in place.
        if None in copies:
            return copies[None]
        return tuple(copies.values()) if 0 in copies else copies

    def terms(self, number: int, batch: Any, gradients: Mapping[torch.Tensor, torch.Tensor]) -> list[torch.Tensor]:
        """Computes a micro-batch's outputs again, and returns scalars that give them their rows of `gradients`."""
        self.seed(number)
        with contextlib.ExitStack() as modes:
            for autocast in self._autocasts:
                modes.enter_context(autocast)
            outputs = _by_key(self._function(batch))
        terms = []
        for key, whole in self._wholes.items():
            if whole in gradients:
                rows = slice(*self._starts[key][number : number + 2])
                _check_repeated(output := outputs[key].to(whole.device), whole.detach()[rows])
                terms += [_with_gradient(output, gradients[whole][rows])] if output.requires_grad else []
        return terms

    def _keep(self, returned: Any) -> None:
        outputs = _by_key(returned)
        self._described.append(
            [_Output(key, str(each.dtype), [*each.shape], each.requires_grad) for key, each in outputs.items()]
        )
        for each in outputs.values():
            copy = each.detach().to(self._parts.device, copy=True, memory_format=torch.contiguous_format)
            self._kept.append(copy.view(-1).view(torch.uint8))

    def _begin(self, group: Group) -> None:
        self._described: list[list[_Output]] = []
        self._kept = [torch.zeros(0, dtype=torch.uint8, device=self._parts.device)]

    def _exchange(self, group: Group) -> list[torch.Tensor]:
        # Ranks take consecutive runs of micro-batches, so the ranks' order is that of the micro-batches.
        text = b"".join(group.gather_bytes(json.dumps(self._described).encode() + b"\n"))
        self._described = [
            [_Output(*fields) for fields in outputs] for line in text.splitlines() for outputs in json.loads(line)
        ]
        self._kept = group.gather_vectors(torch.cat(self._kept))
        return []

    def _end(self, sums: list[torch.Tensor]) -> bool:
        self._parts.buffers.roll_back()
        _check_alike(self._described)
        outputs = list(itertools.chain(*self._described))
        lengths = [math.prod(each.shape) * _dtype(each).itemsize for each in outputs]
        pieces, self._kept = torch.cat(self._kept).split(lengths), []
        width = len(self._described[0])
        for place, first in enumerate(self._described[0]):
            column = outputs[place::width]
            starts = self._starts[first.key] = [0, *itertools.accumulate(each.shape[0] for each in column)]
            whole = torch.cat(pieces[place::width]).view(_dtype(first)).view(starts[-1], *first.shape[1:]).detach()
            if any(each.requires_grad for each in column):
                whole.requires_grad_().register_post_accumulate_grad_hook(_refuse_stale)
            self._wholes[first.key] = whole
        return True


@torch.enable_grad()
def backward(
    gradient_pass: GradientPass,
    loss: torch.Tensor,
    scaler: torch.amp.GradScaler | None,
    gathers: Sequence[GatherPass],
    stale: Sequence[torch.Tensor],
    parameters: Sequence[torch.Tensor],
) -> None:
    """Runs the pass that gives the gradient of a loss over `gathers`. `stale` holds the leaves of earlier ones."""
    trained = [each for each in parameters if each.requires_grad]
    inputs = [*trained, *stale, *(leaf for gather in gathers for leaf in gather.leaves)]
    found = torch.autograd.grad(scaler.scale(loss) if scaler else loss, inputs, allow_unused=True)
    gradients = {each: gradient for each, gradient in zip(inputs, found, strict=True) if gradient is not None}
    if any(leaf in gradients for leaf in stale):
        raise UsageError(STALE)
    for batch in gradient_pass.micro_batches():
        number = gradient_pass.number
        assert number is not None
        terms = [term for gather in gathers for term in gather.terms(number, batch, gradients)]
        if number == 0:  # What the loss gives a parameter directly, such as a temperature, must count once.
            terms += [_with_gradient(each, gradients[each]) for each in trained if each in gradients]
        gradient_pass.backward_from(terms, loss)


def _with_gradient(tensor: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
    """Returns a scalar whose gradient with respect to `tensor` is exactly `gradient`."""
    return (tensor * gradient.conj()).real.sum()


def _by_key(returned: Any) -> dict[Any, torch.Tensor]:
    outputs: dict[Any, Any] = {None: returned}
    if isinstance(returned, tuple | list) and returned:
        outputs = dict(enumerate(returned))
    elif isinstance(returned, Mapping) and returned and all(isinstance(key, str) for key in returned):
        outputs = dict(returned)
    for each in outputs.values():
        if not isinstance(each, torch.Tensor) or each.layout != torch.strided or each.is_nested:
            raise UsageError(
                "The function given to step.gather() must return a dense tensor, or a tuple or a dictionary of them, "
                f"but it returned a {type(each).__name__}."
            )
        if not each.dim():
            raise UsageError(
                "The function given to step.gather() returned a scalar, which has no rows to join. Compute what is "
                "the same for all samples, such as a temperature, after step.gather()."
            )
    return outputs


def _check_alike(described: list[list[_Output]]) -> None:
    kinds = [[(each.key, each.dtype, each.shape[1:]) for each in outputs] for outputs in described]
    if odd := [number for number, kind in enumerate(kinds) if kind != kinds[0]]:
        first, other = (", ".join(f"{each.dtype} {each.shape}" for each in described[n]) for n in (0, odd[0]))
        raise UsageError(
            f"step.gather() cannot join {first} from micro-batch 0 with {other} from micro-batch {odd[0]}. Return the "
            "same tensors each time, and pad or pool them so that only their first dimension differs."
        )


def _check_repeated(output: torch.Tensor, first: torch.Tensor) -> None:
    """Kernels need not be deterministic, and may round in half precision, so only a clear difference counts."""
    wide = torch.promote_types(first.dtype, torch.float32)
    tolerance = 1e-4 if first.dtype == torch.float64 else 0.05
    if output.shape != first.shape or (output.detach().to(wide) - first).norm() > tolerance * first.to(wide).norm():
        raise UsageError(
            "step.backward() ran the function given to step.gather() again, and it returned other values. Change no "
            "weights or modes between the two calls, and draw only from the global generators in that function."
        )


def _refuse_stale(leaf: torch.Tensor) -> None:
    raise UsageError(STALE)


def _dtype(output: _Output) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, output.dtype.removeprefix("torch."))
    return dtype
