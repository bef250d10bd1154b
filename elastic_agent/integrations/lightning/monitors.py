"""Keeps what early stopping, the best checkpoint and a plateau follow independent of the workers that logged it."""

from __future__ import annotations

from typing import Any

import torch

from elastic_agent.integrations.lightning import metric_states
from elastic_agent.integrations.patching import Call


def followed(trainer: Any) -> set[str]:
    """Returns the names that were given to `self.log`, to which Lightning may have added a suffix."""
    keys = (getattr(each, "monitor", None) for each in (*trainer.callbacks, *trainer.lr_scheduler_configs))
    names = {key.partition("/dataloader_idx_")[0] for key in keys if isinstance(key, str)}
    return names | {name.removesuffix("_epoch") for name in names}


def summed_over_the_epoch(trainer: Any) -> str | None:
    """Names a followed value of which every worker holds a part right now, because it adds up the epoch's training."""
    loop = trainer.fit_loop
    if loop.epoch_progress.current.started == loop.epoch_progress.current.completed:
        return None
    trained = {each.meta.name: each for each in loop.epoch_loop._results.values()}
    for name in sorted(followed(trainer)):
        result = trained.get(name)
        if result is not None and "epoch_end" not in result.meta.fx:
            summed = result.meta.on_epoch
        else:
            # A hook works the value out at the epoch's end. Until it first has, only the name tells which hook.
            of_training = result is not None or "train" in name or not trainer.enable_validation
            summed = of_training and bool(metric_states.in_parts(trainer.lightning_module))
        if summed:
            return name
    return None


def agree_on_a_plateau(get: Call, loop: Any, key: str) -> Any:
    """Averages the value that ReduceLROnPlateau follows, or the ranks' learning rates would come to differ."""
    value, strategy = get(loop, key), loop.trainer.strategy
    return None if value is None else strategy.reduce(value.to(strategy.root_device, torch.float64, copy=True))
