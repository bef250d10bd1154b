"""One call of `Trainer.fit`: it saves between steps when the driver asks, and goes on from the last save.

Lightning's own restart logic repeats or drops work, depending on the hook that saved. So saves are made only after
all of a step's or an epoch's work, and the loops are started afresh from that place.
"""

from __future__ import annotations

import inspect
import itertools
import math
import os
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from elastic_agent.integrations.lightning import exact as exact_level
from elastic_agent.integrations.lightning import folders, saves
from elastic_agent.integrations.lightning.cursor import Cursor, Position
from elastic_agent.integrations.lightning.patching import Call, Package, either, exact, submitted
from elastic_agent.protocol.errors import UsageError
from elastic_agent.training import metrics, resumable, seeds

_numbers = itertools.count()
_fit: _Fit | None = None
# The steps of all of the script's fits so far.
_step = 0


class _Fit:
    def __init__(self, trainer: Any) -> None:
        self.trainer, self.job = trainer, resumable.current()
        self._name, self._offset = f"fit-{next(_numbers)}", _step - trainer.global_step
        self.folder = self.job.newest(self._name) if self.job else None
        self.state = saves.read(self.folder) if self.folder else {}
        self.ours: dict[str, Any] = self.state.pop(saves.OURS, {})
        self._position: Position | None = None
        self._cursor: Cursor | exact_level.ExactCursor | None = None
        self._rehearsed = False
        self.total: int | None = None

    @property
    def step(self) -> int:
        return int(self._offset + self.trainer.global_step)

    def run(self, run: Call) -> None:
        global _step
        trainer, loop = self.trainer, self.trainer.fit_loop
        loop.setup_data()
        if self.ours:
            self._resume()
        elif exact() and loop.is_resuming:
            self._resume_the_scripts_checkpoint()
        if not self.job or loop._combined_loader is None:
            run()
            return
        first = _step = self.step
        total = _planned_steps(trainer)
        self.total = self._offset + total if total else None
        self.job.attach()
        if not self.ours:
            self._remark_on_unshared_data()
        run()
        if not self.ours or self.step > first:
            self._save(None)
        self.job.detach()
        folders.share_checkpoints(trainer)

    def start_epoch(self, start: Call, fetcher: Any) -> None:
        trainer, position, self._position = self.trainer, self._position, None
        self._cursor = exact_level.ExactCursor(trainer) if exact() else Cursor(trainer)
        if position is None:
            start(fetcher)
            return
        batch = self._cursor.seek(position)
        if trainer.current_epoch == 0:  # Lightning does it for later epochs.
            iter(fetcher)
        start(fetcher)
        self._cursor.catch_up(fetcher)
        fetcher.fetched = batch + len(fetcher.batches)
        trainer.fit_loop.epoch_loop.batch_progress.current.increment_by(batch)
        _steps_of_the_epoch(trainer).increment_by(position.steps)

    def end_batch(self) -> None:
        global _step
        loop = self.trainer.fit_loop.epoch_loop
        if not self.job or not self._cursor or loop._should_accumulate():
            return
        _step = self.step
        if self.trainer.is_global_zero:
            metrics.add(self.step, {}, self.total)
        if not self._rehearsed:
            self._rehearsed = True
            saves.rehearse(self._collect(self._place()))
        # After an epoch's last step, the save waits for the epoch's end, so that no epoch resumes with no batch.
        if not (loop._is_training_done or loop.done) and self.job.due():
            self._save(self._place())

    def end_epoch(self) -> None:
        if self._cursor:
            self._cursor.close()
        # The last epoch's save comes after on_train_end.
        if self.job and not _is_over(self.trainer) and self.job.due():
            self._save(None)

    def _place(self) -> Position:
        assert self._cursor
        return self._cursor.position(_steps_of_the_epoch(self.trainer).completed)

    def _collect(self, position: Position | None) -> dict[str, Any]:
        trainer = self.trainer
        ours = {
            "position": position and position.model_dump(),
            "should_stop": trainer.should_stop,
            "metrics": dict(trainer._logger_connector._callback_metrics),
            "log_versions": folders.log_versions(trainer),
        }
        return saves.collect(trainer, ours)

    def _save(self, position: Position | None) -> None:
        assert self.job
        state = self._collect(position)
        with self.job.save(self._name, self.step) as folder:
            if self.trainer.is_global_zero:
                for logger in self.trainer.loggers:
                    logger.save()
                saves.write(state, folder)

    def _resume(self) -> None:
        trainer, ours = self.trainer, self.ours
        self._position = ours["position"] and Position.model_validate(ours["position"])
        if self._position and (self._position.plan is not None) != exact():
            raise UsageError(
                "The job cannot go on with its epoch, because elastic_agent.exact() was added or removed. "
                "Undo that, or use a new --name."
            )
        trainer.should_stop = ours["should_stop"]
        device = trainer.strategy.root_device
        trainer._logger_connector._callback_metrics = {name: at.to(device) for name, at in ours["metrics"].items()}
        # Or each generation would draw the first one's random numbers again.
        seeds.seed_all(seeds.derive(torch.initial_seed(), self.step, trainer.global_rank), device)
        self._start_afresh()

    def _resume_the_scripts_checkpoint(self) -> None:
        """Its batch numbers may be another world size's, but its steps hold."""
        loop = self.trainer.fit_loop
        epochs = loop.epoch_progress
        if epochs.current.started > epochs.current.processed and not loop.epoch_loop.batch_progress.is_last_batch:
            self._position = Position(steps=_steps_of_the_epoch(self.trainer).completed)
        else:
            for progress in (epochs.current, epochs.total):
                progress.completed = progress.started
        loop.epoch_loop._batches_that_stepped = self.trainer.global_step
        self._start_afresh()

    def _start_afresh(self) -> None:
        loop = self.trainer.fit_loop
        for progress in (loop.epoch_progress.current, loop.epoch_progress.total):
            progress.reset_on_restart()
        for each in (loop, loop.epoch_loop, loop.epoch_loop.val_loop):
            each.on_iteration_done()
        if exact():
            # Validation that spans epochs goes by this count.
            batches = loop.epoch_loop.batch_progress.total
            batches.reset()
            batches.increment_by(self.trainer.global_step * self.trainer.accumulate_grad_batches)

    def _remark_on_unshared_data(self) -> None:
        trainer, loaders = self.trainer, self.trainer.fit_loop._combined_loader
        if self.job and trainer.is_global_zero and not exact() and any(map(_unsplit, loaders.flattened)):
            self.job.remark(
                "Lightning does not split this training loader among the workers. "
                "Unless it picks its samples by rank, every worker trains on the same ones."
            )


def _unsplit(loader: Any) -> bool:
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return True
    return not isinstance(getattr(loader.batch_sampler, "sampler", loader.sampler), DistributedSampler)


def _steps_of_the_epoch(trainer: Any) -> Any:
    return trainer.fit_loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step.current


def _planned_steps(trainer: Any) -> int | None:
    steps = trainer.estimated_stepping_batches
    return steps if 0 < steps < math.inf and trainer.lightning_module.automatic_optimization else None


def _is_over(trainer: Any) -> bool:
    """As the fit loop's `done`, which prints."""
    stopped = trainer.should_stop and trainer.fit_loop._can_stop_early
    return bool(
        stopped or 0 <= trainer.max_steps <= trainer.global_step or 0 <= trainer.max_epochs <= trainer.current_epoch
    )


def _check(package: Package, trainer: Any, model: Any) -> None:
    for finder in ("LearningRateFinder", "BatchSizeFinder"):
        if any(isinstance(callback, package.get(f"callbacks:{finder}")) for callback in trainer.callbacks):
            raise UsageError(
                f"Lightning's {finder} could find another value after each resize. "
                "Run the Tuner by itself, and put its result in the script."
            )
    if "dataloader_iter" in inspect.signature(model.training_step).parameters:
        raise UsageError("A training_step that takes dataloader_iter cannot be resumed. Have it take a batch.")
    if exact():
        exact_level.check_strategy(package, trainer.strategy)


def adapt(package: Package) -> None:
    def fitting() -> bool:
        return _fit is not None

    @package.around("trainer:Trainer.fit", either)
    def check_first(fit: Call, trainer: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        _check(package, trainer, model)
        fit(model, *args, **kwargs)

    @package.around("trainer:Trainer._run", either)
    def run(run: Call, trainer: Any, model: Any, ckpt_path: Any = None, **options: Any) -> Any:
        global _fit
        if trainer.state.fn != "fit":
            return run(model, ckpt_path, **options)
        if _fit:
            raise UsageError("A Trainer.fit() inside another cannot be resumed. Call them one after the other.")
        fit = _fit = _Fit(trainer)
        sanity_steps = trainer.num_sanity_val_steps
        try:
            if fit.job:
                folders.keep_logs(trainer, fit.ours.get("log_versions"))
            if fit.folder:
                ckpt_path, trainer.num_sanity_val_steps = str(fit.folder / saves.FILE), 0
            return run(model, ckpt_path, **options)
        finally:
            _fit, trainer.num_sanity_val_steps = None, sanity_steps

    @package.around("trainer.connectors.checkpoint_connector:_CheckpointConnector.resume_start", fitting)
    def restore(resume_start: Call, connector: Any, *args: Any, **kwargs: Any) -> None:
        """Past the script's CheckpointIO and `weights_only`, which are for its own files."""
        if _fit and _fit.state:
            connector._ckpt_path, connector._loaded_checkpoint, _fit.state = args[0], _fit.state, {}
        else:
            resume_start(*args, **kwargs)

    @package.around("loops:_FitLoop.run", fitting)
    def train(run: Call, loop: Any) -> None:
        assert _fit
        if exact():
            exact_level.check(package, loop.trainer)
        _fit.run(run)

    @package.around("loops:_TrainingEpochLoop.on_run_start", fitting)
    def start_epoch(start: Call, loop: Any, fetcher: Any) -> None:
        assert _fit
        _fit.start_epoch(start, fetcher)

    @package.around("loops:_TrainingEpochLoop.on_advance_end", fitting)
    def end_batch(end: Call, loop: Any, fetcher: Any) -> None:
        assert _fit
        end(fetcher)
        _fit.end_batch()

    @package.around("loops:_FitLoop.on_advance_end", fitting)
    def end_epoch(end: Call, loop: Any) -> None:
        assert _fit
        end()
        _fit.end_epoch()

    @package.around("trainer:Trainer.estimated_stepping_batches", submitted)
    def remark_on_the_estimate(estimate: Call, trainer: Any) -> Any:
        fit = _fit
        by_the_script = fit and not fit.ours and fit.total is None and not trainer.optimizers
        if fit and fit.job and by_the_script and trainer.is_global_zero and trainer.max_steps < 0 and not exact():
            fit.job.remark(
                "The script plans by estimated_stepping_batches, and a resize changes the steps in an epoch: its "
                "schedule will end early or late. Call elastic_agent.exact(global_batch=...), or set max_steps."
            )
        return estimate()

    @package.around("trainer.connectors.logger_connector:_LoggerConnector.log_metrics", submitted)
    def stream(log: Call, connector: Any, values: dict[str, Any], step: int | None = None) -> None:
        # Lightning gives a step only with the values of single evaluation batches.
        if values and step is None and os.environ["RANK"] == "0":
            numbers = metrics.as_numbers({name: values[name] for name in values if name != "step"}, "self.log()")
            metrics.add(_fit.step if _fit else _step, numbers, _fit.total if _fit else None)
        log(values, step)

    # Lightning answers SIGTERM with collectives inside the handler, which hang or cross the step's, and then exits
    # as if it had finished. A notice needs no signal here, so SIGTERM keeps the meaning that the script gave it.
    for path in (
        "trainer.connectors.signal_connector:_SignalConnector.register_signal_handlers",
        "loops:_TrainingEpochLoop._broadcast_sigterm_tensor",
    ):
        package.around(path, submitted)(lambda *_: None)
