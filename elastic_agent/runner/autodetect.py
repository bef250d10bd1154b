"""Tells the driver when a script that has not called `init()` starts to train, which puts the job in restart mode.

Rank 0 also reports a checksum of its first weights, by which the driver notices a script that starts from zero again.
"""

from __future__ import annotations

import os
import sys
import threading
import time
import zlib
from collections.abc import Callable
from traceback import walk_stack

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_pre_hook

from elastic_agent.integrations import import_hook
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.errors import SEPARATE_COPIES, UsageError
from elastic_agent.recovery import agent_client, files
from elastic_agent.runner.file_hooks import FileHooks

_FRAMEWORKS = ("lightning", "lightning_fabric", "pytorch_lightning", "accelerate", "transformers")
_CHECKED_TENSORS, _CHECKED_VALUES = 32, 64


def watch(file_hooks: FileHooks, send: Callable[[m.Message], None]) -> None:
    stepped = checked = False

    def before_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
        nonlocal stepped, checked
        if not (stepped or agent_client.current):
            _check_ranks_train_together(send)
            stepped = True
            send(m.Started(distributed=dist.is_initialized() or _uses_horovod(), may_attach=False))
        if not (torch.compiler.is_compiling() or checked or agent_client.current):
            checked = True
            files.begin_training()
            if os.environ["RANK"] == "0":
                send(m.FirstStep(weights=_checksum(optimizer), loaded_a_save=file_hooks.has_read_a_checkpoint))

    def await_group() -> None:
        while not (agent_client.current or stepped):
            if dist.is_initialized():
                return send(m.Started(distributed=True, may_attach=bool(import_hook.adapted) or _uses_horovod()))
            time.sleep(0.05)

    register_optimizer_step_pre_hook(before_step)
    threading.Thread(target=await_group, daemon=True).start()


def _check_ranks_train_together(send: Callable[[m.Message], None]) -> None:
    if _uses_horovod() or dist.is_initialized() or os.environ.get("WORLD_SIZE", "1") == "1":
        return
    if any(frame.f_globals.get("__name__", "").partition(".")[0] in _FRAMEWORKS for frame, _ in walk_stack(None)):
        raise UsageError(SEPARATE_COPIES)
    # A plain torchrun script may train separate models on purpose, as an ensemble does.
    if os.environ.get("RANK") == "0":
        send(m.Warn(text=SEPARATE_COPIES))


def _checksum(optimizer: torch.optim.Optimizer) -> int | None:
    """Covers only weights that this step will change, since frozen ones would be the same after a resume too."""
    held = (parameter for group in optimizer.param_groups for parameter in group["params"])
    plain = [each.detach() for each in held if each.grad is not None and type(each.detach()) is torch.Tensor]
    values = [each.flatten()[:_CHECKED_VALUES].tolist() for each in plain[-_CHECKED_TENSORS:]]
    return zlib.crc32(repr(values).encode()) if values else None


def _uses_horovod() -> bool:
    return "elastic_agent.horovod" in sys.modules
