"""Tells the driver what a restarted script begins with, so that it can see one that starts from zero again."""

from __future__ import annotations

import os
import zlib
from collections.abc import Callable

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from elastic_agent.protocol import messages as m
from elastic_agent.recovery import agent_client, files
from elastic_agent.runner.file_hooks import FileHooks

_TENSORS, _VALUES = 32, 64


def watch(file_hooks: FileHooks, send: Callable[[m.Message], None]) -> None:
    waiting = [True]

    def before_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
        if not torch.compiler.is_compiling() and waiting and not agent_client.current:
            waiting.clear()
            files.begin_training()
            if os.environ["RANK"] == "0":
                send(m.FirstStep(weights=_checksum(optimizer), loaded_a_save=file_hooks.has_read_a_save))

    register_optimizer_step_pre_hook(before_step)


def _checksum(optimizer: torch.optim.Optimizer) -> int | None:
    """Only of weights that this step will change, since others would be the same after a resume too."""
    held = (parameter for group in optimizer.param_groups for parameter in group["params"])
    plain = [each.detach() for each in held if each.grad is not None and type(each.detach()) is torch.Tensor]
    values = [each.flatten()[:_VALUES].tolist() for each in plain[-_TENSORS:]]
    return zlib.crc32(repr(values).encode()) if values else None
