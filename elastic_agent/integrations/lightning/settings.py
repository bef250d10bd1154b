"""Lets a changed submission's settings take effect in a resumed fit, and holds those that follow the world size."""

from __future__ import annotations

import contextlib
import shlex
import zlib
from typing import Any

from elastic_agent.integrations import batches
from elastic_agent.recovery.restart_client import RestartClient
from elastic_agent.training.settings import TrainingSettings
from elastic_agent.training.settings.schedule import parts_of
from elastic_agent.training.settings.values import plain

_SAMPLED_STEPS = sorted({int(1.03**power) - 1 for power in range(470)})  # They reach about a million.


class FitSettings:
    """`saved` is what `collect` returned. A fit is `past` once a later one has saved, and then keeps its settings."""

    def __init__(self, job: RestartClient, trainer: Any, model: Any, saved: dict[str, Any], past: bool) -> None:
        self._job, self._trainer, self._saved, self._past = job, trainer, saved, past
        loop = trainer.fit_loop
        self._lengths = {"max_epochs": loop, "max_steps": loop.epoch_loop}
        self._lengths |= dict.fromkeys(("limit_train_batches", "val_check_interval"), trainer)
        if getattr(trainer, "_val_check_time_interval", None):
            del self._lengths["val_check_interval"]
        asked = self._read_lengths()
        asked |= {"gradient_clip_val": trainer.gradient_clip_val, "precision": str(trainer.precision)}
        asked |= vars(batches.wanted) if batches.wanted else {}
        asked["hparams"] = {name: value for name, value in model.hparams.items() if type(value) is float}
        asked["dropout"] = [vars(each).get("p") for each in model.modules() if "Dropout" in type(each).__name__]
        # The Trainer's settings are settled now, since the script sizes its schedules by them.
        self._own = TrainingSettings({}, job.spec, trainer.world_size, asked)
        if "lengths" in saved:
            self._own.resume(saved["trainer_settings"])
            self._set_lengths(saved["lengths"])
        self.resubmitted = self._own.resubmitted and not past
        # The set-up runs again and may change them again, as StochasticWeightAveraging does by adding an epoch.
        self._before_set_up = self._read_lengths()
        self._after_set_up: dict[str, Any] = {}

    def resume_lengths(self, saved: dict[str, Any]) -> None:
        """Applies the lengths that training itself has changed. Call it once the hooks of the set-up have run."""
        self._after_set_up = self._after_set_up or self._read_lengths()
        self._set_lengths(saved.get("later_lengths", {}))

    def _read_lengths(self) -> dict[str, Any]:
        return {name: getattr(owner, name) for name, owner in self._lengths.items()}

    def _set_lengths(self, saved: dict[str, Any]) -> None:
        for name in saved.keys() & self._lengths.keys():
            if self._past or not any(change.startswith(f"{name} ") for change in self._own.changes):
                setattr(self._lengths[name], name, saved[name])

    def set_up(self, optimizers: dict[str, Any]) -> None:
        configs = enumerate(self._trainer.lr_scheduler_configs)
        schedulers = {f"scheduler {at}".removesuffix(" 0"): config.scheduler for at, config in configs}
        self._optimizers = TrainingSettings(optimizers | schedulers, self._job.spec, self._trainer.world_size)
        parts = [part for each in schedulers.values() for part in parts_of(each)]
        made = [[group.get("lr") for group in each.param_groups] for each in optimizers.values()]
        made += [[each.state_dict() for each in parts], list(self._read_lengths().values())]
        curves = [_curve(function) for part in parts for function in getattr(part, "lr_lambdas", ())]
        self._made = {"states": checksum(made), "functions": checksum(curves), "size": self._trainer.world_size}

    @property
    def functions(self) -> int:
        """A checksum of the schedules' functions, which no state holds."""
        return int(self._made["functions"])

    def suited_size(self, earlier: dict[str, int]) -> int | None:
        """Returns the world size that `earlier` was made at if the schedules differ at this one, or else updates it.

        A checkpoint restores rates and lengths, but not a LambdaLR's function.
        """
        spec, size = self._job.spec, earlier.get("size", self._made["size"])
        differs = any(earlier.get(key) != self._made[key] for key in ("functions", "states")[: 1 if self._saved else 2])
        # A new submission may mean both the function and the number of workers to change.
        wanted = not self.resubmitted or spec.min_workers <= size <= (spec.max_workers or size)
        if differs and wanted and size != self._made["size"]:
            return size
        if differs:
            earlier.update(self._made)
        return None

    def resume(self, saved: dict[str, Any]) -> None:
        """Call it once the optimizers and schedulers have loaded their saved state."""
        if not self._past:
            self._optimizers.resume(saved.get("settings"))

    def announce(self, step: int, over: bool) -> None:
        for settings in () if self._past else (self._optimizers, self._own):
            if over:
                settings.refuse_if_changed(step)
            elif report := settings.report():
                self._job.warn(report)

    def refuse_other_arguments(self, step: int) -> None:
        """Call it if the script has ended with no step taken. Until then, new arguments may be for a later fit."""
        before, now = self._saved.get("args"), list(self._job.spec.args)
        if not self._past and before not in (None, now):
            self._own.changes.append(f"the arguments are {shlex.join(now)!r}, not {shlex.join(before or ())!r}")
            self._own.refuse_if_changed(step)

    def collect(self, finished: bool) -> dict[str, Any]:
        now = self._read_lengths()
        if 0 <= now["max_epochs"] < self._trainer.current_epoch:  # Lightning would refuse to load that.
            now["max_epochs"] = self._trainer.current_epoch
        return {
            "settings": self._optimizers.record(finished),
            "trainer_settings": self._own.record(),
            "args": list(self._job.spec.args),
            "lengths": self._before_set_up,
            "later_lengths": {name: at for name, at in now.items() if at != self._after_set_up[name]},
        }


def _curve(function: Any) -> list[str]:
    values = []
    with contextlib.suppress(Exception):  # The function is the user's, and need not be defined beyond its end.
        for step in _SAMPLED_STEPS:
            values.append(f"{float(function(step)):.9g}")
    return values


def checksum(value: Any) -> int:
    return zlib.crc32(repr(plain(value)).encode())
