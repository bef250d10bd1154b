"""Saves what training changes and Lightning's checkpoint leaves out: thawed layers, new groups, attributes and sums."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torchmetrics import Metric

from elastic_agent.recovery.restart_client import RestartClient
from elastic_agent.training.changes import ChangedState, holds_array

# Scripts change these attributes of the Trainer in their hooks.
_OPTIONS = ("accumulate_grad_batches", "gradient_clip_val", "limit_val_batches", "check_val_every_n_epoch")


class Attributes:
    """Saves counters and averages in the module, in callbacks with no `state_dict` and in the script's containers.

    Make it after the hooks for the start of training, which a restart runs again.
    """

    def __init__(self, job: RestartClient, trainer: Any, bare_module: Any) -> None:
        self._job, self._device, module = job, trainer.strategy.root_device, trainer.lightning_module
        given: dict[str, object] = {"model": module}
        for each in trainer.callbacks:
            inherited = type(each).state_dict.__qualname__ == "Callback.state_dict"
            if inherited and not type(each).__module__.startswith(("lightning.", "pytorch_lightning.")):
                # A view of the callback's attributes is followed, since the callback itself would give its empty state.
                if (name := type(each).__name__) in given:
                    given[f"{name} {trainer.callbacks.index(each)}"] = given[name]
                view = given[name] = type("View", (), {})()
                view.__dict__ = vars(each)
        known = [trainer, trainer.datamodule, *trainer.callbacks, *trainer.optimizers, *module.parameters()]
        known += [*module.state_dict(keep_vars=True).values(), *(c.scheduler for c in trainer.lr_scheduler_configs)]
        known += [each for each in module.modules() if isinstance(each, Metric)]
        ignored = (*job.spec.ignore, *(f"the model.{name}" for name in vars(bare_module)))
        self._changes = ChangedState(given, filter(lambda each: each is not None, known), ignored)

    def collect(self) -> dict[str, Any]:
        """Collective. Returns what has changed, apart from single numbers that differ between the ranks."""
        saved, _ = self._changes.read()
        small = {name: repr(state) for name, state in saved.items() if not holds_array(state.get("value"))}
        ranks = self._job.gather(small)
        return {name: each for name, each in saved.items() if len({rank.get(name) for rank in ranks}) == 1}

    def restore(self, saved: dict[str, Any]) -> None:
        self._changes.load(saved, self._device)


class Extras:
    """Saves flags, options and parameter groups that have changed since it was made, and the sums of an epoch's logs.

    Make it when the optimizers exist. What training has not changed is not saved, so edits to the script still count.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._module = trainer, trainer.lightning_module
        self._set_up = {name: getattr(owner, flag) for name, owner, flag in self._flags()}
        self._options = {name: getattr(trainer, name) for name in _OPTIONS}
        self._sums: list[tuple[str, float, float]] = []
        self.begin_epoch()

    def begin_epoch(self) -> None:
        self._groups_before_epoch = [len(optimizer.param_groups) for optimizer in self._trainer.optimizers]

    def collect(self) -> dict[str, Any]:
        flags = {name: getattr(owner, flag) for name, owner, flag in self._flags()}
        names = {parameter: name for name, parameter in self._module.named_parameters()}
        options = {name: getattr(self._trainer, name) for name in _OPTIONS}
        return {
            "options": {name: value for name, value in options.items() if self._options[name] != value},
            "flags": {name: value for name, value in flags.items() if self._set_up.get(name) != value},
            "groups": [
                [[names.get(parameter) for parameter in group["params"]] for group in optimizer.param_groups]
                for optimizer in self._trainer.optimizers
            ],
            "groups_before_epoch": self._groups_before_epoch,
        }

    def restore_flags(self, saved: dict[str, Any]) -> None:
        flags = self._set_up | saved.get("flags", {})
        for name, owner, flag in self._flags() if "flags" in saved else ():
            setattr(owner, flag, flags.get(name, getattr(owner, flag)))

    def restore_options(self, saved: dict[str, Any]) -> None:
        for name, value in saved.get("options", {}).items():
            setattr(self._trainer, name, value)

    def add_groups(self, saved: dict[str, Any]) -> None:
        """Makes room for the saved state of groups that were added during training."""
        named = dict(self._module.named_parameters())
        for optimizer, groups in zip(self._trainer.optimizers, saved["groups"], strict=False):
            added = groups[len(optimizer.param_groups) :]
            optimizer.param_groups += [{"params": [named[name] for name in names if name in named]} for names in added]

    def drop_the_epochs_groups(self, saved: dict[str, Any]) -> None:
        """Drops the groups added in this epoch, since the script's on_train_epoch_start is about to run again."""
        for optimizer, count in zip(self._trainer.optimizers, saved.get("groups_before_epoch", ()), strict=False):
            del optimizer.param_groups[count:]

    def sums(self) -> list[tuple[str, float, float]]:
        """Returns what this rank has logged with `on_epoch=True` so far in the epoch."""
        return self._sums + [
            (key, float(each.value), float(getattr(each, "cumulated_batch_size", 0))) for key, each in self._summed()
        ]

    def take_sums(self, ranks: list[dict[str, Any]]) -> None:
        """Replaces this rank's sums with its share of the earlier ranks'. Each goes to one rank, so none is lost."""
        self._sums = []
        for _, result in self._summed():
            vars(result).update({name: at.to(result.value.device, copy=True) for name, at in result._defaults.items()})
        mine = ranks[self._trainer.global_rank :: self._trainer.world_size]
        self.add_sums([each for rank in mine for each in rank.get("sums", ())])

    def add_sums(self, sums: list[tuple[str, float, float]]) -> None:
        """Adds saved sums to Lightning's. A sum waits until its name has been logged in this process."""
        results, waiting, self._sums = self._trainer.fit_loop.epoch_loop._results, self._sums + sums, []
        for key, value, count in waiting:
            if (result := results.get(key)) is None or result.has_reset:
                self._sums.append((key, value, count))
            elif result.meta.is_max_reduction or result.meta.is_min_reduction:
                result.value = result.meta.reduce_fx(result.value, result.value.new_tensor(value))
            else:
                result.value = result.value + value
                if result.meta.is_mean_reduction:
                    result.cumulated_batch_size = result.cumulated_batch_size + int(count)

    def end_epoch(self) -> None:
        self._sums = []
        self.begin_epoch()

    def _summed(self) -> Iterator[tuple[str, Any]]:
        for key, each in self._trainer.fit_loop.epoch_loop._results.items():
            if each.is_tensor and each.meta.on_epoch and not each.has_reset and "epoch_start" not in each.meta.fx:
                yield key, each

    def _flags(self) -> Iterator[tuple[str, Any, str]]:
        for name, parameter in self._module.named_parameters():
            yield name, parameter, "requires_grad"
        for name, part in self._module.named_modules():
            yield from (
                (f"{name}:{flag}", part, flag) for flag in ("training", "track_running_stats") if flag in vars(part)
            )
