"""Copies of what a `training_step` changes, for running it again."""

from __future__ import annotations

from typing import Any

import torch
from torchmetrics import Metric

from elastic_agent.integrations.in_place.rollback import Rollback
from elastic_agent.integrations.lightning import metric_states
from elastic_agent.training.changes import unpacked

# Larger weights and optimizer states are not copied before each step, since a device may have no room for that.
_MOST_COPIED = 2**29


class StepState:
    """A copy of what a `training_step` may change for the next one: buffers, and numbers such as a count of steps."""

    def __init__(self, module: Any, buffers: bool = True) -> None:
        self._device = module.device
        self._values: list[tuple[Any, str, Any]] = []
        for part in (each for each in module.modules() if not isinstance(each, Metric)):
            own = {} if type(part).__module__.startswith("torch.") else vars(part)
            values = {name: at for name, at in own.items() if type(at) in (int, float) or _is_a_scalar(at)}
            for name, value in (values | dict(part.named_buffers(recurse=False) if buffers else ())).items():
                self._values.append((part, name, value.detach().clone() if torch.is_tensor(value) else value))

    def buffers_unlike(self, earlier: StepState) -> StepState:
        """Drops all but the buffers that have changed since `earlier`."""
        then = {(part, name): value for part, name, value in earlier._values}
        self._values = [
            (part, name, value)
            for part, name, value in self._values
            if name in part._buffers and not torch.equal(value, then.get((part, name), value))
        ]
        return self

    def put_back(self) -> None:
        for part, name, value in self._values:
            now = getattr(part, name, None)
            if (put := unpacked(now, {"value": value, "on_device": True}, self._device)) is not now:
                setattr(part, name, put)


def _is_a_scalar(value: Any) -> bool:
    return type(value) is torch.Tensor and value.ndim == 0 and not value.requires_grad


class ManualStepState:
    """All that a `training_step` which optimizes by hand may change.

    One of several optimizers may step before another's backward pass, as in a GAN. The weights are then copied too, as
    they are if the step `updates` frozen ones.
    """

    def __init__(self, trainer: Any, updates: bool) -> None:
        module, optimizers = trainer.lightning_module, trainer.optimizers
        progress = trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress
        others = [progress.total, progress.current, getattr(trainer.precision_plugin, "scaler", None)]
        self._attributes = Rollback([module, *others, *(c.scheduler for c in trainer.lr_scheduler_configs)], [module])
        self._numbers, self._metrics = StepState(module, buffers=False), metric_states.copied(trainer)
        self._flags = {each: each.requires_grad for each in module.parameters()}
        holders = [part for each in optimizers for part in (each.state, *each.state.values(), *each.param_groups)]
        self._dicts = [(each, dict(each)) for each in holders]
        tensors = [*self._flags, *(at for each in holders for at in each.values() if torch.is_tensor(at))]
        self.has_weights = (updates or len(optimizers) > 1) and sum(each.nbytes for each in tensors) <= _MOST_COPIED
        self._tensors = [(each, each.detach().clone()) for each in tensors if self.has_weights]

    def put_back(self) -> None:
        self._attributes.restore()
        self._numbers.put_back()
        metric_states.put_back(self._metrics)
        for holder, items in self._dicts:
            holder.clear()
            holder.update(items)
        for tensor, copy in self._tensors:
            tensor.detach().copy_(copy)
        for parameter, flag in self._flags.items():
            parameter.requires_grad_(flag).grad = None
