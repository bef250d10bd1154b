"""The adapter for PyTorch Lightning, under either of its package names.

A strategy and a cluster environment do what they can. This file lists everything that is patched besides.
"""

from __future__ import annotations

import contextlib
import functools
from types import ModuleType
from typing import Any

from elastic_agent.comm import nccl
from elastic_agent.data import seeds
from elastic_agent.integrations import batches
from elastic_agent.integrations.lightning import evaluation, fit, folders, monitors, strategy, topology, validation
from elastic_agent.integrations.patching import Call, Framework, Patches
from elastic_agent.protocol.errors import UsageError
from elastic_agent.recovery import restart_client

_VERSIONS = ">=2.5,<2.7"
_running: list[Any] = []


def adapt(module: ModuleType) -> None:
    """Patches only the entry points, and what a script may use before it calls its Trainer."""
    name = module.__name__
    if job := restart_client.current():
        # A script with no seed would otherwise split its data differently on each worker, and again after each restart.
        seeds.seed_unless_seeded(seeds.derive(job.job_name))
        nccl.connect_at_creation()
    united = name == "lightning.pytorch"
    supported = ("lightning" if united else "pytorch-lightning") + _VERSIONS
    package, fabric = (
        Framework(each, supported) for each in (name, "lightning.fabric" if united else "lightning_fabric")
    )
    if name != "pytorch_lightning":
        fabric.install({".fabric:Fabric.__init__": functools.partial(topology.create_fabric, fabric)})
    if name != "lightning_fabric":
        package.install(
            {
                ":Trainer.__init__": functools.partial(topology.create, package, fabric),
                ":Trainer._run": functools.partial(_run, package, fabric),
                ".loggers:CSVLogger._get_next_version": folders.same_version,
                ".loggers:TensorBoardLogger._get_next_version": folders.same_version,
                ".loggers.csv_logs:ExperimentWriter._check_log_dir_exists": folders.spare_earlier_rows,
            }
        )
        evaluation.adapt_torchmetrics()


def _patches(package: Framework, fabric: Framework, fitting: fit.Fit | None) -> Patches:
    """Lists the patches for one fit or evaluation. They change classes, so that a Trainer can still be pickled."""
    connectors, epoch = ".trainer.connectors", ".loops:_TrainingEpochLoop"
    patches: dict[str, Call | None] = {
        f"{connectors}.data_connector:_DataConnector._prepare_dataloader": functools.partial(topology.split, fabric),
        f"{connectors}.logger_connector:_LoggerConnector.log_metrics": fit.stream_metrics,
        f"{connectors}.logger_connector.result:_ResultCollection.log": functools.partial(_log, fitting),
        ".loops:_EvaluationLoop._evaluation_step": evaluation.in_a_step,
        ".loops:_EvaluationLoop.on_run_end": evaluation.at_the_end,
    }
    if restart_client.current():
        # Lightning answers SIGTERM with collectives inside the handler, which hang or cross the step's, and then exits
        # as if it had finished. A notice needs no signal here, so SIGTERM keeps the meaning that the script gave it.
        patches[f"{connectors}.signal_connector:_SignalConnector.register_signal_handlers"] = lambda *_: None
        if hasattr(package.get(epoch), "_broadcast_sigterm_tensor"):
            patches[f"{epoch}._broadcast_sigterm_tensor"] = lambda *_: None
    if fitting:
        # No callback runs at a point where all of a step's or an epoch's work is done.
        patches |= {
            ".loops:_FitLoop.run": fitting.run,
            ".loops:_FitLoop.setup_data": fitting.state.set_up_data,
            ".loops:_FitLoop.on_advance_end": fitting.end_epoch,
            ".loops:_FitLoop.on_iteration_done": None,
            ".loops:_EvaluationLoop.reset": functools.partial(validation.count_batches, package),
            f"{epoch}.on_run_start": fitting.start_epoch,
            f"{epoch}.on_advance_end": fitting.end_batch,
            f"{epoch}._get_monitor_value": monitors.agree_on_a_plateau,
            f"{epoch}._should_check_val_fx": topology.agree_to_validate,
            f"{connectors}.checkpoint_connector:_CheckpointConnector.restore_training_state": (
                fitting.state.restore_training_state
            ),
            ".loops.fetchers:_DataFetcher.setup": fitting.set_up_fetcher,
            f"{fabric.package}.utilities.distributed:DistributedSamplerWrapper.__iter__": topology.draw_by_the_epoch,
            "torch.distributed:all_gather": fitting.note_gathering,
            "torch.distributed:all_gather_into_tensor": fitting.note_gathering,
        }
    return patches


def _log(fitting: fit.Fit | None, log: Call, results: Any, hook: str, name: str, *args: Any, **options: Any) -> None:
    if evaluation.sees_all_samples():
        evaluation.sum_alone(options)
    elif fitting and options.get("on_epoch") and name in monitors.followed(fitting.trainer):
        # Otherwise each rank would compare the value of its samples with the best one of those it had before a resize.
        options["sync_dist"] = True
    log(results, hook, name, *args, **options)


def _run(package: Framework, fabric: Framework, run: Call, trainer: Any, model: Any, *args: Any, **options: Any) -> Any:
    """Wraps `Trainer._run`, through which `fit`, `validate`, `test` and `predict` all pass."""
    if not (restart_client.current() or batches.wanted):
        return run(trainer, model, *args, **options)
    fits = trainer.state.fn == "fit"
    if fits and _running:
        raise UsageError("A Trainer.fit() inside another run cannot be resumed. Call them one after the other.")
    with contextlib.ExitStack() as stack:
        stack.enter_context(topology.alone_if_untrained(package, trainer))
        strategy.extend(trainer.strategy)
        fitting = stack.enter_context(fit.Fit(package, trainer, model).running()) if fits else None
        if not _running:
            evaluation.TORCHMETRICS.check()
            stack.enter_context(package.patched(_patches(package, fabric, fitting)))
        _running.append(trainer)
        stack.callback(_running.pop)
        if fitting and (fitting.file or fitting.joins):
            options["ckpt_path"] = fitting.file
        return run(trainer, model, *args, **options)
