"""Sums the sharded modules' gradients with FSDP2, which needs every rank to make the same passes.

FSDP matches its collectives by order alone, so ranks that ran different units would hang or mix up weights. It also
reduces only the parameters that have a gradient on this rank. Hooks on each unit therefore note the order, which the
ranks compare at each commit point, and give unused parameters a zero gradient.

FSDP sums within a group after each micro-batch. The groups' sums are added once a pass, in fsdp_across.py.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from elastic_agent import torch_private
from elastic_agent.comm.process_group import Group
from elastic_agent.comm.shard_group import Activity, ShardGroup
from elastic_agent.parallel.ddp import Replicas
from elastic_agent.parallel.fsdp import Sharding, Unit, current
from elastic_agent.parallel.fsdp_across import sum_across
from elastic_agent.parallel.fsdp_state import adapt_optimizer, refuse_pickled_shards
from elastic_agent.protocol.errors import PeerLost, UsageError
from elastic_agent.recovery.state import Tracked

# In so many steps the ranks wait for each other at every unit, so that an error can name the unit.
_CHECKED_STEPS = 2
_ROUTES = 1_000_003  # A prime that is small enough for exact sums of squares in float64.
_SAME_MODULES = (
    "With job.shard(), all ranks must run the same wrapped modules equally often, in evaluation too. Leave a module "
    "that only some batches use out of wrap=."
)


class ShardedGradients(Replicas):
    sharded = True
    mesh: DeviceMesh

    def __init__(self, shardings: list[Sharding], tracked: Tracked, device: torch.device, group_size: int) -> None:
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
        self.group_size = group_size
        self.shards: ShardGroup | None = None
        self._last_group: Group | None = None
        self._route = 0  # A checksum of the units that have run since the last pass ended.

    def shard(self, everyone: Group, size: int, resuming: bool) -> ShardGroup:
        """Shards the modules over `size` ranks of the default group, with no collective. It can be done only once."""
        self.shards = ShardGroup(everyone, size)
        self.shards.register()
        mesh = self.mesh = DeviceMesh.from_group(self.shards, self._device.type)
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
        return self.shards

    def share_buffers(self, within: Group) -> None:
        """Starts from rank 0's buffers, as a replicated job does."""
        for buffer in (buffer for sharding in self._shardings for buffer in sharding.module.buffers()):
            copy = buffer.detach().clone(memory_format=torch.contiguous_format)
            within.broadcast_from(copy.view(-1).view(torch.uint8), 0).wait()  # Backends lack some dtypes.
            buffer.detach().copy_(copy)

    @contextlib.contextmanager
    def during(self, activity: Activity) -> Iterator[None]:
        assert self.shards is not None
        outer, self.shards.activity = self.shards.activity, activity
        try:
            yield
        finally:
            self.shards.activity = outer

    def begin(self, group: Group, count: int) -> None:
        if group is not self._last_group:  # A loss stops the ranks at different places, and a newcomer has no past.
            self._last_group, self._route = group, 0
            for unit in self._units:
                torch_private.forget_forward_passes(unit.module)
        for parameter in self.parameters:
            parameter.grad = None
        self._group, self._first_with_grad = group, None
        self._used.clear()
        if (trained := [parameter.requires_grad for parameter in self.parameters]) != self._trainable:
            self._trainable = trained
            for unit in self._units:
                _check_one_dtype(unit)
                torch_private.choose_gradient_dtypes(unit.module)

    def finish(self) -> None:
        self._check_gradients()
        if self._tracked.step < _CHECKED_STEPS:
            self._check_same_place(1, "the end of the inner loop")
        if (across := self._group.split(self.mesh.size()).across) is not None:
            self._group.confirm()  # Two NCCL communicators that are busy at once can deadlock.
            sum_across(across, self.parameters)

    def allreduce_input(self) -> torch.Tensor:
        self._trained = self.parameters
        route, self._route = self._route, 0
        values = [*(each in self._used for each in self._trained), 1, route, route**2]
        return torch.tensor(values, dtype=torch.float64, device="cpu")

    def drop_unused(self, uses: torch.Tensor) -> None:
        count, total, squares = map(int, uses[-3:].tolist())
        if count * squares != total**2:  # Equal checksums have no variance.
            raise UsageError(f"By step {self._tracked.step}, the ranks had run different modules. {_SAME_MODULES}")
        super().drop_unused(uses[:-3])

    def _hook(self, unit: Unit, mark: int) -> None:
        slots = {getattr(*slot): slot for slot in unit.slots()}

        awaited: list[torch.Tensor] = []  # The gathered parameters whose gradients are being computed.
        is_root = any(unit.module is sharding.module for sharding in self._shardings)

        def before_backward(gathered: list[torch.Tensor], _: torch.Tensor) -> None:
            self._arrive(-mark, f"the backward pass of {unit.name}")
            awaited[:] = gathered

        def before_reduction() -> None:
            for parameter in awaited:
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
            awaited.clear()

        def before_forward(*_: Any) -> None:
            self._arrive(mark, f"the forward pass of {unit.name}", is_root)

        def after_forward(module: nn.Module, inputs: Any, output: Any) -> None:
            if outputs := [tensor for tensor in torch_private.tensors_in(output) if tensor.requires_grad]:
                gathered = [self._watch(own, getattr(*slot)) for own, slot in slots.items() if own.requires_grad]
                hook = functools.partial(before_backward, gathered)
                torch.autograd.graph.register_multi_grad_hook(outputs, hook, mode="any")

        # Prepend both, so that the first runs before FSDP gathers, and the second before FSDP reshards.
        uncompiled: Callable[..., Any] = torch.compiler.disable
        unit.module.register_forward_pre_hook(uncompiled(before_forward), prepend=True)
        unit.module.register_forward_hook(uncompiled(after_forward), prepend=True)
        torch_private.before_each_reduction(unit.module, before_reduction)
        if is_root and (shards := self.shards) is not None:
            unit.module.register_forward_hook(uncompiled(lambda *_: shards.check()))

    def _watch(self, own: nn.Parameter, gathered: torch.Tensor) -> torch.Tensor:
        if self._watched.get(own) is not gathered:
            self._watched[own] = gathered
            gathered.register_post_accumulate_grad_hook(lambda _: self._used.add(own))
        return gathered

    def _arrive(self, mark: int, place: str, is_root: bool = False) -> None:
        """Notes a place. Outside the passes, where scripts often run a model on rank 0 alone, it is checked at once."""
        assert self.shards is not None
        activity, self._route = self.shards.activity, (self._route * 8191 + mark) % _ROUTES
        if activity == "step" and self.shards.commit:
            return  # A rank that repeats a collective after a loss would not repeat the check.
        if activity is None or self._tracked.step < _CHECKED_STEPS or (is_root and activity != "pass"):
            with contextlib.suppress(PeerLost):  # FSDP's next collective meets the loss too.
                self._check_same_place(mark, place)

    def _check_same_place(self, mark: int, place: str) -> None:
        """Raises unless all ranks are at `place`. The sum has the shape of `job.every`'s, to catch a rank there too."""
        assert self.shards is not None
        group, own = self.shards.everyone, torch.tensor([mark], dtype=torch.float64, device="cpu")
        if group.size() > 1 and group.sum(own).item() != mark * group.size():
            raise UsageError(f"Rank {group.rank()} came to {place}, and another rank did not. {_SAME_MODULES}")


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
