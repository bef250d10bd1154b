"""Collects what a checkpoint or a newcomer needs of a running Trainer, and puts that back."""

from __future__ import annotations

import dataclasses
import json
from typing import Any

from transformers.trainer_callback import ExportableState

from elastic_agent.integrations.accelerate import carried, training_state
from elastic_agent.integrations.huggingface import checkpoints, trl
from elastic_agent.integrations.huggingface.plan import Plan
from elastic_agent.integrations.in_place.handover import Unshareable
from elastic_agent.protocol.errors import UsageError
from elastic_agent.recovery.restart_client import RestartClient
from elastic_agent.training import changes

# The Trainer works out its logged `loss` and `train_loss` from these attributes.
_LOSS_SUMS = ("_total_loss_scalar", "_globalstep_last_logged", "_initial_global_step")
# The Trainer's attributes that are saved in another way, or that only hold for this process.
_UNSAVED = (*_LOSS_SUMS, *trl.CACHES, "_tr_loss", "current_gradient_accumulation_steps", "_eval_dataloaders", "args")
# New values of these arguments take effect by themselves. The optimizer and the scheduler hold the other settings.
_SETTINGS = ("max_grad_norm", "label_smoothing_factor", "neftune_noise_alpha", "beta", "loss_type")


@dataclasses.dataclass
class Position:
    """How far a training has come."""

    step: int = 0
    epoch: int = 0
    done: int = 0  # The steps taken in that epoch.
    stopped_at: tuple[int, int] | None = None  # The `epoch` and `done` at which the Trainer was told to stop.


class RunState(training_state.TrainingState):
    """`callbacks` are those whose attributes are saved."""

    def __init__(
        self, job: RestartClient, number: int, trainer: Any, callbacks: list[Any], plan: Plan, position: Position
    ) -> None:
        self._trainer, self._plan, self.position = trainer, plan, position
        self.reviewed = job.joining  # The review after the second step is no longer due.
        holders: dict[str, list[Any]] = {"trainer": [trainer]}
        for each in callbacks:
            holders.setdefault(type(each).__name__, []).append(each)
        settings = {name: getattr(trainer.args, name, None) for name in _SETTINGS}
        super().__init__(
            job,
            "train",
            number,
            trainer.accelerator,
            plan.feed,
            [trainer.model],
            [trainer.optimizer],
            [trainer.lr_scheduler],
            training_state.named_objects(**holders),
            ignore=tuple(f"the trainer.{name}" for name in _UNSAVED),
            settings={"steps": trainer.state.max_steps} | settings,
        )

    def review(self, finished: bool = False) -> None:
        """Collective. Stops the job or its checkpoints if training has changed a variable that cannot be restored."""
        lost = self.changes.read()[1]
        for name, (_, value) in lost.items():
            if changes.holds_array(value) and not (finished or getattr(value, "grad_fn", None)):
                raise UsageError(
                    f"Training gives {name} a new value, which a restart could not put back. Create it before train() "
                    f"and change it in place, or keep it in elastic_agent.state(). If it may be lost, submit with "
                    f"--ignore '{name}'."
                )
        # A rank that no longer saves takes part too, since a loss may have kept the others from hearing of it.
        self.stop_if_lost(carried.that_matter(lost))

    def checkpoint(self, finished: bool = False, random: Any = None, **owed: Any) -> None:
        """Collective. `owed` has `pending` if an evaluation is still to be done. It says if the Trainer then saves."""
        self.review(finished)
        if self.saving:
            progress = self._progress(finished)
            self.save({"now": random or self.random_state()}, {checkpoints.STATE: self._text()}, **progress, **owed)

    def restore_trainer(self, saved: dict[str, Any]) -> None:
        trainer = self._trainer
        checkpoints.find_best(trainer)
        vars(trainer).update(saved["tallies"])
        trainer._tr_loss += saved["loss"]
        for name, callback in self._exportable().items():
            for attribute, value in saved["callbacks"].get(name, {}).items():
                setattr(callback, attribute, value)

    def share(self) -> dict[str, Any]:
        """Collective. Returns on rank 0 what a newcomer is to `take`."""
        self.reviewed = True  # A newcomer would not take part in that review.
        self.review()
        if not self.saving:
            raise Unshareable("Training changes a variable that a new worker could not be given")
        extra = {"trainer_state": self._text(), "seeded_alike": self.seeded_alike()}
        return self.collect({"now": self.random_state()}, **self._progress(), **extra)

    def take(self, shared: dict[str, Any]) -> None:
        state, at = self._trainer.state, self.position
        self.load(shared, shared["seeded_alike"])
        own = {name: getattr(state, name) for name in ("is_world_process_zero", "is_local_process_zero")}
        vars(state).update(json.loads(shared["trainer_state"]) | own)
        self.restore_trainer(shared)
        at.step, (at.epoch, at.done) = shared["step"], shared["position"]

    def _exportable(self) -> dict[str, Any]:
        found = [each for each in self._trainer.callback_handler.callbacks if isinstance(each, ExportableState)]
        return {f"{type(each).__name__} {index}": each for index, each in enumerate(found)}

    def _text(self) -> str:
        return json.dumps(dataclasses.asdict(self._trainer.state)) if self._trainer.is_world_process_zero() else ""

    def _progress(self, finished: bool = False) -> dict[str, Any]:
        """Collective."""
        trainer, at = self._trainer, self.position
        trainer.store_flos()
        return self._plan.terms() | {
            "finished": finished,
            "step": at.step,
            "position": (at.epoch, at.done),
            "stopped_at": at.stopped_at,
            "loss": trainer.accelerator.reduce(trainer._tr_loss.clone(), "mean").item(),
            "tallies": {name: getattr(trainer, name) for name in _LOSS_SUMS if hasattr(trainer, name)},
            "callbacks": {name: each.state().get("attributes", {}) for name, each in self._exportable().items()},
        }
