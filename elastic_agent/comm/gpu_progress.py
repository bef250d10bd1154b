"""Tells from CUDA events how far the GPU has come. The host cannot say, since it launches work and runs ahead."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import threading
import time
from collections import deque

import torch

_PERIOD = 0.5
_STUCK_AFTER = 1.0
_RELAXED_CAPTURE = 2

current: GpuProgress | None = None


class GpuProgress:
    """Waits on a thread for the event before each NCCL collective, and for one on the default stream twice a second.

    It never polls: `Event.query` keeps the GIL, which the abort of a lost peer's collective needs.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._ended = device, threading.Event()
        self._marks = deque[tuple[torch.cuda.Event, int | None]]()
        self._awaited: int | None = None
        self._waiting_since: float | None = None
        self._thread = threading.Thread(target=self._run, daemon=True)

    def start(self) -> None:
        """Has the job's own groups mark their collectives, and begins to watch."""
        global current
        current = self
        self.watch()

    def watch(self) -> None:
        self._thread.start()
        atexit.register(self.end)

    def end(self) -> None:
        """Stops the thread, which would abort the process if it came back from torch while Python shuts down."""
        self._ended.set()
        self._thread.join(2)

    def mark(self, collective: int) -> None:
        """Records an event that the GPU passes once it has computed the inputs of the collective with this number."""
        self._marks.append((self._record(), collective))

    def forget(self) -> None:
        """Drops the events, once the host has seen all collectives finish."""
        self._marks.clear()

    def stuck_for(self) -> float:
        """Returns how long the GPU has stood before one event, or 0 if that is too short to mean anything."""
        seconds = 0.0 if (since := self._waiting_since) is None else time.monotonic() - since
        return seconds if seconds >= _STUCK_AFTER else 0.0

    def stuck_after(self, started: int) -> int | None:
        """Returns how many of the `started` collectives the GPU has reached, or None unless it stands still."""
        if not self.stuck_for():
            return None
        ahead = [self._awaited, *(collective for _, collective in self._marks.copy())]
        return next((collective - 1 for collective in ahead if collective is not None), started)

    def _record(self) -> torch.cuda.Event:
        event = torch.cuda.Event(blocking=True)
        event.record(torch.cuda.current_stream(self._device))
        return event

    def _run(self) -> None:
        # A CUDA error lasts, so the script's next call raises it too. An OSError means that the GPU is not NVIDIA's.
        with contextlib.suppress(RuntimeError, OSError):
            torch.cuda.set_device(self._device)
            driver = _driver()
            # By default, waiting for an event here would spoil a CUDA graph that the script is capturing.
            driver.cuThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(_RELAXED_CAPTURE)))
            self._waiting_since = time.monotonic()
            (beat := self._record()).synchronize()  # This makes the device's context current on this thread.
            self._waiting_since = None
            while not self._ended.wait(_PERIOD):
                self._pass_marks()  # These come first, since recording blocks while the GPU's queue is full.
                self._waiting_since = time.monotonic()
                # Not every release of torch lets go of the GIL in `record`. None is the default stream.
                driver.cuEventRecord(ctypes.c_void_p(beat.cuda_event), None)
                self._marks.append((beat, None))
                self._pass_marks()
                self._waiting_since = None
        self._waiting_since = None

    def _pass_marks(self) -> None:
        with contextlib.suppress(IndexError):  # The training thread has called `forget`.
            for _ in range(len(self._marks)):
                event, self._awaited = self._marks.popleft()
                self._waiting_since = time.monotonic()
                event.synchronize()
        self._awaited = None


def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")
