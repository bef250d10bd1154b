"""Lightning at the exact level, where each step has the same samples, with the same weights, at any world size."""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)

from elastic_agent.data import seeds
from elastic_agent.integrations import batches
from elastic_agent.integrations.lightning import sharded
from elastic_agent.integrations.lightning.dealing import BatchPart, Dealer
from elastic_agent.integrations.patching import Framework
from elastic_agent.protocol.batches import BatchPlan
from elastic_agent.protocol.errors import UsageError


class ExactDealer(Dealer):
    """Makes each of Lightning's batches one step, whose pieces are the plan's micro-batches."""

    def __init__(self, trainer: Any, loaders: list[Any]) -> None:
        if not isinstance(trainer.train_dataloader, DataLoader) and isinstance(loaders[0], DataLoader):
            refuse("a collection of training loaders", "Return one DataLoader")
        self.plan = plan = _plan(loaders[0])
        super().__init__(loaders[0].batch_sampler, plan.samples, plan.global_batch)

    def piece(self, batch: Any, number: int, slot: int) -> BatchPart:
        seed = seeds.derive(self.plan.seed, "micro-batch", self.epoch, self._positions(number, slot).start)
        return super().piece(batch, number, slot)._replace(seed=seed)

    def _cut(self, number: int, piece: int) -> range:
        return self._batch(number)[piece * self.plan.micro_batch : (piece + 1) * self.plan.micro_batch]

    def _order(self) -> Any:
        return batches.exact_order(self.plan, self.epoch)


def check(package: Framework, trainer: Any) -> None:
    """Refuses what cannot be exact. Call it once the optimizers exist."""
    model = trainer.lightning_module
    if not model.automatic_optimization:
        refuse("manual optimization", "Use automatic optimization")
    if any(isinstance(optimizer, torch.optim.LBFGS) for optimizer in trainer.optimizers):
        refuse("LBFGS, which reads one worker's loss", "Choose another optimizer")
    if any(isinstance(c, package.get(".callbacks:GradientAccumulationScheduler")) for c in trainer.callbacks):
        refuse("GradientAccumulationScheduler, since the global batch is fixed", "Leave it out")
    if getattr(trainer, "_val_check_time_interval", None) is not None:
        refuse("a val_check_interval that is a time", "Give it in steps")
    if vars(trainer.strategy).get("_layer_sync") or trains(model, torch.nn.SyncBatchNorm):
        refuse("SyncBatchNorm, whose batch depends on the world size", "Leave out sync_batchnorm")


def check_strategy(package: Framework, strategy: Any) -> None:
    """Refuses a strategy that cannot be exact. Only under plain python does the script's own choice stand."""
    ddp = isinstance(strategy, package.get(".strategies:DDPStrategy"))
    if ddp and strategy._start_method == "spawn":
        refuse("ddp_spawn under plain python", "Use strategy='ddp'")
    if not (ddp or sharded.shards(strategy) or strategy.world_size == 1) or strategy.handles_gradient_accumulation:
        refuse(type(strategy).__name__, "Use strategy='ddp'")


def _plan(loader: Any) -> BatchPlan:
    assert batches.wanted
    if not isinstance(loader, DataLoader) or type(loader).__iter__ is not DataLoader.__iter__:
        refuse(f"a {type(loader).__name__} as the training loader", "Use torch's DataLoader")
    if isinstance(loader.dataset, IterableDataset):
        refuse("an IterableDataset", "Use a dataset with __getitem__ and __len__")
    if not loader.in_order:
        refuse("a loader with in_order=False", "Leave that out")
    batcher: Any = loader.batch_sampler
    if type(batcher) is not BatchSampler:
        refuse(f"{type(batcher).__name__} as the batch sampler", "Give the DataLoader a batch_size")
    sampler: Any = batcher.sampler
    dataset: Any = loader.dataset
    if type(sampler) is DistributedSampler:
        shuffle = sampler.shuffle
    elif type(sampler) in (SequentialSampler, RandomSampler) and len(sampler) == len(dataset):
        shuffle = type(sampler) is RandomSampler
    else:
        refuse(f"this {type(sampler).__name__}", "Use shuffle=True or shuffle=False")
    if getattr(sampler, "replacement", False):
        refuse("sampling with replacement", "Use shuffle=True")
    return batches.wanted.plan(len(dataset), batcher.batch_size, shuffle)


def check_monitors(package: Framework, trainer: Any) -> None:
    watched = {config.monitor for config in trainer.lr_scheduler_configs if config.reduce_on_plateau}
    watched |= {c.monitor for c in trainer.callbacks if isinstance(c, package.get(".callbacks:EarlyStopping"))}
    for result in trainer.fit_loop.epoch_loop._results.values():
        meta = result.meta
        if meta.fx == "training_step" and watched & {meta.name, meta.forked_name(True), meta.forked_name(False)}:
            refuse(
                f"early stopping or a plateau on {meta.name!r}, which each worker logs from its own micro-batches",
                "Monitor a validation metric",
            )


def trains(model: torch.nn.Module, kind: type) -> bool:
    return any(isinstance(module, kind) and module.training for module in model.modules())


def refuse(what: str, instead: str) -> NoReturn:
    raise UsageError(f"elastic_agent.exact() does not work with {what}. {instead}, or remove the call.")
