"""The adapter for the Trainer of Hugging Face Transformers, with the patches that it applies at import."""

from __future__ import annotations

import inspect
import os
from typing import Any

from elastic_agent.comm import nccl
from elastic_agent.integrations.accelerate import script, topology
from elastic_agent.integrations.huggingface import checkpoints, trl
from elastic_agent.integrations.patching import Call, Framework, Patches
from elastic_agent.recovery import restart_client

TRANSFORMERS = Framework("transformers", supported="transformers>=5.3,<6")
_REFUSED = {
    "deepspeed": topology.INSTEAD_OF_SHARDING,
    "fsdp": topology.INSTEAD_OF_SHARDING,
    "auto_find_batch_size": "Remove it from the TrainingArguments.",
}


def _create(original: Call, trainer: Any, *args: Any, **kwargs: Any) -> None:
    given = inspect.signature(original).bind(trainer, *args, **kwargs).arguments.get("args")
    for name, instead in _REFUSED.items() if topology.active() else ():
        if getattr(given, name, None):
            raise topology.unresumable(f"A Trainer with {name}", instead)
    original(trainer, *args, **kwargs)
    script.leave_alone(trainer.accelerator)
    if job := restart_client.current():
        job.keep(trainer.args.output_dir)
        os.makedirs(trainer.args.output_dir, exist_ok=True)
        trl.precompute_on_each_node(trainer.__class__)


def _train(original: Call, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    if not topology.active():
        return original(trainer, *args, **kwargs)
    # Imported here, since this module is loaded while Transformers is still importing its own.
    from elastic_agent.integrations.huggingface.training import TrainerRun

    given = inspect.signature(original).bind(trainer, *args, **kwargs).arguments
    if given.get("trial") is not None:
        raise topology.unresumable("hyperparameter_search()", "Run each trial as a job of its own.")
    training = TrainerRun(trainer, TRANSFORMERS)
    with (
        TRANSFORMERS.patched(training.patches(), trainer=trainer),
        training.running(given.get("resume_from_checkpoint")) as checkpoint,
    ):
        return original(trainer, checkpoint, ignore_keys_for_eval=given.get("ignore_keys_for_eval"))


def _log(original: Call, trainer: Any, logs: dict[str, Any], *args: Any, **kwargs: Any) -> None:
    original(trainer, logs, *args, **kwargs)
    if trainer.is_world_process_zero():
        script.report(trainer.state.global_step, logs, trainer.state.max_steps or None)


# The rest is patched for the length of train(): see `TrainerRun.patches`.
_AT_IMPORT: dict[str, Patches] = {
    "transformers.trainer_utils": {".trainer_utils:get_last_checkpoint": checkpoints.get_last},
    "transformers.trainer": {
        ".trainer:Trainer.__init__": _create,
        ".trainer:Trainer.train": _train,
        ".trainer:Trainer.log": _log,
    },
}


def adapt(module: Any) -> None:
    TRANSFORMERS.install(_AT_IMPORT[module.__name__])
    if restart_client.current():
        nccl.connect_at_creation()
