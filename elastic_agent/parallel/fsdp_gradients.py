"""Sums the sharded modules' gradients with FSDP2, which needs every rank to make the same passes.

FSDP matches its collectives by order alone, so ranks that ran different units would hang or mix up weights. It also
reduces only the parameters that have a gradient on this rank. Hooks on each unit therefore check that all ranks are at
the same place, and give unused parameters a zero gradient.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from elastic_agent import torch_private
from elastic_agent.comm.process_group import Group
from elastic_agent.parallel.ddp import Replicas
from elastic_agent.parallel.fsdp import Sharding, Unit, current
from elastic_agent.parallel.fsdp_state import adapt_optimizer, refuse_pickled_shards, start_alike
from elastic_agent.protocol.errors import UsageError
from elastic_agent.recovery.state import Tracked


class ShardedGradients(Replicas):
    sharded = True

    def __init__(self, shardings: list[Sharding], tracked: Tracked, device: torch.device) -> None:
        super().__init__([sharding.module for sharding in shardings], lambda: None)
        if len(self.parameters) < sum(1 for sharding in shardings for _ in sharding.module.parameters()):
            raise UsageError("Two modules given to job.shard() share a parameter. Pass one module that holds both.")
        for name, optimizer in tracked.named(torch.optim.Optimizer):
            if isinstance(optimizer, torch.optim.Adafactor | torch.optim.LBFGS):
                raise UsageError(
                    f"The optimizer {name!r} cannot work on shards: {type(optimizer).__name__} needs whole parameters. "
                    "Use one that goes element by element, such as AdamW."
                )
        for sharding in shardings:
            sharding.find_units()
        self._units = [unit for sharding in shardings for unit in sharding.units]
        self._shardings, self._tracked, self._device = shardings, tracked, device
        self._trainable: list[bool] = []
        self._watched: dict[nn.Parameter, torch.Tensor] = {}  # Maps a sharded parameter to its gathered one.
        self._used: set[nn.Parameter] = set()

    def shard(self, group: Group, resuming: bool) -> DeviceMesh:
        """Shards the modules over `group`, which must be the default group. A process can do this only once."""
        self._group, mesh = group, DeviceMesh.from_group(group, self._device.type)
        loaded = self._tracked.covers() if resuming else lambda tensor: False
        for sharding in self._shardings:
            sharding.apply(mesh, self._device, loaded)
        self.parameters = current(self.parameters)
        for number, unit in enumerate(self._units):
            self._hook(unit, number + 2)
        for optimizer in self._tracked.of_type(torch.optim.Optimizer):
            adapt_optimizer(optimizer, mesh)
        for parameter in self.parameters:
            if parameter.requires_grad:
                parameter.register_hook(_refuse_direct_gradient)
        refuse_pickled_shards()
        # Start from rank 0's buffers, as a replicated job does.
        for buffer in (buffer for sharding in self._shardings for buffer in sharding.module.buffers()):
            copy = buffer.detach().clone(memory_format=torch.contiguous_format)
            dist.broadcast(copy.view(-1).view(torch.uint8), src=0)  # As bytes, since backends lack some dtypes.
            buffer.detach().copy_(copy)
        if not resuming:
            start_alike(self._tracked, group)
        return mesh

    def begin(self, group: Group, count: int) -> None:
        for parameter in self.parameters:
            parameter.grad = None
        self._first_with_grad = None
        self._used.clear()
        if (trained := [parameter.requires_grad for parameter in self.parameters]) != self._trainable:
            self._trainable = trained
            for unit in self._units:
                _check_one_dtype(unit)
                torch_private.choose_gradient_dtypes(unit.module)

    def finish(self) -> None:
        self._check_gradients()
        self._check_same_place(1, "the end of the inner loop")

    def allreduce_input(self) -> torch.Tensor:
        self._trained = self.parameters
        return torch.tensor([each in self._used for each in self._trained], dtype=torch.float64, device="cpu")

    def _hook(self, unit: Unit, mark: int) -> None:
        slots = {getattr(*slot): slot for slot in unit.slots()}

        def before_backward(gathered: list[torch.Tensor], _: torch.Tensor) -> None:
            self._check_same_place(-mark, f"the backward pass of {unit.name}")
            for parameter in gathered:
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)

        def before_forward(*_: Any) -> None:
            self._check_same_place(mark, f"the forward pass of {unit.name}")

        def after_forward(module: nn.Module, inputs: Any, output: Any) -> None:
            if outputs := [tensor for tensor in torch_private.tensors_in(output) if tensor.requires_grad]:
                gathered = [self._watch(own, getattr(*slot)) for own, slot in slots.items() if own.requires_grad]
                hook = functools.partial(before_backward, gathered)
                torch.autograd.graph.register_multi_grad_hook(outputs, hook, mode="any")

        # Prepend both, so that the first runs before FSDP gathers, and the second before FSDP reshards.
        uncompiled: Callable[..., Any] = torch.compiler.disable
        unit.module.register_forward_pre_hook(uncompiled(before_forward), prepend=True)
        unit.module.register_forward_hook(uncompiled(after_forward), prepend=True)

    def _watch(self, own: nn.Parameter, gathered: torch.Tensor) -> torch.Tensor:
        if self._watched.get(own) is not gathered:
            self._watched[own] = gathered
            gathered.register_post_accumulate_grad_hook(lambda _: self._used.add(own))
        return gathered

    def _check_same_place(self, mark: int, place: str) -> None:
        """Raises unless all ranks are at `place`. The sum has the shape of `job.every`'s, to catch a rank there too."""
        size = self._group.size()
        if size > 1 and self._group.sum(torch.tensor([mark], dtype=torch.float64, device="cpu")).item() != mark * size:
            raise UsageError(
                f"Rank {self._group.rank()} came to {place}, and another rank did not. With job.shard(), all ranks "
                "must run the same wrapped modules equally often, in evaluation too. Leave a module that only some "
                "batches use out of wrap=."
            )


def _check_one_dtype(unit: Unit) -> None:
    parameters = (getattr(*slot) for slot in unit.slots())
    if len(dtypes := sorted({str(each.dtype) for each in parameters if each.requires_grad})) > 1:
        raise UsageError(
            f"{unit.name} trains {' and '.join(dtypes)} parameters, which FSDP cannot sum together. "
            "Give them one dtype and use mixed_precision=, or name the odd submodules in wrap=."
        )


def _refuse_direct_gradient(gradient: torch.Tensor) -> None:
    """FSDP sets a shard's gradient itself. A gradient from autograd would cover only this rank's micro-batches."""
    raise UsageError(
        "The loss uses a sharded parameter outside its module's forward(), so its gradient would not be summed. "
        "Compute that term in forward(), or use the optimizer's weight_decay."
    )
