"""Checks that a redone step matches its first run, and that all ranks use the same learning rates.

Rank 0 records the step that follows each checkpoint in that checkpoint's folder. A job that resumes from the checkpoint
compares its first step with the record.
"""

from __future__ import annotations

import contextlib
import functools
import math
import platform
import threading
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import pydantic
import torch

from elastic_agent.checkpoint import catalog
from elastic_agent.data.indexed import DATASET
from elastic_agent.protocol.base import Stored
from elastic_agent.protocol.errors import ElasticError, MissingKey, StorageError
from elastic_agent.protocol.manifest import CheckpointId
from elastic_agent.recovery.checkpointer import Checkpointer
from elastic_agent.storage import Storage

_FILE = "next-step.json"
# `--ignore lr` and `--ignore loss` turn these comparisons off.
RATES, LOSS = "lr", "loss"
_CAUSE = "Something that the script keeps from step to step, such as a counter, is not part of its state. Track it"


class StepRecord(Stored):
    revision: str
    step: int
    world_size: int
    device: str
    rates: dict[str, list[float]]
    loss: float | None
    later_losses: tuple[float | None, ...] = ()  # Those of the step's further passes.


class StepChecks:
    def __init__(
        self,
        checkpointer: Checkpointer,
        revision: str,
        ignore: Collection[str],
        harmless: Collection[str],
        warn: Callable[[str], None],
    ) -> None:
        """`harmless` names the ignored variables that do not affect training, and so cannot excuse a difference."""
        self._excuses = sorted(set(ignore) - {RATES, LOSS, DATASET, *harmless})
        self._checkpointer, self._revision, self._ignore, self._warn = checkpointer, revision, ignore, warn
        self._warned = False
        self.expected: StepRecord | None = None  # Part of the job's state, so that all ranks decide alike.
        self.world_size = 0  # Stays 0 unless the script's rates may depend on the world size.
        self._used: dict[str, list[Any]] = {}
        self._hooks = contextlib.ExitStack()
        self._recording: CheckpointId | None = None
        self._device, self._tolerance, self._floor = "", 0.0, 0.0
        self._first_loss: float | None = None
        self._losses: list[float] = []  # Those of this step's passes so far.
        self._devices_alike = True

    def watch(self, objects: Mapping[str, Any]) -> None:
        self.close()
        optimizers = {
            id(each): (name, each) for name, each in objects.items() if isinstance(each, torch.optim.Optimizer)
        }
        for name, optimizer in optimizers.values():
            with contextlib.suppress(AttributeError):  # A wrapper may never have called Optimizer.__init__.
                self._hooks.enter_context(optimizer.register_step_pre_hook(functools.partial(self._note_rates, name)))

    def close(self) -> None:
        self._hooks.close()

    def compare_losses_on(self, device: torch.device, parameters: Iterable[torch.Tensor]) -> None:
        """Sets the tolerance for losses. Kernels may differ on a resume, and autocast may lower all but float64."""
        self._device = device_model(device)
        width = min((each.element_size() for each in parameters if each.is_floating_point()), default=4)
        self._tolerance, self._floor = {8: (1e-4, 1e-3), 4: (0.02, 0.1)}.get(width, (0.05, 0.1))

    def record_next(self, checkpoint: CheckpointId | None) -> None:
        self._recording = checkpoint

    def expect_after(self, checkpoint: CheckpointId) -> None:
        def read(storage: Storage) -> StepRecord | None:
            with contextlib.suppress(MissingKey, pydantic.ValidationError):
                return StepRecord.from_json(storage.get(catalog.key_of(checkpoint, _FILE)))
            return None

        record = self._checkpointer.retrying(read)
        self.expected = record if record and record.revision == self._revision else None

    def begin(self) -> None:
        self._used, self._losses = {}, []

    def accepts(self, loss: float, devices_alike: bool) -> bool:
        """Returns False to redo a pass whose loss differs from the record. If two tries disagree, it is noise."""
        if accepted := self._judge(loss, devices_alike):
            self._losses.append(loss)
        return accepted

    def _judge(self, loss: float, devices_alike: bool) -> bool:
        expected, first, self._first_loss = self.expected, self._first_loss, None
        self._devices_alike = devices_alike  # With mixed devices, the ranks could not agree on whether to compare.
        if not (expected and self._device and devices_alike) or expected.device != self._device or LOSS in self._ignore:
            return True
        before = next(iter([expected.loss, *expected.later_losses][len(self._losses) :]), None)
        if before is None or not math.isfinite(loss):
            return True
        gap = abs(loss - before)
        if gap <= self._tolerance * max(abs(before), self._floor):
            return True
        if first is None:
            self._first_loss = loss
            return False
        if abs(loss - first) > gap / 1000:
            return True
        self._report(
            f"Step {expected.step} ran again after a resume, and its loss is {loss:.6g}, not {before:.6g} as "
            f"before. {_CAUSE}, or check that the data is the same. `elastic-train verify` helps to find it. "
            f"If the difference is meant, submit with --ignore {LOSS}."
        )
        return True

    def end(self, rank: int) -> None:
        checkpoint, self._recording, self.expected = self._recording, None, None
        if checkpoint and rank == 0:
            losses = [each if math.isfinite(each) and self._devices_alike else None for each in self._losses]
            record = StepRecord(
                revision=self._revision,
                step=checkpoint.step,
                world_size=self.world_size,
                device=self._device,
                rates={name: list(map(float, rates)) for name, rates in self._used.items()},
                loss=losses[0] if losses else None,
                later_losses=tuple(losses[1:]),
            )
            write = functools.partial(_store, catalog.key_of(checkpoint, _FILE), record)
            threading.Thread(target=self._checkpointer.retrying, args=(write,), daemon=True).start()

    def rates(self) -> float:
        """Returns the sum of this step's learning rates, or NaN if no optimizer has stepped."""
        return sum(float(rate) for rates in self._used.values() for rate in rates) if self._used else math.nan

    def compare(self, rates: list[float], step: int) -> None:
        """Checks that all ranks used the same learning rates. `rates` holds each rank's `rates()`."""
        if RATES in self._ignore or any(map(math.isnan, rates)):
            return
        if odd := [rank for rank, rate in enumerate(rates) if not math.isclose(rate, rates[0], rel_tol=1e-6)]:
            self._report(
                f"The workers took step {step} at different learning rates: they add up to {rates[0]:.6g} on rank 0 "
                f"and to {rates[odd[0]]:.6g} on rank {odd[0]}. {_CAUSE}, and change the rates alike on every rank."
            )

    def _report(self, difference: str) -> None:
        """Raises, or only warns if a variable that the user has passed to `--ignore` may be the cause."""
        if not self._excuses:
            raise ElasticError(difference)
        if not self._warned:
            self._warned = True
            self._warn(f"{difference} The job goes on, since the cause may be --ignore {self._excuses[0]}.")

    def _note_rates(self, name: str, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if name in self._used:
            return
        # A rate on the GPU is copied and not read, since reading would wait for the device.
        given = (group.get("lr") for group in optimizer.param_groups)
        rates = self._used[name] = [each.clone() if isinstance(each, torch.Tensor) else each or 0.0 for each in given]
        expected = self.expected
        if expected and name in expected.rates and expected.world_size == self.world_size and RATES not in self._ignore:
            now, before = list(map(float, rates)), expected.rates[name]
            if len(now) != len(before) or not all(map(functools.partial(math.isclose, rel_tol=1e-6), now, before)):
                self._report(
                    f"Step {expected.step} ran again after a resume, and the learning rate of `{name}` is "
                    f"{_shown(now)}, not {_shown(before)} as before. {_CAUSE}, or compute the rate from the step's "
                    f"index. If the difference is meant, submit with --ignore {RATES}."
                )


def device_model(device: torch.device) -> str:
    cpu = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    return f"{torch.cuda.get_device_name(device) if device.type == 'cuda' else cpu}, {torch.__version__}"


def _store(key: str, record: StepRecord, storage: Storage) -> None:
    with contextlib.suppress(StorageError):  # A resume skips the comparison if the record is missing.
        storage.put(key, record.to_json())


def _shown(rates: list[float]) -> str:
    return " and ".join(f"{rate:.6g}" for rate in dict.fromkeys(rates))
