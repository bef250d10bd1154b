"""Tells the driver when a script that has not called `init()` shows signs of training."""

from __future__ import annotations

import os
import sys
import threading

import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_pre_hook

from elastic_agent.integrations import hooks
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.errors import SEPARATE_COPIES, UsageError
from elastic_agent.training import link
from elastic_agent.training.connection import Connection


def watch(connection: Connection) -> None:
    stepping, stepped = threading.Event(), False

    def before_step(*_: object) -> None:
        nonlocal stepped
        if not stepped:
            _check_together(connection)
            stepped = True
            stepping.set()

    def report() -> None:
        while not (link.current or dist.is_initialized() or stepping.wait(0.05)):
            pass
        if not link.current:
            connection.send(m.Started(adapted=bool(hooks.adapted) or _uses_horovod()))

    register_optimizer_step_pre_hook(before_step)
    threading.Thread(target=report, daemon=True).start()


def _check_together(connection: Connection) -> None:
    if link.current or _uses_horovod() or dist.is_initialized() or os.environ.get("WORLD_SIZE", "1") == "1":
        return
    if hooks.adapted:
        raise UsageError(SEPARATE_COPIES)
    # A plain torchrun script may mean it, as an ensemble does.
    if os.environ.get("RANK") == "0":
        connection.send(m.Remark(text=SEPARATE_COPIES))


def _uses_horovod() -> bool:
    return "elastic_agent.horovod" in sys.modules
