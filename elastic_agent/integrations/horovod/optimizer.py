"""Reduces an optimizer's gradients before each of its steps."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any

import torch

from elastic_agent.integrations.horovod import world
from elastic_agent.integrations.horovod.compression import Compression, Compressor
from elastic_agent.integrations.horovod.reduction import Average, Op, Reduction, choose_op
from elastic_agent.protocol.errors import UsageError


def DistributedOptimizer(
    optimizer: torch.optim.Optimizer,
    named_parameters: object = None,
    compression: Compressor = Compression.none,
    backward_passes_per_step: int = 1,
    op: Op = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: object = None,
    sparse_as_dense: bool = False,
) -> Any:
    """Changes the optimizer itself and returns it, so that a scheduler that was made earlier still holds the right one.

    All gradients are reduced together when the step begins, however many backward passes made them. So names,
    groups and the number of passes, which time Horovod's reductions, change nothing.
    """
    op, factor = choose_op(op), gradient_predivide_factor
    if factor != 1 and op is not Average:
        raise UsageError("gradient_predivide_factor needs op=hvd.Average.")
    if isinstance(optimizer, torch.optim.LBFGS):
        raise UsageError("hvd.DistributedOptimizer does not support LBFGS, whose line search differs on each worker.")
    if "skip_synchronize" in vars(optimizer):
        raise UsageError("This optimizer has been through hvd.DistributedOptimizer already. Wrap it once.")
    gradients = _Gradients(optimizer, Reduction(op, "gradients", 1 / factor, factor), compression, sparse_as_dense)
    local_step: Callable[..., Any] = optimizer.step

    @functools.wraps(local_step)  # This keeps the attribute that a scheduler sets on `step`.
    def step(_: object, closure: Callable[[], Any] | None = None, **options: Any) -> Any:
        if closure is None:
            gradients.before_step()
            return local_step(**options)

        def evaluate() -> Any:
            loss = closure()
            gradients.before_step()
            return loss

        return local_step(evaluate, **options)

    del step.__wrapped__  # Otherwise its signature would lose a parameter twice.
    vars(optimizer).update(
        step=MethodType(step, optimizer),
        synchronize=gradients.synchronize,
        skip_synchronize=gradients.skip,
        backward_passes_per_step=backward_passes_per_step,
        set_backward_passes_per_step=functools.partial(setattr, optimizer, "backward_passes_per_step"),
    )
    return optimizer


class _Gradients:
    def __init__(
        self, optimizer: torch.optim.Optimizer, reduction: Reduction, compression: Compressor, densify: bool
    ) -> None:
        self._optimizer, self._reduction, self._compression, self._densify = optimizer, reduction, compression, densify
        self._skipping = False

    def before_step(self) -> None:
        if not self._skipping:
            self.synchronize()

    @contextlib.contextmanager
    def skip(self) -> Iterator[None]:
        self._skipping = True
        try:
            yield
        finally:
            self._skipping = False

    @torch.no_grad()
    def synchronize(self) -> None:
        parameters = [parameter for group in self._optimizer.param_groups for parameter in group["params"]]
        world.meet("optimizer.step() or optimizer.synchronize()", details=len(parameters))
        # A parameter that no worker used keeps its None, so the optimizer skips it as it would on one worker.
        mine = torch.tensor([parameter.grad is not None for parameter in parameters], dtype=torch.int64, device="cpu")
        used = [
            parameter for parameter, users in zip(parameters, world.group().sum(mine).tolist(), strict=True) if users
        ]
        gradients = [self._dense_gradient(parameter) for parameter in used]
        packed = [self._compression.compress(gradient) for gradient in gradients]
        results = self._reduction.start([tensor for tensor, _ in packed]).wait()
        for gradient, result, (_, context) in zip(gradients, results, packed, strict=True):
            gradient.copy_(self._compression.decompress(result, context))

    def _dense_gradient(self, parameter: torch.Tensor) -> torch.Tensor:
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        elif parameter.grad.is_sparse:
            if not self._densify:
                raise UsageError("Sparse gradients are not supported. Give DistributedOptimizer sparse_as_dense=True.")
            parameter.grad = parameter.grad.to_dense()
        return parameter.grad
