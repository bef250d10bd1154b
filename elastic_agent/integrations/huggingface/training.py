"""Follows one call of `Trainer.train()` through its epochs, as a callback and with patches where no event serves."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
from collections.abc import Callable, Iterator
from typing import Any

from transformers import TrainerCallback

from elastic_agent.integrations import batches
from elastic_agent.integrations.accelerate import feed, seeding, topology
from elastic_agent.integrations.huggingface import callbacks, checkpoints, surviving
from elastic_agent.integrations.huggingface.plan import Plan
from elastic_agent.integrations.huggingface.run_state import Position, RunState
from elastic_agent.integrations.huggingface.steps import WholeSteps
from elastic_agent.integrations.in_place import obstacles
from elastic_agent.integrations.patching import Call, Framework, Patches, changed
from elastic_agent.protocol.errors import UsageError
from elastic_agent.recovery import metrics, restart_client

_numbers = itertools.count()


class TrainerRun(TrainerCallback):  # type: ignore[misc]
    def __init__(self, trainer: Any, framework: Framework) -> None:
        self._trainer, job = trainer, restart_client.current()
        self._job, self._framework = job, framework
        self._number = next(_numbers)
        self._name = name = f"train-{self._number}"
        self._folder, self._saved = (job.newest(name), job.load(name)) if job else (None, {})
        self._joining = bool(job and job.joining)
        if job and self._joining:
            if not (terms := job.noted(name)):
                raise UsageError("its peers are in another training")
            self._saved = json.loads(terms) | {"submission": (job.spec.revision, job.spec.args)}
        self._undo = contextlib.ExitStack()
        self._plan, self._at = Plan(trainer, self._saved, self._undo), Position()
        self._whole = WholeSteps(trainer, self._plan)
        self._survivor: surviving.Survivor | None = None
        self._finished, self._steps = False, itertools.count(1)
        self._begun, self._epochs_begun = False, 0
        self._in_epoch = False  # A newcomer has joined in mid-epoch, after its peers' `on_epoch_begin`.
        self._owed: dict[str, Any] | None = None  # What a checkpoint made during this evaluation must record about it.

    def patches(self) -> Patches:
        losses = self._plan.losses
        patches: dict[str, Call | None] = {
            **self._plan.patches(),
            "trainer:_init_training_state": self._init_training_state,
            "trainer:_run_epoch": self._run_epoch,
            **self._whole.patches(),
            "trainer:callback_handler.call_event": self._call_event,
            "trainer:_get_num_items_in_batch": losses.count_items,
            ".trainer:Trainer.compute_loss": losses.compute_loss,
            "trainer:accelerator.backward": losses.backward,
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
            self._plan.hold_completions()
            if self._job and self._saved:
                # A script may name its folder after the time of day, and the best checkpoint is in the first one.
                self._job.keep(first := self._job.working_dir / self._saved["output_dir"])
                if os.path.abspath(first) != os.path.abspath(trainer.args.output_dir):
                    os.makedirs(first, exist_ok=True)
                    enter(changed(trainer.args, output_dir=os.path.relpath(first)))
                unwanted = ("eval_on_start", "ignore_data_skip", "restore_callback_states_from_checkpoint")
                enter(changed(trainer.args, **dict.fromkeys(unwanted, False)))
            yield str(self._folder) if self._folder else checkpoints.choose(trainer, asked)

    # The start.

    def _init_training_state(self, original: Call, *args: Any, **kwargs: Any) -> tuple[int, int]:
        epoch, micro_batches = original(*args, **kwargs)
        state, saved, at, per_step = self._trainer.state, self._saved, self._at, self._plan.feed.per_step
        at.step, at.epoch, at.done = state.global_step, epoch, micro_batches // per_step
        if self._joining:  # Its callbacks must not begin a tracker's run of their own.
            state.is_world_process_zero = state.is_local_process_zero = False
        if self._folder:
            state.compute_steps(self._trainer.args, state.max_steps)
            at.epoch, at.done = saved.get("stopped_at") or (at.epoch, at.done)
            if not saved["finished"]:
                at.epoch, at.done = saved["position"]
            # A finished training goes on if it only ran out of steps, and no later training has built on its result.
            before = json.loads((self._folder / checkpoints.STATE).read_text())["max_steps"]
            goes_on = at.step >= before and not (self._job and self._job.newest(f"train-{self._number + 1}"))
            self._finished = at.step >= state.max_steps or (saved["finished"] and not goes_on)
        return (state.num_train_epochs, 0) if self._finished else (at.epoch, at.done * per_step)

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        """Runs after the other callbacks, so they have made their copies from the model's first weights."""
        trainer = self._trainer
        topology.check_replicas(trainer.accelerator, [trainer.model], [trainer.optimizer])
        topology.check_reduces(trainer.model_wrapped)
        if not self._job:
            return
        self._state = RunState(self._job, self._number, trainer, callbacks.of_script(trainer), self._plan, self._at)
        self._undo.callback(self._job.detach)
        if self._joining:
            if self._saved["callback_kinds"] != callbacks.kinds(trainer):
                raise UsageError("its Trainer has other callbacks than its peers'")
            return batches.refuse_other_data(self._saved["data"], self._state.data)
        self._state.attach(self._saved, mid_epoch=bool(self._folder and self._at.done and not self._finished))
        if self._folder:
            self._state.restore()
            self._state.restore_trainer(self._saved)
            if self._finished:
                self._state.refuse_if_changed(self._saved)

    def _go_in_place(self) -> None:
        trainer, job = self._trainer, self._job
        if not job or self._state.followed:
            return
        if not self._joining:
            if (reason := surviving.obstacle(job, trainer, self._plan)) is not None:
                return obstacles.decline(job, reason)
            if trainer.is_world_process_zero():
                checked = {"data": self._state.data, "callback_kinds": callbacks.kinds(trainer)}
                job.note(self._name, json.dumps(self._plan.for_newcomers() | checked))
        self._survivor = surviving.Survivor(trainer, job, self._state, self._whole)
        self._undo.enter_context(self._framework.patched(self._survivor.redo.patches(), trainer=trainer))
        self._survivor.live.enter()
        self._in_epoch = self._joining and self._at.done > 0

    # An epoch.

    def _run_epoch(self, original: Call, **given: Any) -> None:
        trainer, epoch, saved, at = self._trainer, given["epoch"], self._saved, self._at
        first, self._begun = not self._begun, True
        if first and self._joining:
            self._go_in_place()
        if epoch < at.epoch:  # A newcomer's loop begins at the first epoch.
            return
        if epoch != at.epoch:
            at.epoch, at.done = epoch, 0
        resumed, self._saved = bool(saved and at.done and not self._joining), {}
        if resumed:
            self._state.resume_epoch()
        if first and not self._joining:
            self._go_in_place()
        if saved.get("pending") is not None:
            trainer.control.should_evaluate, trainer.control.should_save = True, saved["pending"]
            context = [given[name] for name in ("model", "trial", "epoch", "ignore_keys_for_eval", "start_time")]
            if not saved.get("after_epoch"):
                at.step, at.done = at.step - 1, at.done - 1
            trainer._maybe_log_save_evaluate(trainer._tr_loss, None, *context)
            if trainer.control.should_training_stop or saved.get("after_epoch"):
                return
        random = self._state.random_state() if resumed or self._in_epoch else None
        self._whole.read_from(self._batches(epoch, random))
        place = {"steps_in_epoch": given["num_update_steps_per_epoch"], "steps_trained_in_current_epoch": at.done}
        if self._in_epoch:
            place |= {"epochs_trained": epoch, "resume_from_checkpoint": "its peers"}
        self._in_epoch = False
        with self._whole.as_one_batch():
            original(**given | place)

    def _call_event(self, original: Call, event: str, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        if event == "on_epoch_begin" and self._begun:
            self._epochs_begun += 1
            if self._joining and (self._epochs_begun < self._at.epoch or self._in_epoch):
                return control
        if event == "on_step_end":
            state.epoch = self._at.epoch + min(1, (self._at.done + 1) / self._plan.steps_in_epoch)
        with self._whole.as_it_is() if self._plan.feed is not None else contextlib.nullcontext():
            call = self._survivor.callbacks.call_event if self._survivor else original
            return call(event, args, state, control, **kwargs)

    def _batches(self, epoch: int, random: dict[str, Any] | None) -> Iterator[tuple[Any, feed.Part]]:
        # The Trainer has just opened its own loader, which draws a number at once unless it is a prepared one.
        source, done = self._plan.feed, self._at.done
        if random:
            self._state.set_random_state(random)
        elif not done and source.loader is not self._trainer.callback_handler.train_dataloader:
            seeding.draw_as_a_loader_does()
        yield from source.epoch(epoch, done * source.stride)

    # Between steps.

    def _after_step_or_epoch(self, original: Call, *args: Any, **kwargs: Any) -> None:
        trainer, job, at = self._trainer, self._job, self._at
        control, stepped = trainer.control, trainer.state.global_step > at.step
        at.step, at.done = trainer.state.global_step, at.done + stepped
        if job and (control.should_save or control.should_evaluate):
            self._collective(lambda: job.check(at.step))  # The Trainer's own checkpoint may replace a good one too.
            if control.should_evaluate and not self._stopping():
                random = self._state.random_state()
                self._owed = {"pending": control.should_save, "after_epoch": not stepped, "random": random}
        with self._whole.as_it_is():
            if self._survivor:
                self._survivor.redo.between_steps(lambda: original(*args, **kwargs))
            else:
                original(*args, **kwargs)
        self._owed = None
        if stepped and trainer.is_world_process_zero():
            metrics.add(at.step, {}, trainer.state.max_steps)
        if stepped and trainer.control.should_training_stop:
            at.stopped_at = at.epoch, at.done
        if not stepped:
            at.epoch, at.done = at.epoch + 1, 0
        if job and stepped:
            job.reach(at.step)
        # A stop is not saved, since the checkpoint at the end of the epoch or of the training follows at once.
        if job and not (self._stopping() if stepped else trainer.control.should_training_stop):
            if stepped and not self._state.reviewed and next(self._steps) == 2:
                self._collective(self._state.review)
            loss = self._whole.loss if stepped else None
            if self._survivor:
                self._survivor.live.boundary(loss, self._can_save())
            elif (job.due(at.step, loss) if stepped else job.due()) and self._can_save():
                self._state.checkpoint()

    def _collective(self, work: Callable[[], None]) -> None:
        self._survivor.live.run(work, whole=True) if self._survivor else work()

    def _stopping(self) -> bool:
        return bool(self._trainer.control.should_training_stop or self._trainer.control.should_epoch_stop)

    def _can_save(self) -> bool:
        return self._state.saving and (not self._plan.generations or self._plan.generations.used_up())

    def on_prediction_step(self, *_: Any, **__: Any) -> None:
        """Saves during an evaluation, since a notice cannot wait for it. The evaluation is redone after the restart."""
        if self._job and self._owed and self._trainer.control.should_evaluate and self._can_save() and self._job.due():
            self._state.checkpoint(**self._owed)

    # The end.

    def _load_best_model(self, original: Call) -> None:
        if self._trainer.is_world_process_zero():
            original()

    def _finalize_training(self, original: Call, *args: Any, **kwargs: Any) -> Any:
        if (job := self._job) and not self._finished:

            def save() -> None:
                job.check(self._at.step)
                self._state.checkpoint(finished=True)

            self._survivor.end(save) if self._survivor else save()
        output = original(*args, **kwargs)
        if self._trainer.args.load_best_model_at_end:
            checkpoints.share_weights(self._trainer)
        return output
