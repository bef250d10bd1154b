"""Sums the replicated modules' gradients over the workers. The user's module is never wrapped or replaced."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

import torch
from torch.nn.parallel import DistributedDataParallel

from elastic_agent.comm.process_group import Group
from elastic_agent.comm.shard_group import Activity
from elastic_agent.parallel.buckets import Buckets
from elastic_agent.protocol.errors import UsageError


def check_replicable(module: torch.nn.Module) -> None:
    if not isinstance(module, torch.nn.Module):
        raise UsageError(f"job.replicate() takes a torch.nn.Module, not a {type(module).__name__}.")
    for name, part in module.named_modules(prefix="model"):
        if isinstance(part, DistributedDataParallel):
            raise UsageError("Pass job.replicate() the module itself: it takes the place of DDP.")
        if isinstance(part, torch.nn.SyncBatchNorm):
            raise UsageError(
                f"{name} is a SyncBatchNorm, whose result depends on the world size. Use BatchNorm: "
                "its running statistics are combined over all workers."
            )
        if isinstance(part, torch.nn.Embedding | torch.nn.EmbeddingBag) and part.sparse:
            raise UsageError(f"{name} has sparse gradients, which are not supported. Use sparse=False.")


class Replicas:
    """Sums a step's gradients. `on_computed` is called when this rank's are complete, before it waits for its peers."""

    sharded = False
    group_size = 0  # What a sharded script has asked for.
    bitwise = False

    def __init__(self, modules: list[torch.nn.Module], on_computed: Callable[[], None]) -> None:
        self._on_computed = on_computed
        self.parameters = list(dict.fromkeys(p for module in modules for p in module.parameters()))
        self._buckets: Buckets | None = None
        self._trained: list[torch.nn.Parameter] = []
        self._wrapped: list[object] = []  # What the buckets were made for.
        self._group: Group
        self._reduced = False
        self._first_with_grad: torch.nn.Parameter | None = None

    def prepare_ahead(self) -> None:
        """Makes the buckets early, so that a joining worker does not do it while its peers wait."""
        self._prepare()

    def _prepare(self) -> None:
        trained = [parameter for parameter in self.parameters if parameter.requires_grad]
        if (wanted := describe(trained)) != self._wrapped:
            self.release()
            self._trained, self._wrapped, self._buckets = trained, wanted, Buckets(trained)

    def begin(self, group: Group, count: int) -> None:
        """Starts a sum over `count` micro-batches, of all ranks together."""
        for parameter in self.parameters:
            parameter.grad = None
        self._prepare() if group.size() > 1 else self.release()
        if self._buckets:
            self._buckets.begin()
        self._group, self._reduced, self._first_with_grad = group, False, None

    def backward(self, loss: torch.Tensor, number: int, last: bool) -> None:
        """Accumulates micro-batch `number`'s gradient. The `last` backward pass also runs the step's one reduction."""
        self._check_gradients()
        if not self._buckets:
            loss.backward()
        elif last:
            self._reduced = True
            self._buckets.reduce(self._group, loss, self._on_computed)
        else:
            self._buckets.accumulate(loss)
        if self._first_with_grad is None:
            self._first_with_grad = next((p for p in self.parameters if p.grad is not None), None)

    def during(self, activity: Activity) -> contextlib.AbstractContextManager[object]:
        """Marks what the script runs in the block. Only a sharded model communicates there, and needs to know."""
        return contextlib.nullcontext()

    def finish(self) -> None:
        """Joins the reduction if no backward pass has, as on a rank that had no micro-batch."""
        self._check_gradients()
        if self._buckets and not self._reduced:
            self._buckets.reduce(self._group, None, self._on_computed)

    def allreduce_input(self) -> torch.Tensor:
        """Returns flags for the trained parameters that this rank used. Call it only after a complete reduction."""
        unused: set[torch.Tensor] = set()
        if self._buckets:
            self._buckets.confirm()
            unused = self._buckets.unused
        return torch.tensor([each not in unused for each in self._trained], dtype=torch.float64, device="cpu")

    def drop_unused(self, uses: torch.Tensor) -> None:
        """Sets the gradient of parameters that no rank used to None, as in one process, so optimizers skip them."""
        for parameter, count in zip(self._trained, uses.tolist(), strict=True):
            if not count:
                parameter.grad = None

    def release(self) -> None:
        if self._buckets:
            self._buckets.release()
        self._buckets, self._trained, self._wrapped = None, [], []

    def _check_gradients(self) -> None:
        if self._first_with_grad is not None and self._first_with_grad.grad is None:
            raise UsageError("Do not call zero_grad() in the inner loop: it clears gradients when it starts.")
        if self._first_with_grad is None and any(parameter.grad is not None for parameter in self.parameters):
            raise UsageError("Call step.backward(loss), not loss.backward(): it weights and reduces the gradient.")


def describe(parameters: list[torch.nn.Parameter]) -> list[object]:
    """Returns a value that changes when memory laid out for these parameters' gradients no longer fits them."""
    return [(id(each), each.dtype, each.device, each.shape, each.stride()) for each in parameters]
