"""Tensors are stored and sent without their strides, which an optimizer's state needs back."""

from __future__ import annotations

import torch


def match_strides(optimizer: torch.optim.Optimizer) -> None:
    """Lays a loaded state out like its parameters, such as those that are `channels_last`.

    A fused optimizer pairs their elements by place in memory, and the others round differently if the layouts differ.
    """
    for parameter, state in getattr(optimizer, "state", {}).items():
        if isinstance(parameter, torch.Tensor) and isinstance(state, dict) and not parameter.is_contiguous():
            for key, value in state.items():
                if type(value) is torch.Tensor and value.shape == parameter.shape and not value.is_sparse:
                    state[key] = torch.empty_like(parameter, dtype=value.dtype, device=value.device).copy_(value)
