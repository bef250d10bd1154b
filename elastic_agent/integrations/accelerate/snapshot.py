"""The adapters' save: one file from rank 0, which loads at any world size and runs no code."""

from __future__ import annotations

import io
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import numpy
import torch
from torch import nn

from elastic_agent.data import seeds
from elastic_agent.integrations import batches
from elastic_agent.integrations.accelerate import schedules, seeding, values
from elastic_agent.protocol.errors import UsageError
from elastic_agent.recovery import restart_client
from elastic_agent.training import changes
from elastic_agent.training.guards.terms import changed_terms
from elastic_agent.training.settings import TrainingSettings

_FILE = "state.pt"
# Learning rates and best scores are often NumPy's numbers.
_NUMPY: list[Any] = [
    numpy.float64(0).__reduce__()[0],
    numpy.empty(0).__reduce__()[0],
    numpy.ndarray,
    numpy.dtype,
    *(type(numpy.dtype(code)) for code in "?bhilBHILefd"),
]


def read(folder: Path) -> dict[str, Any]:
    with torch.serialization.safe_globals(_NUMPY):
        saved: dict[str, Any] = torch.load(folder / _FILE, map_location="cpu", weights_only=True, mmap=True)
    return saved


def dump(state: object, file: IO[bytes], what: str) -> None:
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


def load(data: bytes) -> dict[str, Any]:
    """Reads what `dump` wrote."""
    with torch.serialization.safe_globals(_NUMPY):
        return dict(torch.load(io.BytesIO(data), map_location="cpu", weights_only=True))


def new_arguments(saved: Mapping[str, Any]) -> set[str] | None:
    """The words of this submission's arguments that the save's did not have, or None if it is the same submission."""
    job = restart_client.current()
    if not job or saved.get("submission") == (job.spec.revision, job.spec.args):
        return None
    _, earlier = saved.get("submission", ("", ()))
    return {word.rpartition("=")[2] for word in set(job.spec.args) - set(earlier)}


class AdapterSave:
    """Make it when the set-up is complete. `holders` are the framework's objects that may hold more state."""

    def __init__(
        self,
        job: restart_client.Resumable,
        accelerator: Any,
        feed: Any,
        models: list[nn.Module],
        optimizers: list[Any],
        schedulers: list[Any],
        holders: Mapping[str, object],
        ignore: tuple[str, ...] = (),
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        self._job, self._accelerator, self._feed, self.schedulers = job, accelerator, feed, schedulers
        self._models = [accelerator.unwrap_model(model, keep_torch_compile=False) for model in models]
        self._optimizers, self._objects = optimizers, list(accelerator._custom_objects)
        self._steppers = optimizers + ([accelerator.scaler] if accelerator.scaler else [])
        self._names = [_saved_names(model) for model in self._models]
        for each in schedulers + self._objects:  # Finds now what would fail at the first save.
            dump(each.state_dict(), io.BytesIO(), f"The state of {type(each).__name__}")
        bare = [getattr(each, "optimizer", each) for each in optimizers]
        named = named_objects(model=self._models, optimizer=bare, scheduler=schedulers)
        job.watch(named)
        self.settings = TrainingSettings(named, job.spec, accelerator.num_processes, settings)
        weights = [each for model in self._weights(keep_vars=True) for each in model.values()]
        known = [*weights, *self._loose(), *self._steppers, *bare, *schedulers, *self._objects, *values.declared]
        known += [accelerator, feed.dataset, *accelerator._schedulers]
        known += [each for state in values.declared for each in vars(state).values() if changes.has_identity(each)]
        given = named_objects(model=self._models) | dict(holders)
        self.changes = changes.ChangedState(given, known, (*job.spec.ignore, *ignore))
        sampled = accelerator.is_main_process and not isinstance(feed.dataset, torch.utils.data.IterableDataset)
        self._data = batches.data_digest(feed.loader) if sampled else None
        self._schedules = [schedules.describe(each, feed.terms.workers, self._size) for each in schedulers]
        self._reported = False

    @property
    def _size(self) -> int:
        return int(self._accelerator.num_processes)

    def random_state(self) -> dict[str, Any]:
        return seeding.random_state(self.changes.generators)

    def set_random_state(self, state: Mapping[str, Any]) -> None:
        seeding.set_random_state(state, self.changes.generators)

    def write(self, folder: Path, random: Mapping[str, Any], finished: bool, **progress: Any) -> None:
        """Collective. `random` has this rank's random states by name."""
        ranks, numbers = zip(*self._job.gather((random, values.numbers())), strict=True)
        if self._accelerator.is_main_process:
            state = {
                "models": self._weights(),
                "trainable": [[each.requires_grad for each in model.parameters()] for model in self._models],
                "training": [[each.training for each in model.modules()] for model in self._models],
                "loose": [parameter.detach() for parameter in self._loose()],
                "optimizers": [each.state_dict() for each in self._steppers],
                "schedulers": [each.state_dict() for each in self.schedulers],
                "schedules": self._schedules,
                "objects": [each.state_dict() for each in self._objects],
                "changes": self.changes.read()[0],
                "values": values.pack(),
                "numbers": numbers,
                "random": {name: [rank[name] for rank in ranks] for name in random},
                "terms": self._feed.terms.model_dump(),
                "data": self._data,
                "settings": self.settings.record(finished),
                "submission": (self._job.spec.revision, self._job.spec.args),
                "finished": finished,
            }
            with open(folder / _FILE, "w+b") as file:
                dump(state | progress, file, "The training state")

    def restore(self, folder: Path, random: str = "now") -> None:
        """Collective, while attached. `random` names the random state to go on from."""
        # Read anew each time, since optimizers go on to change the tensors that they are given.
        saved, device = read(folder), self._accelerator.device
        holders = {"optimizers": self._steppers, "schedulers": self.schedulers, "objects": self._objects}
        for kind, mine in ({"models": self._models} | holders).items():
            if len(mine) != len(saved[kind]):
                raise UsageError(
                    f"The job was saved with {len(saved[kind])} {kind}, and now has {len(mine)}. "
                    "Create them all before the training loop, or submit under a new --name."
                )
        if (typed := new_arguments(saved)) is not None:
            batches.refuse_other_data(saved.get("data"), self._data)
        self._restore_models(saved, resubmitted=typed is not None)
        self._hold_schedules(saved, typed)
        for kind, mine in holders.items():
            for each, state in zip(mine, saved[kind], strict=True):
                each.load_state_dict(state)
        self.changes.load(saved.get("changes", {}), device)
        values.unpack(saved.get("values", []), device)
        if len(saved.get("numbers", ())) == self._size:  # Each rank may be adding up its own loss.
            values.unpack(saved["numbers"][self._accelerator.process_index], device)
        self.settings.resume(saved.get("settings"), world_size=saved["terms"]["workers"])
        if (report := self.settings.report()) and self._accelerator.is_main_process and not self._reported:
            self._job.remark(report)
        self._reported = True
        self._restore_random(saved.get("random", {}).get(random, []), (saved["terms"]["seed"], saved["step"], random))

    def refuse_if_changed(self, saved: Mapping[str, Any], followed: bool) -> None:
        """After `restore`, if no step is left. If `followed`, new arguments may be meant for the later training."""
        if "submission" in saved and not (followed or self.settings.changes):
            now: dict[str, Any] = {"args": self._job.spec.args, "numbers": {}, "code": None}
            self.settings.changes = changed_terms({"args": saved["submission"][1]}, now)
        self.settings.refuse_if_changed(saved["step"])

    def _restore_models(self, saved: Mapping[str, Any], resubmitted: bool) -> None:
        for at, (model, weights) in enumerate(zip(self._models, saved["models"], strict=True)):
            model.load_state_dict(weights, strict=not (_adapts(model) and weights.keys() == self._names[at]))
            if "training" in saved:
                # A new submission may mean to freeze other layers.
                for parameter, flag in zip(model.parameters(), saved["trainable"][at], strict=False):
                    parameter.requires_grad_(parameter.requires_grad if resubmitted else flag)
                for module, flag in zip(model.modules(), saved["training"][at], strict=False):
                    module.training = flag
        for parameter, value in zip(self._loose(), saved["loose"], strict=True):
            parameter.data.copy_(value)

    def _hold_schedules(self, saved: Mapping[str, Any], typed: set[str] | None) -> None:
        workers, prepared = self._feed.terms.workers, [each.scheduler for each in self._accelerator._schedulers]
        for at, (scheduler, described) in enumerate(zip(self.schedulers, saved["schedules"], strict=True)):
            if schedules.hold(scheduler, described, workers, self._size, typed or ()):
                self._schedules[at] = described
            elif typed is None and described and (then := described[0].get("world_size", workers)) != self._size:
                self._job.only_at([then], schedules.DEPENDS_ON_SIZE)
            elif scheduler in prepared and self._size != workers and not batches.wanted:
                # It steps once for each of the first generation's workers, so its lengths must be meant for those.
                self._job.only_at([workers], schedules.DEPENDS_ON_SIZE)

    def _restore_random(self, states: list[Any], position: tuple[Any, ...]) -> None:
        rank = self._accelerator.process_index
        # Ranks that the script seeds alike may count on drawing alike.
        alike = len(set(self._job.gather(torch.initial_seed()))) == 1
        if len(states) == self._size or (states and alike):
            self.set_random_state(states[rank if len(states) == self._size else 0])
        elif rank < len(states):
            self.set_random_state(states[rank])
        else:
            seeds.seed_all(seeds.derive(*position, 0 if alike else rank), self._accelerator.device)

    def _loose(self) -> list[torch.Tensor]:
        """What is trained outside any prepared model."""
        owned = {id(parameter) for model in self._models for parameter in model.parameters()}
        groups = (group for optimizer in self._optimizers for group in optimizer.param_groups)
        return [parameter for group in groups for parameter in group["params"] if id(parameter) not in owned]

    def _weights(self, keep_vars: bool = False) -> list[dict[str, Any]]:
        found = [model.state_dict(keep_vars=keep_vars) for model in self._models]
        return [
            {key: each for key, each in weights.items() if key in names} if _adapts(model) else weights
            for model, weights, names in zip(self._models, found, self._names, strict=True)
        ]


def named_objects(**kinds: list[Any]) -> dict[str, Any]:
    return {f"{kind} {at + 1}" if at else kind: each for kind, found in kinds.items() for at, each in enumerate(found)}


def _saved_names(model: nn.Module) -> set[str]:
    """Of a PEFT model. Any frozen weight that changes all the same is found and saved with the other changes."""
    names = {name for name, each in model.named_parameters() if each.requires_grad}
    return (names | {name for name, _ in model.named_buffers()}) & model.state_dict().keys()


def _adapts(model: nn.Module) -> bool:
    """Whether it is a PEFT model, whose frozen base is large and is loaded by the script."""
    return hasattr(model, "peft_config")
