"""Checkpoints and resumes one call of `Trainer.train()`, as a callback and with patches where no event would serve."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import json
import os
from collections.abc import Iterator
from typing import Any

from transformers import trainer_callback

from elastic_agent.integrations import batches
from elastic_agent.integrations.accelerate import carried, feed, schedules, script, seeding, topology, training_state
from elastic_agent.integrations.huggingface import checkpoints, trl
from elastic_agent.integrations.huggingface.losses import Losses
from elastic_agent.integrations.huggingface.shares import OwnShares
from elastic_agent.integrations.patching import Call, Patches, changed
from elastic_agent.protocol.errors import UsageError
from elastic_agent.recovery import metrics, restart_client
from elastic_agent.training import changes

_numbers = itertools.count()
# The Trainer works out its logged `loss` and `train_loss` from these attributes.
_LOSS_SUMS = ("_total_loss_scalar", "_globalstep_last_logged", "_initial_global_step")
# The Trainer's attributes that are saved in another way, or that only hold for this process.
_UNSAVED = (*_LOSS_SUMS, *trl.CACHES, "_tr_loss", "current_gradient_accumulation_steps", "_eval_dataloaders", "args")
# New values of these arguments take effect by themselves. The optimizer and the scheduler hold the other settings.
_SETTINGS = ("max_grad_norm", "label_smoothing_factor", "neftune_noise_alpha", "beta", "loss_type")


class TrainerRun(trainer_callback.TrainerCallback):  # type: ignore[misc]
    def __init__(self, trainer: Any) -> None:
        self._trainer, job = trainer, restart_client.current()
        self._job = job
        self._number = next(_numbers)
        name = f"train-{self._number}"
        self._folder, self._saved = (job.newest(name), job.load(name)) if job else (None, {})
        # Older releases always took the mean, and a job keeps the scale that it began with.
        self._losses = Losses(trainer, self._saved.get("always_mean", bool(self._saved or batches.wanted)))
        self._undo = contextlib.ExitStack()
        # The epoch, the steps taken in it, and the job's step at that point.
        self._epoch = self._done = self._step = 0
        self._stopped_at: tuple[int, int] | None = None
        self._finished, self._steps = False, itertools.count(1)
        self._global_batch: int | None = None
        self._owed: dict[str, Any] | None = None  # What a checkpoint made during this evaluation must record about it.

    def patches(self) -> Patches:
        patches: dict[str, Call | None] = {
            "trainer:set_initial_training_values": self._plan,
            "trainer:get_total_train_batch_size": lambda original, args: self._global_batch or original(args),
            "trainer:_init_training_state": self._init_training_state,
            "trainer:_run_epoch": self._run_epoch,
            "trainer:get_batch_samples": self._losses.get_batch_samples,
            "trainer:_get_num_items_in_batch": self._losses.count_items,
            "trainer:training_step": self._losses.training_step,
            ".trainer:Trainer.compute_loss": self._losses.compute_loss,
            "trainer:accelerator.backward": self._losses.backward,
            "trainer:_maybe_log_save_evaluate": self._after_step_or_epoch,
            "trainer:_load_best_model": self._load_best_model,
            "trainer:_finalize_training": self._finalize_training,
        }
        if self._job and os.environ["GROUP_RANK"] != "0" and not self._trainer.args.save_on_each_node:
            # Rank 0 rotates the checkpoints, and would not remove folders that have only this node's file.
            patches["trainer:_save_rng_state"] = lambda *_: None
        if self._folder:
            # The folder holds only the Trainer's state file. `on_train_begin` restores everything else.
            patches["trainer:_load_from_checkpoint"] = lambda *_: None
        return patches

    @contextlib.contextmanager
    def running(self, asked: Any) -> Iterator[str | None]:
        """Surrounds `train()`, and yields the value to pass as its `resume_from_checkpoint`."""
        trainer, enter = self._trainer, self._undo.enter_context
        with self._undo:
            trainer.add_callback(self)
            self._undo.callback(trainer.remove_callback, self)
            self._generations = trl.CompletionGroups.of(trainer, self._saved)
            if self._generations:
                enter(self._generations.held())
            if self._job and self._folder:
                # A script may name its folder after the time of day, and the best checkpoint is in the first one.
                self._job.keep(first := self._job.working_dir / self._saved["output_dir"])
                if os.path.abspath(first) != os.path.abspath(trainer.args.output_dir):
                    os.makedirs(first, exist_ok=True)
                    enter(changed(trainer.args, output_dir=os.path.relpath(first)))
                unwanted = ("eval_on_start", "ignore_data_skip", "restore_callback_states_from_checkpoint")
                enter(changed(trainer.args, **dict.fromkeys(unwanted, False)))
            yield str(self._folder) if self._folder else checkpoints.choose(trainer, asked)

    def _plan(self, original: Call, args: Any, dataloader: Any) -> Any:
        source = script.sources.get(dataloader)
        problem = "The training loader was not prepared, so it cannot be exact. Have get_train_dataloader() prepare it."
        problem = problem if source is None else feed.obstacle(source) or ""
        if problem and batches.wanted:
            raise UsageError(problem)
        loader, accumulation = dataloader if problem else source, args.gradient_accumulation_steps
        if problem and self._job:
            workers = self._saved.get("terms", {}).get("workers", args.world_size)
            self._job.only_at([workers], "the training loader shares out its samples by itself")
        saved = self._generations.with_own_terms(self._saved, loader) if self._generations else self._saved
        terms = feed.settle(loader, self._trainer.accelerator, accumulation, saved)
        self._feed = (OwnShares if problem else feed.BatchFeed)(loader, terms, args.process_index, args.world_size)
        self._feed.agree_on_order()
        self._losses.first_world_size = terms.workers
        self._length = self._held_length(args)
        self._undo.enter_context(changed(args, gradient_accumulation_steps=self._feed.per_step, **self._length))
        if not (self._generations or problem):
            batch_size = terms.batch_size or args.train_batch_size
            self._global_batch = terms.global_batch or terms.workers * terms.accumulation * batch_size
        return original(args, self._feed)

    def _held_length(self, args: Any) -> dict[str, Any]:
        """Keeps the saved length, which a script may derive from the world size, unless a new submission changes it."""
        length = {"max_steps": args.max_steps, "num_train_epochs": args.num_train_epochs}
        typed, self._length_at = training_state.new_arguments(self._saved), args.world_size
        for name, before in self._saved.get("length", {}).items():
            then = self._saved.get("length_at", self._saved["terms"]["workers"])
            derived = typed is None or schedules.derived(before, length[name], args.world_size / then, typed)
            if derived and before != length[name]:
                length[name], self._length_at = before, then
                if self._job:
                    self._job.warn(f"The job keeps the {name}={before} that it started with.")
        return length

    def _init_training_state(self, original: Call, *args: Any, **kwargs: Any) -> tuple[int, int]:
        epoch, micro_batches = original(*args, **kwargs)
        state, saved = self._trainer.state, self._saved
        self._step, (self._epoch, self._done) = state.global_step, (epoch, micro_batches // self._feed.per_step)
        if self._folder:
            state.compute_steps(self._trainer.args, state.max_steps)
            self._epoch, self._done = saved.get("stopped_at") or (self._epoch, self._done)
            if not saved["finished"]:
                self._epoch, self._done = saved["position"]
            # A finished training goes on if it only ran out of steps, and no later training has built on its result.
            before = json.loads((self._folder / checkpoints.STATE).read_text())["max_steps"]
            goes_on = self._step >= before and not (self._job and self._job.newest(f"train-{self._number + 1}"))
            self._finished = self._step >= state.max_steps or (saved["finished"] and not goes_on)
        return (state.num_train_epochs, 0) if self._finished else (self._epoch, self._done * self._feed.per_step)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Runs after the other callbacks, so they have made their copies from the model's first weights."""
        trainer = self._trainer
        topology.check_replicas(trainer.accelerator, [trainer.model], [trainer.optimizer])
        topology.check_reduces(trainer.model_wrapped)
        if not self._job:
            return
        # The callbacks of Transformers itself are left to their own way of giving their state.
        holders: dict[str, list[Any]] = {"trainer": [trainer]}
        for each in trainer.callback_handler.callbacks:
            if each is not self and not type(each).__module__.startswith("transformers."):
                holders.setdefault(type(each).__name__, []).append(each)
        self._state = training_state.TrainingState(
            self._job,
            "train",
            self._number,
            trainer.accelerator,
            self._feed,
            [trainer.model],
            [trainer.optimizer],
            [trainer.lr_scheduler],
            training_state.named_objects(**holders),
            ignore=tuple(f"the trainer.{name}" for name in _UNSAVED),
            settings={"steps": state.max_steps} | {name: getattr(args, name, None) for name in _SETTINGS},
        )
        self._state.attach(self._saved, mid_epoch=bool(self._folder and self._done and not self._finished))
        self._undo.callback(self._job.detach)
        if self._folder:
            self._state.restore()
            checkpoints.find_best(trainer)
            vars(trainer).update(self._saved["tallies"])
            trainer._tr_loss += self._saved["loss"]
            for name, callback in self._exportable().items():
                for attribute, value in self._saved["callbacks"].get(name, {}).items():
                    setattr(callback, attribute, value)
            if self._finished:
                self._state.refuse_if_changed(self._saved)

    def _exportable(self) -> dict[str, Any]:
        callbacks = self._trainer.callback_handler.callbacks
        found = [each for each in callbacks if isinstance(each, trainer_callback.ExportableState)]
        return {f"{type(each).__name__} {index}": each for index, each in enumerate(found)}

    def _run_epoch(self, original: Call, **given: Any) -> None:
        trainer, epoch, saved = self._trainer, given["epoch"], self._saved
        if epoch != self._epoch:
            self._epoch, self._done = epoch, 0
        resumed, self._saved = bool(saved and self._done), {}
        if resumed:
            self._state.resume_epoch()
        if saved.get("pending") is not None:
            trainer.control.should_evaluate, trainer.control.should_save = True, saved["pending"]
            context = [given[name] for name in ("model", "trial", "epoch", "ignore_keys_for_eval", "start_time")]
            if not saved.get("after_epoch"):
                self._step, self._done = self._step - 1, self._done - 1
            trainer._maybe_log_save_evaluate(trainer._tr_loss, None, *context)
            if trainer.control.should_training_stop or saved.get("after_epoch"):
                return
        self._losses.source = self._batches(epoch, self._state.random_state() if resumed else None)
        original(**given)

    def _batches(self, epoch: int, random: dict[str, Any] | None) -> Iterator[tuple[Any, feed.Part]]:
        # The Trainer has just opened its own loader, which draws a number at once unless it is a prepared one.
        if random:
            self._state.set_random_state(random)
        elif not self._done and self._feed.loader is not self._trainer.callback_handler.train_dataloader:
            seeding.draw_as_a_loader_does()
        yield from self._feed.epoch(epoch, self._done * self._feed.stride)

    def _after_step_or_epoch(self, original: Call, *args: Any, **kwargs: Any) -> None:
        trainer, job = self._trainer, self._job
        control, stepped = trainer.control, trainer.state.global_step > self._step
        self._step, self._done = trainer.state.global_step, self._done + stepped
        if job and (control.should_save or control.should_evaluate):
            job.check(self._step)  # The Trainer's own checkpoint may replace a good one too.
            if control.should_evaluate and not self._stopping():
                random = self._state.random_state()
                self._owed = {"pending": control.should_save, "after_epoch": not stepped, "random": random}
        original(*args, **kwargs)
        self._owed = None
        if stepped and trainer.is_world_process_zero():
            metrics.add(self._step, {}, trainer.state.max_steps)
        if stepped and trainer.control.should_training_stop:
            self._stopped_at = self._epoch, self._done
        if not stepped:
            self._epoch, self._done = self._epoch + 1, 0
        if job and stepped:
            job.reach(self._step)
        # A stop is not saved, since the checkpoint at the end of the epoch or of the training follows at once.
        if job and not (self._stopping() if stepped else trainer.control.should_training_stop):
            if stepped and next(self._steps) == 2:
                self._review()
            if (job.due(self._step, self._losses.loss) if stepped else job.due()) and self._can_save():
                self._save(job)

    def _stopping(self) -> bool:
        return bool(self._trainer.control.should_training_stop or self._trainer.control.should_epoch_stop)

    def _can_save(self) -> bool:
        return self._state.saving and (not self._generations or self._generations.used_up())

    def on_prediction_step(self, *_: Any, **__: Any) -> None:
        """Saves during an evaluation, since a notice cannot wait for it. The evaluation is redone after the restart."""
        if self._job and self._owed and self._trainer.control.should_evaluate and self._can_save() and self._job.due():
            self._save(self._job, **self._owed)

    def _load_best_model(self, original: Call) -> None:
        if self._trainer.is_world_process_zero():
            original()

    def _finalize_training(self, original: Call, *args: Any, **kwargs: Any) -> Any:
        if self._job and not self._finished:
            self._job.check(self._step)
            self._save(self._job, finished=True)
        output = original(*args, **kwargs)
        if self._trainer.args.load_best_model_at_end:
            checkpoints.share_weights(self._trainer)
        return output

    def _review(self, finished: bool = False) -> None:
        """Collective. Stops the job or its checkpoints if training has changed a variable that cannot be restored."""
        lost = self._state.changes.read()[1]
        for name, (_, value) in lost.items():
            if changes.holds_array(value) and not (finished or getattr(value, "grad_fn", None)):
                raise UsageError(
                    f"Training gives {name} a new value, which a restart could not put back. Create it before train() "
                    f"and change it in place, or keep it in elastic_agent.state(). If it may be lost, submit with "
                    f"--ignore '{name}'."
                )
        if self._state.saving:
            self._state.stop_if_lost(carried.that_matter(lost))

    def _save(self, job: restart_client.RestartClient, finished: bool = False, random: Any = None, **owed: Any) -> None:
        """`owed` holds `pending` if an evaluation is still to be done. It says if the Trainer saves after that."""
        trainer = self._trainer
        self._review(finished)
        if not self._state.saving:
            return
        trainer.store_flos()
        loss = trainer.accelerator.reduce(trainer._tr_loss.clone(), "mean").item()
        state = json.dumps(dataclasses.asdict(trainer.state)) if trainer.is_world_process_zero() else ""
        self._state.save(
            {"now": random or self._state.random_state()},
            texts={checkpoints.STATE: state},
            finished=finished,
            length=self._length,
            length_at=self._length_at,
            generations=self._generations and self._generations.sizes,
            output_dir=job.portable(trainer.args.output_dir),
            step=self._step,
            position=(self._epoch, self._done),
            stopped_at=self._stopped_at,
            loss=loss,
            always_mean=self._losses.always_mean,
            tallies={name: getattr(trainer, name) for name in _LOSS_SUMS if hasattr(trainer, name)},
            callbacks={name: each.state().get("attributes", {}) for name, each in self._exportable().items()},
            **owed,
        )
