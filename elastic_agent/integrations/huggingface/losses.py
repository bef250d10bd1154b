"""Weighs the Trainer's micro-batches, so that a step has the same loss at any world size.

That loss is the mean over the step's samples or tokens, times the factor by which the first generation's Trainer would
have scaled it.
"""

from __future__ import annotations

from collections import deque
from typing import Any

import torch

from elastic_agent.integrations import batches
from elastic_agent.integrations.accelerate import topology
from elastic_agent.integrations.accelerate.feed import Part
from elastic_agent.integrations.patching import Call, changed
from elastic_agent.protocol.errors import UsageError

_NO_ARITHMETIC = {"__get__", "__repr__", "__format__", "clone", "cpu", "cuda", "detach", "dim", "size", "to"}


class _WatchedCount(torch.Tensor):
    """Notes whether a loss uses `num_items_in_batch`. Many models take that count and then return a plain mean."""

    used = False

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        if getattr(func, "__name__", "") in _NO_ARITHMETIC:
            return result
        cls.used = True
        return result.as_subclass(torch.Tensor) if isinstance(result, cls) else result


class Losses:
    """Wraps the methods of the Trainer and its Accelerator that count a step's tokens and run its micro-batches."""

    def __init__(self, trainer: Any, always_mean: bool) -> None:
        self._trainer, self.always_mean = trainer, always_mean
        self.first_world_size = 1
        self._rounds = 1  # How many micro-batches this step had on each of the first generation's workers.
        self._passes_count = False  # Whether the Trainer's own `compute_loss` gets the count of tokens.
        self._weights: deque[float] = deque()
        self._owed = 1  # A factor that is left out of this step's losses, and applied to its gradient.
        self._by_tokens: bool | None = None
        self._micro_batch: tuple[float, Any] | None = None  # The running one's weight, and its step's token count.

    def begin_step(self, parts: list[Part]) -> None:
        self._owed = 1
        self._weights, self._rounds, self._micro_batch = deque(part.weight for part in parts), parts[0].rounds, None

    def end_step(self) -> None:
        for group in self._trainer.optimizer.param_groups if self._owed > 1 else ():
            for parameter in group["params"]:
                if parameter.grad is not None:
                    parameter.grad *= self._owed

    def count_items(self, original: Call, step: list[Any], device: torch.device) -> Any:
        if self._micro_batch or not self._weights:  # An evaluation calls this too.
            return original(step, device)
        with changed(self._trainer.args, average_tokens_across_devices=False):
            counts = [original([batch], device) for batch in step]
        if not counts or any(count is None for count in counts):
            return None
        mine = sum(count * bool(weight) for count, weight in zip(counts, self._weights, strict=True))
        return self._trainer.accelerator.reduce(torch.as_tensor(mine, device=device), "sum")

    def training_step(self, original: Call, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        trainer, weight, count = self._trainer, self._weights.popleft(), num_items_in_batch
        if self._by_tokens is None and isinstance(count, torch.Tensor):
            _WatchedCount.used = False
            count = count.as_subclass(_WatchedCount)
        self._micro_batch, self._passes_count = (weight, count), False
        self._across_devices = trainer.args.average_tokens_across_devices
        # With this off, the Trainer leaves it to us to make up for DDP's averaging.
        with changed(trainer.args, average_tokens_across_devices=False):
            loss = original(model, inputs, count) * self._scale(weight, count)
        self._micro_batch = None
        return loss

    def compute_loss(self, original: Call, *args: Any, **kwargs: Any) -> Any:
        """Wraps the base class's method, which a subclass's own `compute_loss` may or may not call."""
        self._passes_count = kwargs.get("num_items_in_batch", args[4] if len(args) > 4 else None) is not None
        return original(*args, **kwargs)

    def backward(self, original: Call, loss: torch.Tensor, **kwargs: Any) -> None:
        if not self._micro_batch:
            original(loss, **kwargs)
            return
        # Transformers computes a float64 model's loss in float32, where a factor of the world size would be rounded.
        if batches.wanted and next(self._trainer.model.parameters()).dtype == torch.float64:
            self._owed = self._trainer.args.world_size
        original(loss * (self._scale(*self._micro_batch) / self._owed), **kwargs)

    def _scales_itself(self) -> bool | None:
        """Returns whether the loss allows for accumulation. Older TRL says so with a string for a loss function."""
        trainer = self._trainer
        return isinstance(trainer.compute_loss_func, str) or getattr(trainer, "loss_is_scaled_for_ga", None)

    def _scale(self, weight: float, count: Any) -> float:
        trainer = self._trainer
        if self._by_tokens is None:
            self._by_tokens = count is not None and _WatchedCount.used
            if batches.wanted:
                self._check_exact()
        undivided = self._scales_itself()
        if undivided is None:
            undivided = (trainer.model_accepts_loss_kwargs and count is not None) or trainer.compute_loss_func
        share = float(bool(weight)) if self._by_tokens else weight
        divided = not undivided or (self._scales_itself() and not self._by_tokens)
        if not (divided or self._by_tokens or self.always_mean):
            # The Trainer takes this mean for a part of the step's loss, so it adds the parts up and undoes DDP's mean.
            share *= self._rounds * (self.first_world_size if self._passes_count and self._across_devices else 1)
        return float(share * trainer.args.world_size * (trainer.current_gradient_accumulation_steps if divided else 1))

    def _check_exact(self) -> None:
        topology.refuse_batch_norm([self._trainer.model])
        if self._scales_itself() and not self._by_tokens:
            raise UsageError(
                "A loss with loss_is_scaled_for_ga that does not divide by num_items_in_batch cannot be exact. "
                "Return the micro-batch's mean and unset it, or remove elastic_agent.exact()."
            )
