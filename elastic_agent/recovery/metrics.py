"""Collects the numbers that a script logs, and sends them to the driver in batches."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Mapping
from typing import SupportsFloat

import torch

from elastic_agent.protocol import messages as m
from elastic_agent.protocol.errors import UsageError

_PERIOD = 0.2

_rows: list[tuple[int, dict[str, float | None], int | None]] = []
# There are two locks, so that a step never waits for a message to be made or sent.
_lock, _sending = threading.RLock(), threading.RLock()
_send: Callable[[m.Message], None] | None = None


def as_numbers(metrics: Mapping[str, SupportsFloat], caller: str) -> dict[str, float | None]:
    numbers: dict[str, float | None] = {}
    for name, value in metrics.items():
        try:
            number = float(value.detach() if isinstance(value, torch.Tensor) else value)
        except (TypeError, ValueError, RuntimeError):
            raise UsageError(f"{caller} takes single numbers, and {name!r} is not one.") from None
        numbers[name] = number if math.isfinite(number) else None
    return numbers


def add(step: int, values: dict[str, float | None], total: int | None = None) -> None:
    """Queues a row for `step` finished steps, if there is a driver. A row with no values only shows progress."""
    with _lock:
        if _send:
            if _rows and not _rows[-1][1]:
                _rows.pop()
            _rows.append((step, values, total))


def flush() -> None:
    """Sends the queued rows. Call it before each checkpoint, since the steps that one covers are not logged again."""
    with _sending:
        with _lock:
            rows, _rows[:] = _rows[:], []
        if _send and rows:
            _send(m.Logged(rows=tuple(m.Row(step=step, values=values, total=total) for step, values, total in rows)))


def send_through(send: Callable[[m.Message], None]) -> None:
    """Sends rows through `send` from now on. They go on a timer, so that short steps do not cost a message each."""
    global _send

    def keep_flushing() -> None:
        while True:
            time.sleep(_PERIOD)
            flush()

    with _sending:
        flush()
        if _send is None:
            threading.Thread(target=keep_flushing, daemon=True).start()
        _send = send
