"""Times this rank's own work in a step, without ever waiting for the GPU."""

from __future__ import annotations

import time

import torch


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._marks: list[float | torch.Event] = []

    def start(self) -> None:
        self._marks = [self._mark()]

    def stop(self) -> None:
        """Stops the clock. Later calls are ignored, since the time after the first is spent waiting for peers."""
        if len(self._marks) == 1:
            self._marks.append(self._mark())

    def seconds(self) -> float:
        """Returns the measured time, or 0 if the GPU has not got that far. It has once the losses have been read."""
        match self._marks:
            case [float(start), float(end)]:
                return end - start
            case [torch.Event() as start, torch.Event() as end] if end.query():
                return start.elapsed_time(end) / 1000
        return 0.0

    def _mark(self) -> float | torch.Event:
        if self._device.type == "cpu":
            return time.perf_counter()
        event = torch.Event(self._device, enable_timing=True)
        event.record(torch.accelerator.current_stream(self._device))
        return event
