"""Tells which of a state's tensors an optimizer trains. The others may be frozen, so their digests are worth taking.

A role is only a guess at what will change. Whether a tensor is stored again is decided by its bytes, in `frozen.py`.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from elastic_agent.checkpoint import tree
from elastic_agent.checkpoint.tree import FlatState
from elastic_agent.protocol.manifest import PeftAdapter, Role


def split(state: Any, objects: Mapping[str, object], named_alike: bool = True) -> FlatState:
    """Splits the state of `objects` like `tree.split`, and notes the roles of its tensors and its PEFT adapters.

    With `named_alike`, the state has each object's part under the object's name.
    """
    roles = _roles(objects)
    # Any other object may refer to a parameter on one rank and hold a copy on another, yet all ranks must agree.
    owners = tuple(f"{name}." for name, each in objects.items() if isinstance(each, _OWNERS)) if named_alike else ""

    def role(name: str, tensor: torch.Tensor) -> Role:
        return roles.get(_place(tensor), "other") if name.startswith(owners) else "other"

    layout, tensors = tree.split(state, role)
    return FlatState(layout.model_copy(update={"peft": tuple(_adapters(objects))}), tensors)


_OWNERS = (torch.nn.Module, torch.optim.Optimizer)


def _roles(objects: Mapping[str, object]) -> dict[object, Role]:
    optimizers = [each for each in objects.values() if isinstance(each, torch.optim.Optimizer)]
    roles: dict[object, Role] = {
        _place(parameter): "trained" if parameter.requires_grad and not optimizers else "frozen"
        for module in objects.values()
        if isinstance(module, torch.nn.Module)
        for parameter in module.parameters()
    }
    for optimizer in optimizers:
        states, groups = getattr(optimizer, "state", {}), getattr(optimizer, "param_groups", ())
        has_state, has_rate = any(states.values()), any(map(_has_rate, groups))
        for group in groups:
            moves = _has_rate(group) or not has_rate  # A schedule may begin or end at 0 in all groups.
            for parameter in group["params"]:
                state = states.get(parameter, {})
                # If only some parameters have a state, the others have probably never had a gradient.
                if parameter.requires_grad and (state or not has_state):
                    roles[_place(parameter)] = "trained" if moves else "other"
                    roles |= {_place(each): "trained" for each in _tensors_in(state)}
                elif state or parameter.requires_grad:
                    roles[_place(parameter)] = "other"  # It may have been trained, so it is no part of the base.
    return roles


def _has_rate(group: Mapping[str, Any]) -> bool:
    rate = group.get("lr")
    return not isinstance(rate, int | float) or rate != 0


def _tensors_in(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(each)


def _place(tensor: torch.Tensor) -> object:
    """Is equal for a parameter and its entry in a state dict."""
    if torch.nn.parameter.is_lazy(tensor) or tensor.layout != torch.strided:
        return None
    return tree.local_part(tensor).data_ptr(), tensor.shape


def _adapters(objects: Mapping[str, object]) -> Iterator[PeftAdapter]:
    if not (kind := getattr(sys.modules.get("peft"), "PeftModel", None)):
        return
    for name, module in objects.items():
        for path, inner in module.named_modules(prefix=name) if isinstance(module, torch.nn.Module) else ():
            if isinstance(inner, kind) and not inner.active_peft_config.is_prompt_learning:
                config = json.dumps(inner.active_peft_config.to_dict() | {"inference_mode": True}, default=_as_json)
                yield PeftAdapter(module=path, name=inner.active_adapter, config=config)


def _as_json(value: object) -> object:
    return sorted(value) if isinstance(value, set) else str(value)
