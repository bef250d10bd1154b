"""Adds what TRL's trainers need to the Trainer's adapter, without importing TRL."""

from __future__ import annotations

import contextlib
import functools
from pathlib import Path
from typing import Any

import torch

from elastic_agent.integrations.patching import Call, Framework, changed
from elastic_agent.recovery import restart_client

_TRL = Framework("trl", supported="trl>=1.0,<2")
_kept = contextlib.ExitStack()
# These attributes of a trainer are caches, which it fills again after a restart.
CACHES = ("_buffered_inputs", "_step", "_last_loaded_step", "_logs")


class CompletionGroups:
    """GRPO and RLOO score each prompt's completions against each other, in a batch that spans all ranks.

    That batch and a step's batch keep the first generation's sizes, so only a world size that divides both will do.
    """

    def __init__(self, trainer: Any, saved: dict[str, Any] | None) -> None:
        self._trainer, args = trainer, trainer.args
        self._round = args.per_device_train_batch_size * args.world_size
        self.sizes = saved or {
            "generation": args.generation_batch_size,
            "step": self._round * args.gradient_accumulation_steps,
            "world_sizes": [size for size in range(1, args.generation_batch_size + 1) if self._suits(size)],
        }

    @classmethod
    def of(cls, trainer: Any, saved: dict[str, Any]) -> CompletionGroups | None:
        if not (hasattr(trainer, "_buffered_inputs") and getattr(trainer.args, "steps_per_generation", None)):
            return None
        job, terms = restart_client.current(), saved.get("terms")
        if job and terms and not saved.get("generations") and terms["workers"] != trainer.args.world_size:
            job.only_at([terms["workers"]], "the last release saved no generation batch")
        return cls(trainer, saved.get("generations"))

    def _suits(self, size: int) -> bool:
        """The script's own configuration must be valid at this world size too, since TRL checks it before we can."""
        args, group = self._trainer.args, getattr(self._trainer.args, "num_generations", 1)
        evaluated = args.per_device_eval_batch_size * size % (getattr(args, "num_generations_eval", None) or group)
        return size == args.world_size or not (
            args.world_size * args.steps_per_generation % size
            or args.world_size * args.gradient_accumulation_steps % size
            or args.per_device_train_batch_size * args.steps_per_generation * size % group
            or (evaluated and args.eval_strategy != "no")
        )

    def held(self) -> contextlib.AbstractContextManager[None]:
        """Gives the trainer the arguments that make up the first generation's batches at this world size."""
        generation, step = self.sizes["generation"], self.sizes["step"]
        if job := restart_client.current():
            fits = not (generation % self._round or step % self._round)
            sizes = [size for size in self.sizes["world_sizes"] if fits or size != self._trainer.args.world_size]
            job.only_at(sizes, f"each prompt's completions must stay together in a batch of {generation}")
        # With no buffer, the trainer would work out its place in a generation from this world size's accumulation.
        self._trainer._buffered_inputs, self._trainer._step = [], 0
        return changed(
            self._trainer.args,
            generation_batch_size=generation,
            steps_per_generation=generation // self._round,
            gradient_accumulation_steps=step // self._round,
        )

    def with_own_terms(self, saved: dict[str, Any], loader: Any) -> dict[str, Any]:
        """Replaces the saved terms, since `held` has already given the trainer's loader the right batches."""
        args = self._trainer.args
        own = {"workers": args.world_size, "accumulation": args.gradient_accumulation_steps, "order": None}
        return saved and saved | {"terms": saved["terms"] | own | {"batch_size": loader.batch_size}}

    def used_up(self) -> bool:
        """Returns whether no completions wait for a later step. They are not saved, so a checkpoint needs this."""
        trainer = self._trainer
        return not trainer._step % (trainer.args.steps_per_generation * getattr(trainer, "num_iterations", 1))


@functools.cache
def precompute_on_each_node(kind: type) -> None:
    """DPO and KTO write their reference log-probabilities to rank 0's disk, and read them on every rank."""
    if hasattr(kind, "_precompute_ref_logps"):
        _kept.enter_context(_TRL.patched({"kind:_precompute_ref_logps": _precompute}, kind=kind))


def _precompute(original: Call, trainer: Any, dataset: Any, *args: Any, **kwargs: Any) -> Any:
    accelerator = trainer.accelerator

    def agreed_path(original: Call, *args: Any) -> Any:
        """Drops the cache unless every rank has it, since computing its contents is collective."""
        path = original(*args)
        if accelerator.reduce(torch.tensor(int(not Path(path).exists()), device=accelerator.device), "sum"):
            Path(path).unlink(missing_ok=True)
        accelerator.wait_for_everyone()
        return path

    if accelerator.num_processes == 1 or not hasattr(dataset, "_get_cache_file_path"):
        return original(trainer, dataset, *args, **kwargs)
    patches = {"data:_get_cache_file_path": agreed_path, "accelerator:is_main_process": lambda *_: True}
    with _TRL.patched(patches, data=type(dataset), accelerator=type(accelerator)):
        return original(trainer, dataset, *args, **kwargs)
