"""Hands each `Trainer.fit` to a `Fit`, at the points where it has work to do."""

from __future__ import annotations

import inspect
import os
from typing import Any

from elastic_agent.integrations.lightning import exact as exact_level
from elastic_agent.integrations.lightning import folders, saves
from elastic_agent.integrations.lightning.fit import Fit, last_step
from elastic_agent.integrations.lightning.patching import Call, Package, either, exact, submitted
from elastic_agent.protocol.errors import UsageError
from elastic_agent.training import metrics

_fit: Fit | None = None


def fitting() -> bool:
    return _fit is not None


def resumed() -> bool:
    return _fit is not None and bool(_fit.ours)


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
        fit = _fit = Fit(trainer)
        sanity_steps = trainer.num_sanity_val_steps
        try:
            if fit.job:
                folders.keep_logs(trainer, fit.ours.get("logs"))
            if fit.folder:
                ckpt_path, trainer.num_sanity_val_steps = str(fit.folder / saves.FILE), 0
            return run(model, ckpt_path, **options)
        finally:
            _fit, trainer.num_sanity_val_steps = None, sanity_steps

    @package.around("trainer.connectors.checkpoint_connector:_CheckpointConnector.resume_start", fitting)
    def restore(resume_start: Call, connector: Any, *args: Any, **kwargs: Any) -> None:
        """Past the script's CheckpointIO and `weights_only`, which are for its own files."""
        if _fit and _fit.state:
            folders.reuse_checkpoint_folders(connector.trainer, _fit.state["callbacks"])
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
                "schedule may end early or late. Call elastic_agent.exact(global_batch=...), or set max_steps."
            )
        return estimate()

    @package.around("trainer.connectors.logger_connector:_LoggerConnector.log_metrics", submitted)
    def stream(log: Call, connector: Any, values: dict[str, Any], step: int | None = None) -> None:
        # Lightning gives a step only with the values of single evaluation batches.
        if values and step is None and os.environ["RANK"] == "0":
            numbers = metrics.as_numbers({name: values[name] for name in values if name != "step"}, "self.log()")
            metrics.add(_fit.step if _fit else last_step(), numbers, _fit.total if _fit else None)
        log(values, step)

    # Lightning answers SIGTERM with collectives inside the handler, which hang or cross the step's, and then exits
    # as if it had finished. A notice needs no signal here, so SIGTERM keeps the meaning that the script gave it.
    for path in (
        "trainer.connectors.signal_connector:_SignalConnector.register_signal_handlers",
        "loops:_TrainingEpochLoop._broadcast_sigterm_tensor",
    ):
        package.around(path, submitted)(lambda *_: None)
