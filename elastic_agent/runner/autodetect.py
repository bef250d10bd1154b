"""Tells the driver when a script that has not called `init()` shows signs of training."""

from __future__ import annotations

import os
import sys
import threading
import time
from traceback import walk_stack

import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_pre_hook

from elastic_agent.integrations import import_hook
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.errors import SEPARATE_COPIES, UsageError
from elastic_agent.recovery import agent_client
from elastic_agent.recovery.connection import Connection

_FRAMEWORKS = ("lightning", "lightning_fabric", "pytorch_lightning", "accelerate", "transformers")


def watch(connection: Connection) -> None:
    stepped = False

    def before_step(*_: object) -> None:
        nonlocal stepped
        if not (stepped or agent_client.current):
            _check_together(connection)
            stepped = True
            connection.send(m.Started(distributed=dist.is_initialized() or _uses_horovod(), may_attach=False))

    def await_group() -> None:
        while not (agent_client.current or stepped):
            if dist.is_initialized():
                return connection.send(
                    m.Started(distributed=True, may_attach=bool(import_hook.adapted) or _uses_horovod())
                )
            time.sleep(0.05)

    register_optimizer_step_pre_hook(before_step)
    threading.Thread(target=await_group, daemon=True).start()


def _check_together(connection: Connection) -> None:
    if _uses_horovod() or dist.is_initialized() or os.environ.get("WORLD_SIZE", "1") == "1":
        return
    if any(frame.f_globals.get("__name__", "").partition(".")[0] in _FRAMEWORKS for frame, _ in walk_stack(None)):
        raise UsageError(SEPARATE_COPIES)
    # A plain torchrun script may mean it, as an ensemble does.
    if os.environ.get("RANK") == "0":
        connection.send(m.Warn(text=SEPARATE_COPIES))


def _uses_horovod() -> bool:
    return "elastic_agent.horovod" in sys.modules
