"""Moves a framework's DDP wrapper to the current default group."""

from __future__ import annotations

from typing import Any

import torch
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

from elastic_agent import torch_private


def rewrap(module: torch.nn.Module, hook: bool = True, **options: Any) -> DistributedDataParallel:
    """Starts no collective. A wrapper stays the same object, since the framework's running loop refers to it.

    All ranks must do this at each move, so that their buckets are alike. Without `hook`, register another one.
    """
    options["init_sync"] = False
    if isinstance(module, DistributedDataParallel):
        torch_private.unhook(module)
        training = module.training
        DistributedDataParallel.__init__(module, module.module, **options)
        wrapper, wrapper.training = module, training
    else:
        wrapper = DistributedDataParallel(module, **options)
    if hook:  # DDP's built-in reduction cannot read the futures of a group that is written in Python.
        wrapper.register_comm_hook(wrapper.process_group, allreduce_hook)
    return wrapper
