"""Makes every Trainer and Fabric one DDP group of this generation's workers, whatever the script asks for."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Iterable
from contextlib import AbstractContextManager, ExitStack
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch.utils.data import DistributedSampler, RandomSampler

from elastic_agent.data import generators, seeds
from elastic_agent.integrations import batches
from elastic_agent.integrations.lightning import dealing, sharded
from elastic_agent.integrations.lightning.strategy import among_all_workers
from elastic_agent.integrations.patching import Call, Framework, changed
from elastic_agent.protocol.errors import UsageError
from elastic_agent.recovery import restart_client

# The strategies that stand in for a single device. Their scripts expect whole results from an evaluation.
_stand_ins: WeakSet[Any] = WeakSet()


def is_for_one_device(trainer: Any) -> bool:
    return trainer.strategy in _stand_ins


def evaluates_whole(trainer: Any) -> bool:
    # At the exact level, what validation decides must not depend on how its samples were split and padded.
    return trainer.strategy in _stand_ins or (bool(batches.wanted) and trainer.state.fn == "fit")


def sampler_of(loader: Any) -> Any:
    batcher = getattr(loader, "batch_sampler", None)
    return getattr(loader if batcher is None else batcher, "sampler", None)


def create(package: Framework, fabric: Framework, init: Call, this: Any, **asked: Any) -> None:
    """Wraps the constructor of Trainer or Fabric."""
    if restart_client.current() or (batches.wanted and dist.is_torchelastic_launched()):
        package.check()
        asked = {"strategy": "auto", "accelerator": "auto", "devices": "auto", "num_nodes": 1, "plugins": None} | asked
        plugins = asked["plugins"] or []
        plugins = list(plugins) if isinstance(plugins, Iterable) else [plugins]
        accelerator = _accelerator(getattr(asked["strategy"], "_accelerator", None) or asked["accelerator"])
        ddp = _as_ddp(package, "STRATEGY_REGISTRY" if package is fabric else "StrategyRegistry", asked)
        ddp.__class__ = among_all_workers(ddp.__class__)
        ddp.cluster_environment = among_all_workers(fabric.get(".plugins.environments:TorchElasticEnvironment"))()
        asked |= {
            "accelerator": accelerator,
            "strategy": ddp,
            "devices": _devices(),
            "num_nodes": int(os.environ["GROUP_WORLD_SIZE"]),
            "plugins": [p for p in plugins if not isinstance(p, fabric.get(".plugins:ClusterEnvironment"))],
        }
    init(this, **asked)


def create_fabric(fabric: Framework, init: Call, this: Any, **asked: Any) -> None:
    if batches.wanted:
        raise UsageError(
            "elastic_agent.exact() does not work with Lightning Fabric, where the loop is the script's own. "
            "Use Lightning's Trainer, or write the loop with elastic_agent.init()."
        )
    create(fabric, fabric, init, this, **asked)
    if restart_client.current():  # A script for one device need not call launch().
        this.strategy.setup_environment()
        this._launched = True


def refuse_what_cannot_resume(package: Framework, trainer: Any, model: Any) -> None:
    for finder in ("LearningRateFinder", "BatchSizeFinder"):
        if any(isinstance(callback, package.get(f".callbacks:{finder}")) for callback in trainer.callbacks):
            raise UsageError(
                f"Lightning's {finder} could find another value after each resize. "
                "Run the Tuner by itself, and put its result in the script."
            )
    if "dataloader_iter" in inspect.signature(model.training_step).parameters:
        raise UsageError("A training_step that takes dataloader_iter cannot be resumed. Have it take a batch.")


def alone_if_untrained(package: Framework, trainer: Any) -> AbstractContextManager[Any]:
    """Lets a new Trainer for one device evaluate with no peers, since scripts often test on rank 0 alone."""
    group, stack = trainer.strategy, ExitStack()
    if trainer.state.fn != "fit" and group in _stand_ins and not trainer.global_step:
        single = package.get(".strategies:SingleDeviceStrategy")
        alone = single(group.root_device, group.accelerator, group.checkpoint_io, group.precision_plugin)
        stack.enter_context(changed(trainer._accelerator_connector, strategy=alone))
        stack.callback(lambda: group.connect(alone.lightning_module))
    return stack


def split(fabric: Framework, prepare: Call, connector: Any, loader: Any, shuffle: bool, mode: Any) -> Any:
    """Gives a loader a DistributedSampler only where that keeps what the script asked for."""
    trainer, own = connector.trainer, sampler_of(loader)
    if isinstance(own, DistributedSampler) and (own.rank, own.num_replicas) in dealing.places:
        dealing.move_sampler(own, dealing.Place(trainer.global_rank, trainer.world_size))
    if trainer.strategy in _stand_ins:  # Under DDP, Lightning shuffles any training set.
        shuffle = isinstance(own, RandomSampler)
    whole = bool(batches.wanted) if mode == "train" else evaluates_whole(trainer)
    settings = trainer._accelerator_connector
    with changed(settings, use_distributed_sampler=settings.use_distributed_sampler and not whole):
        prepared = prepare(connector, loader, shuffle, mode)
    replaced = type(sampler_of(prepared)) is DistributedSampler and trainer.strategy in _stand_ins
    if replaced and isinstance(own, RandomSampler) and (own.replacement or len(own) != len(loader.dataset)):
        # Lightning would drop the sampler's options.
        wrapper = fabric.get(".utilities.distributed:DistributedSamplerWrapper")
        prepared.batch_sampler.sampler = wrapper(own, **trainer.distributed_sampler_kwargs)
    return prepared


def draw_by_the_epoch(draw: Call, wrapper: Any) -> Any:
    """Seeds a custom sampler by the epoch. Lightning splits one by having every rank draw all of it."""
    if (job := restart_client.current()) is None:
        return draw(wrapper)
    with generators.isolated():
        seeds.seed_host(seed := seeds.derive(job.job_name, "sampler", wrapper.epoch))
        if isinstance(own := getattr(wrapper.dataset._sampler, "generator", None), torch.Generator):
            own.manual_seed(seed)
        return draw(wrapper)


def agree_to_validate(decide: Call, loop: Any, *args: Any) -> bool:
    """Under a `val_check_interval` that is a time, each rank reads its own clock, and a newcomer's began later."""
    due, trainer = bool(decide(loop, *args)), loop.trainer
    timed = getattr(trainer, "_val_check_time_interval", None) is not None
    return bool(trainer.strategy.reduce_boolean_decision(due, all=False)) if timed else due


def _as_ddp(package: Framework, registry_name: str, asked: dict[str, Any]) -> Any:
    ddp, single = package.get(".strategies:DDPStrategy"), package.get(".strategies:SingleDeviceStrategy")
    strategy, registry = asked["strategy"], package.get(f".strategies:{registry_name}")
    if isinstance(strategy, str):
        strategy = strategy.lower()
        if strategy == "auto" and (asked["num_nodes"] > 1 or _several(asked["devices"])):
            strategy = "ddp"
        if strategy != "auto" and strategy not in registry:
            raise UsageError(f"Lightning has no strategy {strategy!r}. Use strategy='ddp'.")
        kind = single if strategy == "auto" else registry[strategy]["strategy"]
    else:
        kind = type(strategy)
    if kind is single:
        # On one device, a parameter may go unused.
        stand_in = ddp(find_unused_parameters=True)
        for plugin in ("_checkpoint_io", "_precision_plugin", "_precision"):
            setattr(stand_in, plugin, getattr(strategy, plugin, None))
        _stand_ins.add(stand_in)
        return stand_in
    if registry_name == "StrategyRegistry" and issubclass(kind, package.get(".strategies:ModelParallelStrategy")):
        strategy = registry.get(strategy) if isinstance(strategy, str) else strategy
        sharded.spread(strategy, _several(asked["devices"]))
        strategy.parallel_devices = strategy._accelerator = None
        return strategy
    if not issubclass(kind, ddp) or issubclass(kind, package.get(".strategies:DeepSpeedStrategy")):
        raise UsageError(
            f"Lightning's {kind.__name__} cannot be resumed at another world size here. "
            "Use strategy='ddp', or leave the strategy out."
        )
    if isinstance(strategy, str):
        strategy = registry.get(strategy)
    if getattr(strategy, "_model_averaging_period", None):
        raise UsageError(
            "With model_averaging_period each worker has weights of its own, which a resize would lose. "
            "Leave it out of DDPStrategy."
        )
    # The workers' processes exist already.
    strategy._start_method = "popen"
    strategy.parallel_devices = strategy._accelerator = None
    return strategy


@functools.cache
def _devices() -> int:
    """A process keeps the devices that it began with, although its node's workers may come and go."""
    return int(os.environ["LOCAL_WORLD_SIZE"])


def _several(devices: Any) -> bool:
    if isinstance(devices, str) and "," in devices:
        devices = devices.strip(",").split(",")
    return len(devices) > 1 if isinstance(devices, list | tuple) else str(devices) not in ("auto", "1")


def _accelerator(asked: Any) -> Any:
    job = restart_client.current()
    name = asked if isinstance(asked, str) else type(asked).__name__.removesuffix("Accelerator").lower()
    if job is None or name == "cpu":
        return asked
    if name not in ("auto", "gpu", "cuda"):
        raise UsageError(f"Workers have CPUs or CUDA devices, and no {name!r}. Use accelerator='auto'.")
    if name != "auto" and not job.gpu:
        raise UsageError(
            f"The script asks for accelerator={name!r}, and this job's workers have no GPU. "
            "Submit it with --gpus-per-worker 1, or use accelerator='auto'."
        )
    return "cuda" if job.gpu else "cpu"
