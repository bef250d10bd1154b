"""Initializes tensors on the meta device, one FSDP unit at a time. Every rank draws the same values."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import nn

from elastic_agent import torch_private
from elastic_agent.checkpoint import tree
from elastic_agent.data import seeds
from elastic_agent.protocol.errors import UsageError

_UNSET = 0xFF  # New tensors are filled with this byte, which makes floats NaN, to reveal any left unset.


class MetaInit:
    def __init__(self, init: Callable[[nn.Module], object] | None, seed: int) -> None:
        self._init, self._seed = init, seed

    @torch.no_grad()
    def materialize(
        self,
        unit: nn.Module,
        parts: dict[nn.Module, str],
        device: torch.device,
        will_be_loaded: Callable[[torch.Tensor], bool],
    ) -> None:
        """Allocates and initializes `parts`, the unit's own modules. The units inside it must be sharded already."""
        missing = _tensors(parts, lambda tensor: tensor.is_meta)
        # init= is also called for units with no meta tensors, or the values would depend on what is wrapped.
        at_stake = _tensors(parts, lambda tensor: True) if self._init else missing
        if all(map(will_be_loaded, at_stake)) and (at_stake or not self._init):
            for tensor, name in missing.items():
                _allocate(tensor, name, device)
            return
        owners = {part for part in parts if _tensors({part: ""}, lambda tensor: tensor.is_meta)}
        for tensor, name in missing.items():
            _allocate(tensor, name, torch.device("cpu"))  # GPUs of different kinds draw different numbers.
            _bytes(tensor).fill_(_UNSET)
        inner = {parameter: name for name, parameter in unit.named_parameters() if tree.is_sharded(parameter)}
        writes = {tensor: torch_private.write_count(tensor) for tensor in [*missing, *inner]}
        for part, name in parts.items():
            # Seed by the module's name, so that the values do not depend on what is wrapped.
            seeds.seed_host(seeds.derive(self._seed, name))
            if part in owners:
                torch_private.reset_parameters(part)
            if self._init:
                self._init(part)
        for tensor, name in inner.items():
            if torch_private.write_count(tensor) != writes[tensor]:
                raise UsageError(
                    f"Initialising {parts[unit]} changed its {name}, which is in a wrapped submodule and so is "
                    "sharded already. Set it when init= is called for that submodule."
                )
        for tensor, name in _tensors(parts, lambda tensor: writes.get(tensor) is not None).items():
            if torch_private.write_count(tensor) == writes[tensor] and _is_unset(tensor):
                raise UsageError(
                    f"{name} is on the meta device, and its module's reset_parameters() gives it no values. "
                    "Pass job.shard() an init= function that does."
                )
        for tensor, name in _tensors(parts, lambda tensor: isinstance(tensor, nn.Parameter)).items():
            if tensor not in at_stake and name in at_stake.values():
                raise UsageError(f"init= replaced {name}, which optimizers would miss. Change it in place.")


def _tensors(parts: dict[nn.Module, str], wanted: Callable[[torch.Tensor], bool]) -> dict[torch.Tensor, str]:
    return {
        tensor: name
        for part, prefix in parts.items()
        for name, tensor in [*part.named_parameters(prefix, recurse=False), *part.named_buffers(prefix, recurse=False)]
        if wanted(tensor)
    }


def _allocate(tensor: torch.Tensor, name: str, device: torch.device) -> None:
    """Gives a meta tensor real memory. It remains the same Python object, so tied parameters stay tied."""
    empty = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
    if isinstance(tensor, nn.Parameter):
        empty = nn.Parameter(empty, tensor.requires_grad)
    empty.__dict__.update(tensor.__dict__)
    try:
        torch.utils.swap_tensors(tensor, empty)
    except RuntimeError as error:
        raise UsageError(
            f"{name} cannot leave the meta device while something has a view of it or a graph through it. "
            "In set-up, run forward passes under torch.no_grad() and keep no slices of parameters."
        ) from error


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().reshape(-1).view(torch.uint8)


def _is_unset(tensor: torch.Tensor) -> bool:
    """Whether the tensor still holds the fill byte. The version counter alone misses writes through `.data`."""
    return tensor.numel() > 0 and int(_bytes(tensor).min()) == _UNSET
