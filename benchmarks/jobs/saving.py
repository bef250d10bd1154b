"""Checkpoints for the scripts that save for themselves. Like elastic-train's, they pause training only for a copy."""

import copy
import os
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from benchmarks.jobs.workload import CHECKPOINT


class Saves:
    def __init__(self, model: torch.nn.Module, optimizer: torch.optim.Optimizer, period: float) -> None:
        self._model, self._optimizer, self._period = model, optimizer, period
        self._file = Path(os.environ[CHECKPOINT])
        self._writer = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None
        self._slot = time.time() // period

    def state(self) -> dict[str, Any]:
        """Leaves frozen weights out, as a careful user would: every node has built the same ones."""
        trained = {name: each.detach() for name, each in self._model.named_parameters() if each.requires_grad}
        return {"model": trained, "optimizer": self._optimizer.state_dict()}

    def load(self, state: dict[str, Any]) -> None:
        self._model.load_state_dict(state["model"], strict=False)
        self._optimizer.load_state_dict(state["optimizer"])

    def restore(self) -> int:
        """Loads the checkpoint if there is one, and returns the index of the next step."""
        if not self._file.exists():
            return 0
        next_step, state = torch.load(self._file)
        self.load(state)
        return next_step

    def save_if_due(self, next_step: int, rank: int) -> None:
        """Saves in the background. The schedule follows the clock, so it holds when another node becomes rank 0."""
        before, self._slot = self._slot, time.time() // self._period
        if rank == 0 and self._slot > before:
            self._finish_writing()
            self._writing = self._writer.submit(self._write, next_step, copy.deepcopy(self.state()))

    def save_now(self, next_step: int) -> None:
        self._finish_writing()
        self._write(next_step, self.state())

    def _finish_writing(self) -> None:
        if self._writing:
            self._writing.result()

    def _write(self, next_step: int, state: dict[str, Any]) -> None:
        self._file.parent.mkdir(exist_ok=True)
        torch.save((next_step, state), partial := self._file.with_suffix(f".{os.getpid()}.partial"))
        partial.replace(self._file)
