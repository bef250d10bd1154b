"""Makes Accelerate form one process group with a whole model in each process, and refuses other set-ups."""

from __future__ import annotations

import inspect
import os
from typing import Any
from weakref import WeakSet

import torch
from torch import nn

from elastic_agent.integrations import batches
from elastic_agent.integrations.patching import Call, Framework
from elastic_agent.protocol.errors import SEPARATE_COPIES, UsageError
from elastic_agent.recovery import restart_client
from elastic_agent.training import variables

ACCELERATE = Framework("accelerate", supported="accelerate>=1.12,<2")
# Each set-up, with the Accelerator's arguments and the variable that choose it.
_SHARDED = {
    "DeepSpeed": (("deepspeed_plugin", "deepspeed_plugins"), "ACCELERATE_USE_DEEPSPEED"),
    "FSDP": (("fsdp_plugin",), "ACCELERATE_USE_FSDP"),
    "Megatron-LM": (("megatron_lm_plugin",), "ACCELERATE_USE_MEGATRON_LM"),
    "A parallelism_config": (("parallelism_config", "torch_tp_plugin"), "ACCELERATE_USE_PARALLELISM_CONFIG"),
}

INSTEAD_OF_SHARDING = (
    "Remove it, so that the script trains with DDP. If the model does not fit on one GPU, train it with job.shard() in "
    "a job.steps() loop, or with Lightning's ModelParallelStrategy."
)

_only_evaluated: WeakSet[nn.Module] = WeakSet()


def active() -> bool:
    return bool(restart_client.current() or batches.wanted)


def unresumable(what: str, instead: str = INSTEAD_OF_SHARDING) -> UsageError:
    return UsageError(f"{what} cannot be resumed at another world size. {instead}")


def start_process_group(original: Call, state: Any, cpu: bool = False, **kwargs: Any) -> None:
    if active() and not state._shared_state:
        _refuse_sharding({})
        # Accelerate forms a group of CPU processes only when it is told to use the CPU.
        job = restart_client.current()
        cpu = cpu or not (job.gpu if job else torch.accelerator.is_available())
    original(state, cpu, **kwargs)


def check_arguments(original: Call, *args: Any, **kwargs: Any) -> None:
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    _refuse_sharding(given)
    if given.get("split_batches") is True or getattr(given.get("dataloader_config"), "split_batches", False):
        raise unresumable("split_batches", "Remove it and give the loader one worker's batch size.")


def _refuse_sharding(arguments: dict[str, Any]) -> None:
    for what, (names, variable) in _SHARDED.items():
        if any(arguments.get(name) for name in names) or os.environ.get(variable, "").lower() == "true":
            raise unresumable(what)


def wrap_after_evaluation(
    original: Call, accelerator: Any, model: Any, device_placement: Any = None, evaluation_mode: bool = False
) -> Any:
    """Accelerate gives no DDP to a model that it has prepared for evaluation, as `evaluate()` before `train()` does."""
    prepared = getattr(model, "_is_accelerate_prepared", False)
    if not evaluation_mode and model in _only_evaluated:
        _only_evaluated.remove(model)
        model._is_accelerate_prepared = False
        accelerator._models = [other for other in accelerator._models if other is not model]
    elif evaluation_mode and not prepared:
        _only_evaluated.add(model)
    return original(accelerator, model, device_placement, evaluation_mode)


def check_reduces(model: nn.Module) -> None:
    """Refuses a model that is not wrapped in DDP. Give it the model as training calls it."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not any(
        isinstance(part, nn.parallel.DistributedDataParallel) for part in model.modules()
    ):
        raise UsageError(
            "The Trainer has not wrapped the model in DDP, so each worker would train a separate copy. "
            "Pass it a model that no Accelerator has prepared, or submit with --workers 1."
        )


def check_replicas(accelerator: Any, models: list[nn.Module], optimizers: list[Any]) -> None:
    world_size = int(os.environ.get("WORLD_SIZE", 1))
    if accelerator.num_processes != world_size or (world_size > 1 and not models):
        raise UsageError(SEPARATE_COPIES)
    if any(hasattr(parameter, "device_mesh") for model in models for parameter in model.parameters()):
        raise unresumable("A model with sharded parameters", "Load the whole model on each worker.")
    if any(hasattr(getattr(optimizer, "optimizer", optimizer), "consolidate_state_dict") for optimizer in optimizers):
        raise unresumable("ZeroRedundancyOptimizer", "Use the optimizer that it wraps.")


def averages_now_and_then() -> bool:
    """Returns whether the script has a LocalSGD, between whose rounds the replicas are meant to differ."""
    return any(type(value).__name__ == "LocalSGD" for _, value in variables.ScriptVariables.running().walk())


def refuse_batch_norm(models: list[nn.Module]) -> None:
    """Refuses running statistics at the exact level. Call it once the models are in the mode that they train in."""
    for name, module in (each for model in models for each in model.named_modules()):
        if module.training and getattr(module, "track_running_stats", False):
            raise UsageError(
                f"The running statistics of {name} ({type(module).__name__}) depend on the world size, so they cannot "
                "be exact. Use GroupNorm or LayerNorm, keep that layer in eval mode, or remove elastic_agent.exact()."
            )


def placed(batch: Any, accelerator: Any) -> Any:
    if not accelerator.device_placement:
        return batch
    return ACCELERATE.get(".utils:send_to_device")(batch, accelerator.device, non_blocking=accelerator.non_blocking)
