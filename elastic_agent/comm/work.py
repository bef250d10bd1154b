"""Handles on collectives whose waits end when the group is aborted."""

from __future__ import annotations

import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from elastic_agent.protocol.errors import PeerLost


class HostWork(dist.Work):
    """A handle on a gloo collective, settled once by gloo or by an abort. Its callers never block inside gloo."""

    def __init__(self, result: Any) -> None:
        super().__init__()
        self._result = result
        self._failure: str | None = None
        self._settled = threading.Event()
        self._gate: torch.futures.Future[None] = torch.futures.Future()

    def settle(self, failure: str | None) -> None:
        self._failure = failure
        self._settled.set()
        self._gate.set_result(None)

    def is_completed(self) -> bool:
        return self._settled.is_set()

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._settled.wait()
        if self._failure is not None:
            raise PeerLost(self._failure)
        return True

    def get_future(self) -> torch.futures.Future[Any]:
        # Raising inside then() gives an error that C++ callers, DDP's reducer among them, see too.
        return self._gate.then(lambda _: self.wait() and self._result)


class DeviceWork(dist.Work):
    """A handle on an NCCL collective. Its future does not report an abort, so also call `Group.confirm`."""

    def __init__(self, inner: Any, wait: Callable[[], None]) -> None:
        super().__init__()
        self._inner, self._wait = inner, wait

    def is_completed(self) -> bool:
        return bool(self._inner.is_completed())

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._wait()
        return True

    def get_future(self) -> Any:
        return self._inner.get_future()


class Works(dist.Work):
    """One handle on several collectives, for when torch expects a single coalesced one."""

    def __init__(self, parts: list[dist.Work]) -> None:
        super().__init__()
        self._parts = parts

    def is_completed(self) -> bool:
        return all(part.is_completed() for part in self._parts)

    def wait(self, timeout: timedelta | None = None) -> bool:
        for part in self._parts:
            part.wait()
        return True
