"""Lets a changed submission's settings take effect in a resumed fit, and holds those that follow the world size."""

from __future__ import annotations

from typing import Any

from elastic_agent.integrations import batches
from elastic_agent.training.resumable import Resumable
from elastic_agent.training.settings import Settings


class FitSettings:
    """`saved` is what `collect` gave. A fit is `past` once a later one has saved, and then nothing applies to it."""

    def __init__(self, job: Resumable, trainer: Any, model: Any, saved: dict[str, Any], past: bool) -> None:
        self._job, self._trainer, self._saved, self._past = job, trainer, saved, past
        loop = trainer.fit_loop
        self._lengths = {"max_epochs": loop, "max_steps": loop.epoch_loop}
        self._lengths |= dict.fromkeys(("limit_train_batches", "val_check_interval"), trainer)
        if getattr(trainer, "_val_check_time_interval", None):
            del self._lengths["val_check_interval"]
        asked = {name: getattr(owner, name) for name, owner in self._lengths.items()}
        asked |= {"gradient_clip_val": trainer.gradient_clip_val, "precision": str(trainer.precision)}
        asked |= vars(batches.wanted) if batches.wanted else {}
        asked["hparams"] = {name: value for name, value in model.hparams.items() if type(value) is float}
        # The Trainer's are settled now, since the script sizes its schedules by them.
        self._own = Settings({}, job.spec, trainer.world_size, asked)
        if "lengths" in saved:
            self._own.resume(saved["trainer_settings"])
            for name, owner in self._lengths.items():
                if past or not any(change.startswith(f"{name} ") for change in self._own.changes):
                    setattr(owner, name, saved["lengths"][name])
        self.resubmitted = self._own.resubmitted and not past

    def set_up(self, optimizers: dict[str, Any]) -> None:
        configs = enumerate(self._trainer.lr_scheduler_configs)
        schedulers = {f"scheduler {at}".removesuffix(" 0"): config.scheduler for at, config in configs}
        self._optimizers = Settings(optimizers | schedulers, self._job.spec, self._trainer.world_size)

    def resume(self) -> None:
        """The optimizers and schedulers have loaded their saved state."""
        if not self._past:
            self._optimizers.resume(self._saved.get("settings"))

    def announce(self, step: int, over: bool) -> None:
        for settings in () if self._past else (self._optimizers, self._own):
            if over:
                settings.refuse_if_changed(step)
            elif (report := settings.report()) and self._trainer.is_global_zero:
                self._job.remark(report)

    def collect(self, finished: bool) -> dict[str, Any]:
        return {
            "settings": self._optimizers.record(finished),
            "trainer_settings": self._own.record(),
            "lengths": {name: getattr(owner, name) for name, owner in self._lengths.items()},
        }
