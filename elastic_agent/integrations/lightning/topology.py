"""Makes every Trainer and Fabric one DDP group of this generation's workers, whatever the script asks for."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch.utils.data import RandomSampler

from elastic_agent.integrations.lightning.patching import Call, Package, either, exact, submitted
from elastic_agent.protocol.errors import UsageError
from elastic_agent.training import resumable

# The strategies that stand in for a single device. Their scripts expect whole results from an evaluation.
_stand_ins: WeakSet[Any] = WeakSet()


def _launched() -> bool:
    return submitted() or (exact() and dist.is_torchelastic_launched())


def is_for_one_device(trainer: Any) -> bool:
    return trainer.strategy in _stand_ins or trainer.world_size == 1


def evaluates_whole(trainer: Any) -> bool:
    # At the exact level, what validation decides must not depend on how its samples were split and padded.
    return trainer.strategy in _stand_ins or (exact() and trainer.state.fn == "fit")


def sampler_of(loader: Any) -> Any:
    batcher = getattr(loader, "batch_sampler", None)
    return getattr(loader if batcher is None else batcher, "sampler", None)


def adapt_trainer(package: Package, fabric: Package) -> None:
    _adapt_ddp(package, fabric, "trainer.connectors.accelerator_connector:_AcceleratorConnector", "StrategyRegistry")

    @package.around("trainer.connectors.data_connector:_DataConnector._prepare_dataloader", either)
    def split_only_if_asked(prepare: Call, connector: Any, loader: Any, shuffle: bool, mode: Any) -> Any:
        trainer = connector.trainer
        if trainer.strategy in _stand_ins:  # Under DDP, Lightning shuffles any training set.
            shuffle = isinstance(sampler_of(loader), RandomSampler)
        whole = mode != "train" and evaluates_whole(trainer)
        settings = trainer._accelerator_connector
        asked = settings.use_distributed_sampler
        settings.use_distributed_sampler = asked and not whole
        try:
            return prepare(loader, shuffle, mode)
        finally:
            settings.use_distributed_sampler = asked

    @package.around("trainer:Trainer._run", _launched)
    def evaluate_alone(run: Call, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        """Scripts often test on rank 0 alone, with a new Trainer for one device. That must wait for no peer."""
        group = trainer.strategy
        if trainer.state.fn == "fit" or group not in _stand_ins or trainer.global_step:
            return run(*args, **kwargs)
        trainer._accelerator_connector.strategy = package.get("strategies:SingleDeviceStrategy")(
            group.root_device, group.accelerator, group.checkpoint_io, group.precision_plugin
        )
        try:
            return run(*args, **kwargs)
        finally:
            group.connect(trainer.lightning_module)
            trainer._accelerator_connector.strategy = group

    @package.around("loops:_TrainingEpochLoop._get_monitor_value", either)
    def agree_on_a_plateau(get: Call, loop: Any, key: str) -> Any:
        """Each rank would follow its own value, and the replicas' learning rates would part."""
        value, strategy = get(key), loop.trainer.strategy
        return None if value is None else strategy.reduce(value.to(strategy.root_device, torch.float64, copy=True))


def adapt_fabric(fabric: Package) -> None:
    _adapt_ddp(fabric, fabric, "connector:_Connector", "STRATEGY_REGISTRY")

    @fabric.around("fabric:Fabric.__init__", either)
    def launch(init: Call, this: Any, **options: Any) -> None:
        if exact():
            raise UsageError(
                "elastic_agent.exact() does not work with Lightning Fabric, where the loop is the script's own. "
                "Use Lightning's Trainer, or write the loop with elastic_agent.init()."
            )
        init(**options)
        # A script for one device need not call launch().
        this.strategy.setup_environment()
        this._launched = True


def _adapt_ddp(package: Package, fabric: Package, connector: str, registry: str) -> None:
    @package.around(f"{connector}.__init__", _launched)
    def connect(init: Call, this: Any, **asked: Any) -> None:
        accelerator = getattr(asked["strategy"], "_accelerator", None) or asked["accelerator"]
        plugins = asked["plugins"] or []
        plugins = list(plugins) if isinstance(plugins, Iterable) else [plugins]
        given = {
            "strategy": _as_ddp(package, package.get(f"strategies:{registry}"), asked),
            "accelerator": _accelerator(accelerator),
            "devices": int(os.environ["LOCAL_WORLD_SIZE"]),
            "num_nodes": int(os.environ["GROUP_WORLD_SIZE"]),
            "plugins": [p for p in plugins if not isinstance(p, fabric.get("plugins:ClusterEnvironment"))],
        }
        init(**asked | given)

    # These two take the world size to be devices times nodes, and nodes may have unequal numbers of workers.
    @package.around("strategies:DDPStrategy.distributed_sampler_kwargs", _launched)
    def among_all_workers(get: Call, strategy: Any) -> Any:
        return get() | {"num_replicas": strategy.world_size}

    if package is fabric:

        @fabric.around("plugins.environments:TorchElasticEnvironment.validate_settings", _launched)
        def accept(*_: Any, **__: Any) -> None:
            pass


def _as_ddp(package: Package, registry: Any, asked: dict[str, Any]) -> Any:
    ddp, single = package.get("strategies:DDPStrategy"), package.get("strategies:SingleDeviceStrategy")
    strategy = asked["strategy"]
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
    if not issubclass(kind, ddp) or issubclass(kind, package.get("strategies:DeepSpeedStrategy")):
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
    strategy.parallel_devices = strategy.cluster_environment = strategy._accelerator = None
    return strategy


def _several(devices: Any) -> bool:
    if isinstance(devices, str) and "," in devices:
        devices = devices.strip(",").split(",")
    return len(devices) > 1 if isinstance(devices, list | tuple) else str(devices) not in ("auto", "1")


def _accelerator(asked: Any) -> Any:
    job = resumable.current()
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
