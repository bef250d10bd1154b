"""The adapters' save: one file from rank 0, which loads at any world size and runs no code."""

from __future__ import annotations

import gc
import io
import pickle
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import numpy
import torch
from torch import nn

from elastic_agent.integrations.accelerate import schedules
from elastic_agent.protocol.errors import UsageError
from elastic_agent.training import resumable, seeds

_FILE = "state.pt"
# Learning rates and best scores are often NumPy's numbers.
_NUMPY: list[Any] = [
    numpy.float64(0).__reduce__()[0],
    numpy.empty(0).__reduce__()[0],
    numpy.ndarray,
    numpy.dtype,
    *(type(numpy.dtype(code)) for code in "?bhilBHILefd"),
]
# Those of torch, Diffusers, timm, ema-pytorch and torch-ema.
_AVERAGES = {"AveragedModel", "EMAModel", "ModelEma", "ModelEmaV2", "ModelEmaV3", "EMA", "ExponentialMovingAverage"}


def read(folder: Path) -> dict[str, Any]:
    with torch.serialization.safe_globals(_NUMPY):
        saved: dict[str, Any] = torch.load(folder / _FILE, map_location="cpu", weights_only=True, mmap=True)
    return saved


def _write(state: object, file: IO[bytes], what: str) -> None:
    try:
        torch.save(state, file)
        file.seek(0)
        with torch.serialization.safe_globals(_NUMPY):
            cause = ", ".join(torch.serialization.get_unsafe_globals_in_checkpoint(file))
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        cause = str(error)
    if cause:
        raise UsageError(
            f"{what} cannot be loaded without running code ({cause}). "
            "Keep only tensors, numbers, strings, lists and dictionaries in it."
        )


@dataclass
class Snapshot:
    accelerator: Any
    workers: int  # Of the first generation.
    models: list[nn.Module]
    optimizers: list[Any]
    schedulers: list[Any]
    objects: list[Any]
    _written: bool = field(default=False, init=False)

    def check(self) -> None:
        """Finds at the start what would fail at the first save."""
        for each in self.schedulers + self.objects:
            _write(each.state_dict(), io.BytesIO(), f"The state of {type(each).__name__}")

    def write(self, folder: Path, **progress: Any) -> None:
        if self.accelerator.is_main_process:
            if not self._written:
                self._warn_of_averages()
                self._written = True
            state = {
                "models": [self._weights(model) for model in self.models],
                "loose": [parameter.detach() for parameter in self._loose()],
                "optimizers": [each.state_dict() for each in self._steppers()],
                "schedulers": [each.state_dict() for each in self.schedulers],
                "schedules": [schedules.describe(each, self.workers) for each in self.schedulers],
                "objects": [each.state_dict() for each in self.objects],
            }
            with open(folder / _FILE, "w+b") as file:
                _write(state | progress, file, "The training state")

    def restore(self, folder: Path, objects: bool = True, early: bool = False) -> None:
        """If it is `early`, the script may only be peeking at its loader, and have yet to create some of its state."""
        # Read anew each time, since optimizers go on to change the tensors that they are given.
        saved = read(folder)
        present = self._present(saved, early)
        if {"models", "optimizers"} <= present:
            for model, weights in zip(self.models, saved["models"], strict=True):
                bare = self._bare(model)
                without_base = _adapts(bare) and weights.keys() == self._weights(model).keys()
                bare.load_state_dict(weights, strict=not without_base)
            for parameter, value in zip(self._loose(), saved["loose"], strict=True):
                parameter.data.copy_(value)
        self._load(saved, present if objects else present - {"objects"})
        for parameter in self.parameters():
            parameter.grad = None
        # Or each generation would draw the dropout masks of the job's first steps again.
        position = saved["terms"]["seed"], saved["step"], self.accelerator.process_index
        seeds.seed_all(seeds.derive(*position), _indexed(self.accelerator.device))

    def complete(self, folder: Path, objects: bool) -> None:
        """Follows an early `restore` in the middle of a step, and so leaves weights and gradients alone."""
        saved = read(folder)
        present = self._present(saved, early=False)
        self._load(saved, present if objects else present - {"objects"})

    def _holders(self) -> dict[str, list[Any]]:
        return {
            "models": self.models,
            "optimizers": self._steppers(),
            "schedulers": self.schedulers,
            "objects": self.objects,
        }

    def _present(self, saved: dict[str, Any], early: bool) -> set[str]:
        holders = self._holders()
        for kind, mine in holders.items():
            if len(mine) != len(saved[kind]) and not early:
                raise UsageError(
                    f"The job was saved with {len(saved[kind])} {kind}, and now has {len(mine)}. "
                    "Create them all before the training loop, or submit under a new --name."
                )
        return {kind for kind, mine in holders.items() if len(mine) == len(saved[kind])}

    def _load(self, saved: dict[str, Any], kinds: set[str]) -> None:
        if "schedulers" in kinds:
            for scheduler, described in zip(self.schedulers, saved["schedules"], strict=True):
                schedules.hold(scheduler, described, self.workers, self.accelerator.num_processes)
        for kind, mine in self._holders().items():
            if kind in kinds - {"models"}:
                for each, state in zip(mine, saved[kind], strict=True):
                    each.load_state_dict(state)

    def _warn_of_averages(self) -> None:
        held = [module for model in self.models for module in model.modules()] + self.objects
        covered = {id(part) for each in held for part in (each, *getattr(each, "__dict__", {}).values())}
        alive = gc.get_objects()
        kinds = {kind for kind in set(map(type, alive)) if any(base.__name__ in _AVERAGES for base in kind.__mro__)}
        names = sorted({type(each).__name__ for each in alive if type(each) in kinds and id(each) not in covered})
        if names and (job := resumable.current()):
            job.remark(
                f"The script's {' and '.join(names)} is not saved, so a restart resets it. "
                "Give it to accelerator.register_for_checkpointing() before training."
            )

    def parameters(self) -> list[torch.Tensor]:
        return [each for optimizer in self.optimizers for group in optimizer.param_groups for each in group["params"]]

    def _steppers(self) -> list[Any]:
        return self.optimizers + ([self.accelerator.scaler] if self.accelerator.scaler else [])

    def _loose(self) -> list[torch.Tensor]:
        """What is trained outside any prepared model."""
        owned = {id(parameter) for model in self.models for parameter in model.parameters()}
        return [parameter for parameter in self.parameters() if id(parameter) not in owned]

    def _bare(self, model: nn.Module) -> nn.Module:
        bare: nn.Module = self.accelerator.unwrap_model(model, keep_torch_compile=False)
        return bare

    def _weights(self, model: nn.Module) -> dict[str, Any]:
        bare = self._bare(model)
        weights = bare.state_dict()
        if not _adapts(bare):
            return weights
        changing = {name for name, each in bare.named_parameters() if each.requires_grad}
        changing.update(name for name, _ in bare.named_buffers())
        return {name: value for name, value in weights.items() if name in changing}


def _adapts(model: nn.Module) -> bool:
    """Whether it is a PEFT model, whose frozen base is large and is loaded by the script."""
    return hasattr(model, "peft_config")


def _indexed(device: torch.device) -> torch.device:
    return torch.device(device.type, device.index or 0)
