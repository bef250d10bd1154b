"""Installs one of our groups as the default group of `torch.distributed`, so that a script's collectives use it."""

from __future__ import annotations

import sys
from typing import Any

import torch.distributed as dist

from elastic_agent.comm.process_group import Group
from elastic_agent.protocol.errors import UsageError

_BACKEND = "elastic"
_next: list[Group] = []


def check_unclaimed() -> None:
    if dist.is_initialized() and not isinstance(dist.group.WORLD, Group):
        raise UsageError(
            "Remove the call to torch.distributed.init_process_group(): job.steps() creates the default "
            "process group, and replaces it whenever workers come or go."
        )


def install(group: Group) -> None:
    if dist.group.WORLD is group:
        return
    check_unclaimed()
    if dist.is_initialized():
        dist.destroy_process_group()
    _next.append(group)
    hook = sys.excepthook  # Each init_process_group() would wrap the hook once more.
    dist.init_process_group(_BACKEND, store=dist.HashStore(), rank=group.rank(), world_size=group.size())
    sys.excepthook = hook


def _create(*_: Any) -> Group:
    if not _next:
        raise UsageError("torch.distributed.new_group() cannot survive a resize. Use the default group.")
    return _next.pop()


dist.Backend.register_backend(_BACKEND, _create, devices=["cpu", "cuda"])
