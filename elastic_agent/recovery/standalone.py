"""Stands in for the session under plain `python` or `torchrun`, where there is no driver and nobody joins."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable
from typing import NoReturn

import torch
import torch.distributed as dist

from elastic_agent.comm import default_group
from elastic_agent.comm.process_group import Group
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.errors import PeerLost
from elastic_agent.recovery import state_transfer
from elastic_agent.recovery.protocol import CommitPoint
from elastic_agent.recovery.session import JobState

_PRINT_PERIOD = 5.0


def launched_group() -> Group:
    """Returns a group of the processes that torchrun started together, or of this process alone."""
    if not dist.is_torchelastic_launched():
        return Group(dist.HashStore(), 0, 1, "127.0.0.1")
    store, rank, size = next(dist.rendezvous("env://"))
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return Group(dist.PrefixStore(f"elastic_agent/{attempt}", store), rank, size, None)


class Standalone:
    """Every rank starts from rank 0's state, unless `shard` is given to divide the state among the group."""

    group_size = 0  # Replicas are not compared here.

    def __init__(self, state: JobState, shard: Callable[[Group], object] | None = None) -> None:
        self._state, self._shard = state, shard
        self._printed = time.monotonic()

    def admit(self) -> None:
        self.use(group := launched_group())
        if self._shard:
            self._shard(group)
        elif dist.is_torchelastic_launched() and self.rank == 0:
            state_transfer.send_state(group, [0], self._state.capture())
        elif dist.is_torchelastic_launched():
            self._state.load(state_transfer.receive_state(group, [0], self._state.allocate))

    def use(self, group: Group) -> None:
        self.group, self.rank, self.world_size = group, group.rank(), group.size()
        self.publish()

    def agree(self, point: CommitPoint, values: torch.Tensor) -> torch.Tensor:
        try:
            self.group.confirm()
            return self.group.sum(values)
        except PeerLost as error:
            self.recover(error)

    def recover(self, error: Exception) -> NoReturn:
        raise PeerLost(
            "A peer has exited. If it left the steps loop with `break`, call job.stop() there instead. "
            "To survive lost workers, run the script with `elastic-train submit`."
        ) from error

    def publish(self) -> None:
        default_group.install(self.group)

    def report(self, progress: m.Progress) -> None:
        if self.rank == 0 and time.monotonic() - self._printed > _PRINT_PERIOD:
            self._printed = time.monotonic()
            print(progress.describe(), file=sys.stderr)

    def warn(self, text: str) -> None:
        """Warnings go to a job's log, and there is none."""
