"""Checkpoints and resumes one call of `Trainer.train()`, as a callback and with patches where no event would serve."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import json
import os
from collections.abc import Callable, Iterator
from typing import Any

from transformers import trainer_callback

from elastic_agent.integrations import batches
from elastic_agent.integrations.accelerate import carried, feed, schedules, script, seeding, topology, training_state
from elastic_agent.integrations.huggingface import checkpoints, trl
from elastic_agent.integrations.huggingface.losses import Losses
from elastic_agent.integrations.huggingface.shares import OwnShares
from elastic_agent.integrations.huggingface.steps import WholeSteps
from elastic_agent.integrations.huggingface.surviving import Survivor
from elastic_agent.integrations.in_place import obstacles
from elastic_agent.integrations.in_place.handover import Unshareable
from elastic_agent.integrations.in_place.live import InPlace
from elastic_agent.integrations.patching import Call, Framework, Patches, changed
from elastic_agent.protocol.errors import UsageError
from elastic_agent.recovery import files, metrics, restart_client
from elastic_agent.training import changes

_numbers = itertools.count()
# The Trainer works out its logged `loss` and `train_loss` from these attributes.
_LOSS_SUMS = ("_total_loss_scalar", "_globalstep_last_logged", "_initial_global_step")
# The Trainer's attributes that are saved in another way, or that only hold for this process.
_UNSAVED = (*_LOSS_SUMS, *trl.CACHES, "_tr_loss", "current_gradient_accumulation_steps", "_eval_dataloaders", "args")
# New values of these arguments take effect by themselves. The optimizer and the scheduler hold the other settings.
_SETTINGS = ("max_grad_norm", "label_smoothing_factor", "neftune_noise_alpha", "beta", "loss_type")


class TrainerRun(trainer_callback.TrainerCallback):  # type: ignore[misc]
    def __init__(self, trainer: Any, framework: Framework) -> None:
        self._trainer, job = trainer, restart_client.current()
        self._job, self._framework = job, framework
        self._number = next(_numbers)
        name = f"train-{self._number}"
        self._folder, self._saved = (job.newest(name), job.load(name)) if job else (None, {})
        self._joining = bool(job and job.joining)
        if job and self._joining:
            if not (terms := job.noted(name)):
                raise UsageError("its peers are in another training")
            self._saved = json.loads(terms) | {"submission": (job.spec.revision, job.spec.args)}
        # Older releases always took the mean, and a job keeps the scale that it began with.
        self._losses = Losses(trainer, self._saved.get("always_mean", bool(self._saved or batches.wanted)))
        self._whole = WholeSteps(trainer, self._losses)
        self._survivor: Survivor | None = None
        self._undo = contextlib.ExitStack()
        # The epoch, the steps taken in it, and the job's step at that point.
        self._epoch = self._done = self._step = 0
        self._stopped_at: tuple[int, int] | None = None
        self._finished, self._steps = False, itertools.count(1)
        self._begun, self._epochs_begun, self._reviewed = False, 0, self._joining
        self._in_epoch = False  # A newcomer has joined in mid-epoch, after its peers' `on_epoch_begin`.
        self._global_batch: int | None = None
        self._owed: dict[str, Any] | None = None  # What a checkpoint made during this evaluation must record about it.

    def patches(self) -> Patches:
        patches: dict[str, Call | None] = {
            "trainer:set_initial_training_values": self._plan,
            "trainer:get_total_train_batch_size": lambda original, args: self._global_batch or original(args),
            "trainer:_init_training_state": self._init_training_state,
            "trainer:_run_epoch": self._run_epoch,
            **self._whole.patches(),
            "trainer:callback_handler.call_event": self._call_event,
            "trainer:_get_num_items_in_batch": self._losses.count_items,
            ".trainer:Trainer.compute_loss": self._losses.compute_loss,
            "trainer:accelerator.backward": self._losses.backward,
            "trainer:_maybe_log_save_evaluate": self._after_step_or_epoch,
            "trainer:_load_best_model": self._load_best_model,
            "trainer:_finalize_training": self._finalize_training,
        }
        if self._job and not self._trainer.args.save_on_each_node:
            # Rank 0 rotates the checkpoints, and would not remove folders that have only another node's file.
            patches["trainer:_save_rng_state"] = lambda save, *args: os.environ["GROUP_RANK"] == "0" and save(*args)
        if self._joining:
            patches["trainer:_load_rng_state"] = lambda *_: None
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
            if self._job and self._saved:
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
        self._whole.feed, self._place = self._feed, (args.process_index, args.world_size)
        self._losses.first_world_size = terms.workers
        self._length = self._held_length(args)
        self._undo.enter_context(changed(args, gradient_accumulation_steps=self._feed.per_step, **self._length))
        if not (self._generations or problem):
            batch_size = terms.batch_size or args.train_batch_size
            self._global_batch = terms.global_batch or terms.workers * terms.accumulation * batch_size
        plan = original(args, self._feed)
        self._steps_in_epoch = plan[5] / self._feed.per_step  # The last step may be a part of one.
        return plan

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
        if self._joining:  # Its callbacks must not begin a tracker's run of their own.
            state.is_world_process_zero = state.is_local_process_zero = False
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
        self._undo.callback(self._job.detach)
        if self._joining:
            return batches.refuse_other_data(self._saved["data"], self._state.data)
        self._state.attach(self._saved, mid_epoch=bool(self._folder and self._done and not self._finished))
        if self._folder:
            self._state.restore()
            self._restore_own(self._saved)
            if self._finished:
                self._state.refuse_if_changed(self._saved)

    def _restore_own(self, saved: dict[str, Any]) -> None:
        trainer = self._trainer
        checkpoints.find_best(trainer)
        vars(trainer).update(saved["tallies"])
        trainer._tr_loss += saved["loss"]
        for name, callback in self._exportable().items():
            for attribute, value in saved["callbacks"].get(name, {}).items():
                setattr(callback, attribute, value)

    def _exportable(self) -> dict[str, Any]:
        callbacks = self._trainer.callback_handler.callbacks
        found = [each for each in callbacks if isinstance(each, trainer_callback.ExportableState)]
        return {f"{type(each).__name__} {index}": each for index, each in enumerate(found)}

    def _run_epoch(self, original: Call, **given: Any) -> None:
        trainer, epoch, saved = self._trainer, given["epoch"], self._saved
        first, self._begun = not self._begun, True
        if first and self._joining:
            self._go_in_place()
        if epoch < self._epoch:  # A newcomer's loop begins at the first epoch.
            return
        if epoch != self._epoch:
            self._epoch, self._done = epoch, 0
        resumed, self._saved = bool(saved and self._done and not self._joining), {}
        if resumed:
            self._state.resume_epoch()
        if first and not self._joining:
            self._go_in_place()
        if saved.get("pending") is not None:
            trainer.control.should_evaluate, trainer.control.should_save = True, saved["pending"]
            context = [given[name] for name in ("model", "trial", "epoch", "ignore_keys_for_eval", "start_time")]
            if not saved.get("after_epoch"):
                self._step, self._done = self._step - 1, self._done - 1
            trainer._maybe_log_save_evaluate(trainer._tr_loss, None, *context)
            if trainer.control.should_training_stop or saved.get("after_epoch"):
                return
        random = self._state.random_state() if resumed or self._in_epoch else None
        self._whole.read_from(self._batches(epoch, random))
        place = {"steps_in_epoch": given["num_update_steps_per_epoch"], "steps_trained_in_current_epoch": self._done}
        if self._in_epoch:
            place |= {"epochs_trained": epoch, "resume_from_checkpoint": "its peers"}
        self._in_epoch = False
        with self._whole.as_one_batch():
            original(**given | place)

    def _call_event(self, original: Call, event: str, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        if event == "on_epoch_begin" and self._begun:
            self._epochs_begun += 1
            if self._joining and (self._epochs_begun < self._epoch or self._in_epoch):
                return control
        if event == "on_step_end":
            state.epoch = self._epoch + min(1, (self._done + 1) / self._steps_in_epoch)
        with self._whole.as_it_is() if self._whole.feed is not None else contextlib.nullcontext():
            call = self._survivor.call_event if self._survivor else original
            return call(event, args, state, control, **kwargs)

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
            self._collective(lambda: job.check(self._step))  # The Trainer's own checkpoint may replace a good one too.
            if control.should_evaluate and not self._stopping():
                random = self._state.random_state()
                self._owed = {"pending": control.should_save, "after_epoch": not stepped, "random": random}
        with self._whole.as_it_is():
            if self._survivor:
                self._survivor.between_steps(lambda: original(*args, **kwargs))
            else:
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
            if stepped and not self._reviewed and next(self._steps) == 2:
                self._collective(self._review)
            loss = self._whole.loss if stepped else None
            if self._survivor:
                self._survivor.live.boundary(loss, self._can_save())
            elif (job.due(self._step, loss) if stepped else job.due()) and self._can_save():
                self._save(job)

    def _collective(self, work: Callable[[], None]) -> None:
        self._survivor.live.run(work, whole=True) if self._survivor else work()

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
        if (job := self._job) and not self._finished:

            def save() -> None:
                job.check(self._step)
                self._save(job, finished=True)

            if self._survivor:
                self._survivor.live.end(save)
                self._survivor.leave()
            else:
                save()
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
        self._review(finished)
        if not self._state.saving:
            return
        progress = self._progress(finished)
        texts = {checkpoints.STATE: self._state_text()}
        self._state.save({"now": random or self._state.random_state()}, texts, **progress, **owed)

    def _state_text(self) -> str:
        return json.dumps(dataclasses.asdict(self._trainer.state)) if self._trainer.is_world_process_zero() else ""

    def _terms(self) -> dict[str, Any]:
        """Returns what a process must know of the job before it can plan the training."""
        assert self._job
        return {
            "length": self._length,
            "length_at": self._length_at,
            "generations": self._generations and self._generations.sizes,
            "output_dir": self._job.portable(self._trainer.args.output_dir),
            "always_mean": self._losses.always_mean,
        }

    def _progress(self, finished: bool = False) -> dict[str, Any]:
        """Collective."""
        trainer = self._trainer
        trainer.store_flos()
        return self._terms() | {
            "finished": finished,
            "step": self._step,
            "position": (self._epoch, self._done),
            "stopped_at": self._stopped_at,
            "loss": trainer.accelerator.reduce(trainer._tr_loss.clone(), "mean").item(),
            "tallies": {name: getattr(trainer, name) for name in _LOSS_SUMS if hasattr(trainer, name)},
            "callbacks": {name: each.state().get("attributes", {}) for name, each in self._exportable().items()},
        }

    # Recovery in place. The public methods are those of `handover.Training`.

    def _go_in_place(self) -> None:
        trainer, job = self._trainer, self._job
        if not job or self._state.followed:
            return
        if not self._joining:
            if (reason := self._obstacle(job)) is not None:
                return obstacles.decline(job, reason)
            if trainer.is_world_process_zero():
                terms = self._terms() | {"terms": self._feed.terms.model_dump(), "data": self._state.data}
                job.note(f"train-{self._number}", json.dumps(terms))
            # From now on every rank has the sums of all.
            trainer.store_flos()
            trainer._tr_loss.copy_(trainer.accelerator.reduce(trainer._tr_loss.clone(), "mean"))
        files.begin_training()
        live = InPlace.create(job, self, trainer.args.device)
        self._survivor = Survivor(trainer, job, live, self._random_now)
        self._whole.run = self._survivor.step
        self._undo.enter_context(self._framework.patched(self._survivor.patches(), trainer=trainer))
        live.enter()

    def _obstacle(self, job: restart_client.RestartClient) -> str | None:
        """Collective."""
        if (reason := obstacles.obstacle(job)) is not None:
            return reason
        if isinstance(self._feed, OwnShares):
            return "the training loader shares out its samples by itself"
        if self._generations:
            return "each worker holds a part of the completions that later steps train on"
        if len(set(job.gather(hasattr(self._feed.dataset, "__len__") and len(self._feed.dataset)))) > 1:
            return "the workers have different training data"
        return None

    def _random_now(self) -> Callable[[], None]:
        state = self._state.random_state()
        return lambda: self._state.set_random_state(state)

    @property
    def step(self) -> int:
        return self._step

    def moved(self) -> None:
        assert self._survivor and self._job
        args = self._trainer.args
        self._survivor.moved()
        if (place := (args.process_index, args.world_size)) != self._place or self._whole.is_in_step:
            self._whole.feed.move(*place)
            self._whole.read_from(self._rest_of_epoch())
        self._place = place
        if self._survivor.live.promoted and not self._job.joining:
            self._survivor.take_the_lead()

    def _rest_of_epoch(self) -> Iterator[tuple[Any, feed.Part]]:
        # The place is read once the next step asks for its batches. By then the present step may have been counted.
        yield from self._feed.epoch(self._epoch, self._done * self._feed.stride)

    def share(self) -> dict[str, Any]:
        self._reviewed = True  # A newcomer would not take part in the review after the second step.
        self._review()
        if not self._state.saving:
            raise Unshareable("Training changes a variable that a new worker could not be given")
        extra = {"trainer_state": self._state_text(), "seeded_alike": self._state.seeded_alike()}
        return self._state.collect({"now": self._state.random_state()}, **self._progress(), **extra)

    def take(self, state: dict[str, Any]) -> None:
        assert self._survivor
        trainer = self._trainer
        self._state.load(state, state["seeded_alike"])
        own = {name: getattr(trainer.state, name) for name in ("is_world_process_zero", "is_local_process_zero")}
        vars(trainer.state).update(json.loads(state["trainer_state"]) | own)
        self._restore_own(state)
        self._step, (self._epoch, self._done) = state["step"], state["position"]
        self._in_epoch = self._done > 0
        if self._survivor.live.promoted:
            self._survivor.take_the_lead()

    def save(self) -> None:
        assert self._job
        self._save(self._job)
