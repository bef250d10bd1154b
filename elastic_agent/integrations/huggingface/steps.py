"""Shows the Trainer's loop one batch for each step, and runs the step's micro-batches in that batch's place.

The loop then never depends on the world size, and a step that a loss interrupts can run again without leaving it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from elastic_agent.integrations.accelerate.feed import Part
from elastic_agent.integrations.huggingface.plan import Plan
from elastic_agent.integrations.patching import Call, Patches, changed

_WHOLE_STEP: dict[str, Any] = {}
# Runs a step's micro-batches with the model that it is given, and returns their loss and operations.
Passes = Callable[[Any], tuple[torch.Tensor, float]]


class WholeSteps:
    def __init__(self, trainer: Any, plan: Plan) -> None:
        self._trainer, self.plan, self._losses = trainer, plan, plan.losses
        self.source: Iterator[tuple[Any, Part]] = iter(())
        self.run: Callable[[Passes, Any], torch.Tensor] = self._run_once
        self.loss: torch.Tensor | float = 0.0  # The loss of this step. The Trainer's own sum leaves NaN out.
        self._fetched: list[tuple[Any, Part]] = []
        self._get_batch_samples = trainer.get_batch_samples

    def patches(self) -> Patches:
        return {
            "trainer:get_batch_samples": self._announce,
            "trainer:training_step": self._training_step,
            "trainer:floating_point_ops": lambda original, inputs: 0 if inputs is _WHOLE_STEP else original(inputs),
            "trainer:_track_num_input_tokens": lambda original, inputs: inputs is _WHOLE_STEP or original(inputs),
        }

    @property
    def is_in_step(self) -> bool:
        """Whether batches have been taken for a step, which may change them."""
        return bool(self._fetched)

    def read_from(self, source: Iterator[tuple[Any, Part]]) -> None:
        self.source, self._fetched = source, []

    def as_one_batch(self) -> contextlib.AbstractContextManager[None]:
        """Surrounds the Trainer's loop over an epoch."""
        return changed(self._trainer.args, gradient_accumulation_steps=1)

    def as_it_is(self) -> contextlib.AbstractContextManager[None]:
        """Surrounds what that loop calls, which may read the real number of micro-batches."""
        return changed(self._trainer.args, gradient_accumulation_steps=self.plan.feed.per_step)

    def _fetch(self) -> list[tuple[Any, Part]]:
        for batch, part in () if self._fetched else self.source:
            self._fetched.append((batch, part))
            if part.last:
                break
        return self._fetched

    def _announce(self, original: Call, *_: object) -> tuple[list[Any], None]:
        return [_WHOLE_STEP] if self._fetch() else [], None

    def _training_step(self, original: Call, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if inputs is not _WHOLE_STEP:
            return original(model, inputs, *args, **kwargs)
        self.loss = self.run(lambda wrapped: self._passes(original, wrapped), model)
        self._fetched = []
        return self.loss

    def _run_once(self, passes: Passes, model: Any) -> torch.Tensor:
        loss, operations = passes(model)
        self._trainer.current_flos += operations
        return loss

    def _passes(self, training_step: Call, model: Any) -> tuple[torch.Tensor, float]:
        trainer, accelerator, fetched = self._trainer, self._trainer.accelerator, self._fetch()
        always = accelerator.gradient_state.plugin_kwargs.get("sync_each_batch", False)
        losses, operations = [], 0.0
        self._losses.begin_step([part for _, part in fetched])
        with self.as_it_is():
            batches, count = self._get_batch_samples((each for each, _ in fetched), len(fetched), trainer.args.device)
            trainer.current_gradient_accumulation_steps = len(batches)
            for number, inputs in enumerate(batches, 1):
                accelerator.gradient_state._set_sync_gradients(last := number == len(batches))
                with contextlib.nullcontext() if last or always else accelerator.no_sync(model):
                    losses.append(self._losses.training_step(training_step, model, inputs, count))
                operations += float(trainer.floating_point_ops(inputs))
                trainer._track_num_input_tokens(inputs)
                if not last:
                    handler = trainer.callback_handler
                    trainer.control = handler.on_substep_end(trainer.args, trainer.state, trainer.control)
        self._losses.end_step()
        return sum(losses[1:], losses[0]), operations
