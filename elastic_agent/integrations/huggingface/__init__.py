"""The Trainer of Hugging Face Transformers; see docs/huggingface.md."""

from __future__ import annotations

import inspect
import os
from typing import Any

from elastic_agent.integrations.accelerate import script, topology
from elastic_agent.integrations.accelerate.wrapping import Method, around
from elastic_agent.integrations.huggingface import checkpoints
from elastic_agent.integrations.huggingface.training import Training
from elastic_agent.training import resumable


def adapt(module: Any) -> None:
    if module.__name__ == "transformers.trainer_utils":
        around(module, "get_last_checkpoint", checkpoints.get_last)
        return
    around(module.Trainer, "create_accelerator_and_postprocess", _create_accelerator)
    around(module.Trainer, "train", _train)
    around(module.Trainer, "log", _log)


def _create_accelerator(original: Method, trainer: Any) -> None:
    args = trainer.args
    if topology.active():
        for name in ("deepspeed", "fsdp", "auto_find_batch_size"):
            if getattr(args, name):
                raise topology.unresumable(f"A Trainer with {name}", "Remove it from the TrainingArguments.")
    original(trainer)
    script.leave_alone(trainer.accelerator)
    # No sooner, so that a script which first looks into the folder finds it as the first generation did.
    if job := resumable.current():
        job.keep(args.output_dir)
        os.makedirs(args.output_dir, exist_ok=True)


def _train(original: Method, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    if not topology.active():
        return original(trainer, *args, **kwargs)
    given = inspect.signature(original).bind(trainer, *args, **kwargs).arguments
    if given.get("trial") is not None:
        raise topology.unresumable("hyperparameter_search()", "Run each trial as a job of its own.")
    with Training(trainer).running(given.get("resume_from_checkpoint")) as checkpoint:
        return original(trainer, checkpoint, ignore_keys_for_eval=given.get("ignore_keys_for_eval"))


def _log(original: Method, trainer: Any, logs: dict[str, Any], *args: Any, **kwargs: Any) -> None:
    original(trainer, logs, *args, **kwargs)
    if trainer.is_world_process_zero():
        script.report(trainer.state.global_step, logs, trainer.state.max_steps or None)
