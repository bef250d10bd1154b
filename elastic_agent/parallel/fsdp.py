"""Shards a module with FSDP2. This happens when the loop begins, since the set-up does not know the world size."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

from elastic_agent import torch_private
from elastic_agent.parallel.ddp import check_replicable
from elastic_agent.parallel.meta_init import MetaInit
from elastic_agent.protocol.errors import UsageError


@dataclass(frozen=True)
class Unit:
    """An FSDP unit: a module whose parameters are gathered together. `parts` are its modules outside inner units."""

    name: str
    module: nn.Module
    parts: dict[nn.Module, str]  # Maps each to its name, with children before parents.

    def slots(self) -> list[tuple[nn.Module, str]]:
        """Returns the module and attribute name of each parameter. A tied parameter appears several times."""
        own = ((part, part.named_parameters(recurse=False, remove_duplicate=False)) for part in self.parts)
        return [(part, name) for part, parameters in own for name, _ in parameters]


class Sharding:
    """One call of `job.shard()`: the module, its options, and how it is divided into FSDP units."""

    def __init__(
        self,
        module: nn.Module,
        wrap: Any,
        init: Callable[[nn.Module], object] | None,
        mixed_precision: torch.dtype | MixedPrecisionPolicy | None,
        seed: int,
    ) -> None:
        self.module, self._policy, self._meta = module, _policy_of(mixed_precision), MetaInit(init, seed)
        self._wrap = list(wrap) if isinstance(wrap, Iterable) and not isinstance(wrap, str) else [wrap]
        self.find_units()

    def find_units(self) -> None:
        """Divides the module into units. Call it again after the set-up, which may swap a head or add adapters."""
        root = self.module
        _check_shardable(root)
        # BatchNorm is not cast, since torch refuses weights that are narrower than their running statistics.
        self._uncast = {part for part in root.modules() if self._policy.param_dtype and _is_weighted_norm(part)}
        wrapped = {part for part in [*_chosen(root, self._wrap), *self._uncast] if _keeps_to_itself(part, root)}
        self.units = _units(root, wrapped | {root})

    def apply(self, mesh: DeviceMesh, device: torch.device, will_be_loaded: Callable[[torch.Tensor], bool]) -> None:
        """Initializes and shards one unit at a time, so that at most one unit is ever whole on the device."""
        for unit in self.units:
            self._meta.materialize(unit.module, unit.parts, device, will_be_loaded)
            slots = unit.slots()
            before = [getattr(*slot) for slot in slots]
            policy = MixedPrecisionPolicy() if unit.module in self._uncast else self._policy
            # The root is resharded too, so that outside a forward pass the script never sees gathered parameters.
            sharded: Any = fully_shard(unit.module, mesh=mesh, mp_policy=policy, reshard_after_forward=True)
            sharded.set_gradient_divide_factor(1.0)  # Each loss is already scaled by its share of the step.
            sharded.set_force_sum_reduction_for_comms(True)
            for old, slot in dict(zip(before, slots, strict=True)).items():
                _Superseded.convert(old, getattr(*slot))


class _Superseded(nn.Parameter):
    """A parameter that FSDP has replaced. The script may still hold it, so it forwards every use to its successor."""

    successor: nn.Parameter

    @classmethod
    def convert(cls, old: Any, successor: nn.Parameter) -> None:
        old.data = old.new_empty(0)
        old.__class__, old.successor = cls, successor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*current(args), **{name: current(value) for name, value in (kwargs or {}).items()})


def current(value: Any) -> Any:
    """Replaces each parameter from the set-up, alone or in a list or tuple, with its sharded successor."""
    if type(value) in (list, tuple):
        return type(value)(map(current, value))
    return value.successor if isinstance(value, _Superseded) else value


def _check_shardable(module: nn.Module) -> None:
    if not isinstance(module, nn.Module):
        raise UsageError(f"job.shard() takes a torch.nn.Module, not a {type(module).__name__}.")
    if any(isinstance(part, FSDPModule | nn.parallel.DistributedDataParallel) for part in module.modules()):
        raise UsageError("Pass job.shard() the module itself: it applies FSDP.")
    check_replicable(module)
    for name, parameter in module.named_parameters(prefix="model"):
        if torch.nn.parameter.is_lazy(parameter):
            raise UsageError(f"{name} is lazy. Run a forward pass before job.shard(), or give its layer a size.")
        if not parameter.dim():
            raise UsageError(f"{name} is a scalar, which FSDP cannot shard. Give it the shape (1,).")
        if not parameter.is_contiguous():
            raise UsageError(f"{name} is not contiguous, which FSDP cannot shard. Do without channels_last.")
        if torch_private.has_gradient_hooks(parameter):
            raise UsageError(
                f"{name} has a gradient hook, which FSDP would never call. Change its .grad after the inner loop."
            )


def _policy_of(choice: torch.dtype | MixedPrecisionPolicy | None) -> MixedPrecisionPolicy:
    if choice is None or isinstance(choice, MixedPrecisionPolicy):
        return choice or MixedPrecisionPolicy()
    if isinstance(choice, torch.dtype) and choice.is_floating_point:
        return MixedPrecisionPolicy(param_dtype=choice, reduce_dtype=torch.promote_types(choice, torch.float32))
    raise UsageError(f"mixed_precision takes a dtype such as torch.bfloat16 or a MixedPrecisionPolicy, not {choice!r}.")


def _is_weighted_norm(module: nn.Module) -> bool:
    return isinstance(module, torch_private.BatchNorm) and module.affine and module.track_running_stats


def _chosen(root: nn.Module, wrap: list[Any]) -> Iterator[nn.Module]:
    for item in wrap:
        found = [
            part
            for name, part in root.named_modules(remove_duplicate=False)
            if (isinstance(part, item) if isinstance(item, type) else item is part or item == name)
        ]
        if not found:
            raise UsageError(f"wrap= names {item!r}, which is not the class, name or object of any submodule.")
        for part in found:
            yield from part.children() if isinstance(part, nn.ModuleList | nn.ModuleDict) else [part]


def _keeps_to_itself(part: nn.Module, root: nn.Module) -> bool:
    """Whether `part` shares no parameter with a module outside it. A tied parameter's users must be in one unit."""
    places = sum(other is part for _, other in root.named_modules(remove_duplicate=False))
    inside, overall = (Counter(p for _, p in each.named_parameters(remove_duplicate=False)) for each in (part, root))
    return all(overall[parameter] == places * count for parameter, count in inside.items())


def _units(root: nn.Module, wrapped: set[nn.Module]) -> list[Unit]:
    """Returns a unit for each wrapped module, inner units first."""
    units: list[Unit] = []
    seen: set[nn.Module] = set()

    def visit(module: nn.Module, name: str, outer: dict[nn.Module, str]) -> None:
        seen.add(module)
        parts = {} if module in wrapped else outer
        for child_name, child in module.named_children():
            if child not in seen:
                visit(child, f"{name}.{child_name}", parts)
        parts[module] = name
        if module in wrapped:
            # A compiled module sets its own.
            if type(module).forward is nn.Module.forward and "forward" not in vars(module):
                raise UsageError(f"{name} has no forward(), which is where FSDP gathers. Shard the modules in it.")
            units.append(Unit(name, module, parts))

    visit(root, "model", {})
    return units
