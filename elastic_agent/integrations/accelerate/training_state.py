"""Collects and restores the training state of an Accelerate loop or a Trainer, at any world size."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from elastic_agent import waits
from elastic_agent.checkpoint.fingerprint import is_plain
from elastic_agent.checkpoint.stateful import generator_state, set_generator_state
from elastic_agent.checkpoint.strides import match_strides
from elastic_agent.data import generators, seeds
from elastic_agent.integrations import batches
from elastic_agent.integrations.accelerate import carried, schedules, values
from elastic_agent.protocol.errors import UsageError
from elastic_agent.recovery import adapter_state, files, restart_client
from elastic_agent.training import changes
from elastic_agent.training.guards.terms import changed_terms
from elastic_agent.training.settings import TrainingSettings


def new_arguments(saved: Mapping[str, Any]) -> set[str] | None:
    """Returns the words of this submission's arguments that the saved one lacked, or None for the same submission."""
    job = restart_client.current()
    if not job or saved.get("submission") == (job.spec.revision, job.spec.args):
        return None
    _, earlier = saved.get("submission", ("", ()))
    return {word.rpartition("=")[2] for word in set(job.spec.args) - set(earlier)}


class TrainingState:
    """Make it when the set-up is complete. `holders` are the framework's objects that may hold more state."""

    def __init__(
        self,
        job: restart_client.RestartClient,
        kind: str,
        number: int,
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
        self._name, self._size = f"{kind}-{number}", int(accelerator.num_processes)
        # If a later training has a checkpoint, this one is only run on the way there, and saves nothing.
        self.followed = bool(job.newest(f"{kind}-{number + 1}"))
        self.saving = not self.followed
        self._models = [accelerator.unwrap_model(model, keep_torch_compile=False) for model in models]
        self._optimizers, self._objects = optimizers, list(accelerator._custom_objects)
        self._steppers = optimizers + ([accelerator.scaler] if accelerator.scaler else [])
        self._names = [_saved_names(model) for model in self._models]
        for each in schedulers + self._objects:  # This finds now what would fail at the first checkpoint.
            adapter_state.refuse_unloadable(each.state_dict(), f"The state of {type(each).__name__}")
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
        self.data = batches.data_digest(feed.loader) if sampled else None
        self._schedules = [schedules.describe(each, feed.terms.workers, self._size) for each in schedulers]

    def attach(self, saved: Mapping[str, Any], mid_epoch: bool) -> None:
        """Collective. What a script writes as it enters a saved epoch or an earlier training again counts as set-up."""
        files.begin_training()
        self._job.attach(self._name, undo_set_up=not (self.followed or mid_epoch))
        self._resumed_step = saved.get("step", 0)
        if not (self.followed or mid_epoch):
            self._job.migrate(self._name, self._resumed_step)

    def resume_epoch(self) -> None:
        """Collective. Undoes what the code at the top of a resumed epoch has done for a second time."""
        self.restore()
        if not self.followed:
            self._job.undo_set_up()
            self._job.migrate(self._name, self._resumed_step)

    def stop_saving(self, cause: str) -> None:
        """Makes no more checkpoints. The earlier ones stay valid, since they were made before the cause arose."""
        self.saving = False
        self._job.warn(
            f"Nothing more is saved for this training, so a restart will redo all steps since its last save: {cause}."
        )

    def stop_if_lost(self, variables: list[str]) -> None:
        """Collective. Stops saving if any rank needs variables that a restart could not put back."""
        if needed := sorted({name for names in self._job.gather(variables) for name in names}):
            self.stop_saving(carried.remedy(needed))

    def random_state(self) -> dict[str, Any]:
        """Returns the state of this rank's global generators, and of those that the script has made."""
        own = {name: generator_state(each) for name, each in self.changes.generators.items()}
        return {"global": generators.get_state(), "own": own}

    def set_random_state(self, state: Mapping[str, Any]) -> None:
        generators.set_state(state["global"])
        for name in self.changes.generators.keys() & state["own"].keys():
            set_generator_state(self.changes.generators[name], state["own"][name])

    @waits.declared("waiting")  # Collecting a large state is slow, and is no hang.
    def save(self, random: Mapping[str, Any], texts: Mapping[str, str], **progress: Any) -> None:
        """Collective. `random` has this rank's random states by name. `progress` must hold `step` and `finished`."""
        state = self.collect(random, **progress)
        self._job.save(self._name, progress["step"], state, texts, final=progress["finished"])

    def collect(self, random: Mapping[str, Any], **progress: Any) -> dict[str, Any]:
        """Collective. Returns the whole state on rank 0."""
        ranks, numbers = zip(*self._job.gather((random, values.numbers())), strict=True)
        if self._accelerator.is_main_process:
            progress |= {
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
                "data": self.data,
                "settings": self.settings.record(progress["finished"]),
                "submission": (self._job.spec.revision, self._job.spec.args),
            }
        return progress

    def seeded_alike(self) -> bool:
        """Collective. Ranks that the script seeds alike may count on drawing alike."""
        return len(set(self._job.gather(torch.initial_seed()))) == 1

    def restore(self, random: str = "now") -> None:
        """Collective, while attached. `random` names the saved random state to go on from."""
        # The state is loaded anew each time, since optimizers go on to change the tensors that they are given.
        self.load(self._job.load(self._name), self.seeded_alike(), random)

    def load(self, saved: Mapping[str, Any], seeded_alike: bool, random: str = "now") -> None:
        device, size = self._accelerator.device, self._accelerator.num_processes
        holders = {"optimizers": self._steppers, "schedulers": self.schedulers, "objects": self._objects}
        for kind, mine in ({"models": self._models} | holders).items():
            if len(mine) != len(saved[kind]):
                raise UsageError(
                    f"The job was saved with {len(saved[kind])} {kind}, and now has {len(mine)}. "
                    "Create them all before the training loop, or submit under a new --name."
                )
        if (typed := new_arguments(saved)) is not None:
            batches.refuse_other_data(saved.get("data"), self.data)
        self._restore_models(saved, resubmitted=typed is not None)
        self._hold_schedules(saved, typed)
        for kind, mine in holders.items():
            for each, state in zip(mine, saved[kind], strict=True):
                each.load_state_dict(state)
                if isinstance(each, torch.optim.Optimizer):
                    match_strides(each)
        self.changes.load(saved.get("changes", {}), device)
        values.unpack(saved.get("values", []), device)
        if len(saved.get("numbers", ())) == size:  # Each rank may be adding up its own loss.
            values.unpack(saved["numbers"][self._accelerator.process_index], device)
        self.settings.resume(saved.get("settings"), world_size=saved["terms"]["workers"])
        if report := self.settings.report():
            self._job.warn(report)
        position = saved["terms"]["seed"], saved["step"], random
        self._restore_random(saved.get("random", {}).get(random, []), position, seeded_alike)

    def refuse_if_changed(self, saved: Mapping[str, Any]) -> None:
        """Call it after `restore` if no step is left. New arguments may be meant for a training that follows."""
        if "submission" in saved and not (self.followed or self.settings.changes):
            now: dict[str, Any] = {"args": self._job.spec.args, "numbers": {}, "code": None}
            self.settings.changes = changed_terms({"args": saved["submission"][1]}, now)
        self.settings.refuse_if_changed(saved["step"])

    def _restore_models(self, saved: Mapping[str, Any], resubmitted: bool) -> None:
        complete = self._job.complete(saved["models"], self._models)
        for at, (model, weights) in enumerate(zip(self._models, complete, strict=True)):
            # Earlier releases left out all of a PEFT model's base.
            trained = {name for name, each in model.named_parameters() if each.requires_grad} & self._names[at]
            model.load_state_dict(weights, strict=not (_adapts(model) and trained <= weights.keys() <= self._names[at]))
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
                # The scheduler steps once for each of the first generation's workers, so its lengths must suit those.
                self._job.only_at([workers], schedules.DEPENDS_ON_SIZE)

    def _restore_random(self, states: list[Any], position: tuple[Any, ...], alike: bool) -> None:
        rank, size = self._accelerator.process_index, self._accelerator.num_processes
        if len(states) == size or (states and alike):
            self.set_random_state(states[rank if len(states) == size else 0])
        elif rank < len(states):
            self.set_random_state(states[rank])
        else:
            seeds.seed_all(seeds.derive(*position, 0 if alike else rank), self._accelerator.device)

    def _loose(self) -> list[torch.Tensor]:
        """Returns the parameters that are trained outside any prepared model."""
        owned = {id(parameter) for model in self._models for parameter in model.parameters()}
        groups = (group for optimizer in self._optimizers for group in optimizer.param_groups)
        return [parameter for group in groups for parameter in group["params"] if id(parameter) not in owned]

    def _weights(self, keep_vars: bool = False) -> list[dict[str, Any]]:
        found = [model.state_dict(keep_vars=keep_vars) for model in self._models]
        for model, weights, names in zip(self._models, found, self._names, strict=True):
            for key in weights.keys() - names if _adapts(model) else ():
                del weights[key]
        return found


def named_objects(**kinds: list[Any]) -> dict[str, Any]:
    return {f"{kind} {at + 1}" if at else kind: each for kind, found in kinds.items() for at, each in enumerate(found)}


def _saved_names(model: nn.Module) -> set[str]:
    """Returns the keys to save of a PEFT model. Quantized and offloaded weights could not be loaded again."""
    parameters = model.named_parameters(remove_duplicate=False)
    names = {name for name, each in parameters if each.requires_grad or (type(each) is nn.Parameter and is_plain(each))}
    return (names | {name for name, _ in model.named_buffers()}) & model.state_dict().keys()


def _adapts(model: nn.Module) -> bool:
    """Returns whether this is a PEFT model, whose base may have weights that only the script can load."""
    return hasattr(model, "peft_config")
