"""Makes one optimizer step out of several runs of a loop's body, each of which is written to take a step itself."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from elastic_agent.integrations import batches
from elastic_agent.integrations.accelerate import topology
from elastic_agent.integrations.accelerate.feed import Part, Terms
from elastic_agent.integrations.accelerate.snapshot import Snapshot
from elastic_agent.integrations.accelerate.wrapping import Method, wrapped
from elastic_agent.protocol.errors import UsageError


class Accumulation:
    """With `driven`, the loader says when a step ends. Without it the script does, and this only weighs and watches."""

    def __init__(self, state: Snapshot, terms: Terms, driven: bool) -> None:
        self._accelerator, self._state, self._terms, self.driven = state.accelerator, state, terms, driven
        # Whether every batch so far went through accumulate(), backward() and step(), so that it could be driven.
        self.regular = True
        self.part: Part | None = None
        self._calls: list[str] = []
        self._aside: list[tuple[torch.Tensor, torch.Tensor | None]] = []
        self._checked = False

    @property
    def mid_step(self) -> bool:
        return self.driven and self.part is not None and not self.part.last

    @contextlib.contextmanager
    def micro_batch(self, part: Part) -> Iterator[None]:
        accelerator, self.part, self._calls = self._accelerator, part, []
        with contextlib.ExitStack() as stack:
            stack.callback(setattr, self, "part", None)
            stack.enter_context(wrapped(accelerator, backward=self._backward, _do_sync=self._accumulate))
            if self.driven:
                accelerator.sync_gradients = part.last
                stack.callback(setattr, accelerator, "sync_gradients", True)
            if self.mid_step:
                # The last step's gradient is still there if the script's zero_grad() comes first, and so is ignored.
                for parameter in self._state.parameters():
                    parameter.grad = None
                # A GradScaler unscales once a step.
                stack.enter_context(wrapped(accelerator, unscale_gradients=lambda *_, **__: None))
                for model in self._state.models:
                    stack.enter_context(accelerator.no_sync(model))
            yield
        self._review()

    def note_step(self) -> None:
        self._calls.append("step")

    def forget(self) -> None:
        self._aside = []

    def _accumulate(self, original: Method) -> None:
        self._calls.append("accumulate")
        if not self.driven:
            original()

    def _backward(self, original: Method, loss: torch.Tensor, **kwargs: Any) -> None:
        assert self.part
        if batches.wanted and not self._checked:
            topology.refuse_batch_norm(self._state.models)
            self._checked = True
        self._calls.append("backward")
        # DDP divides by the world size, and Accelerate by the accumulation steps, even in an epoch's short last step.
        scale = self.part.weight * self._accelerator.num_processes
        if self.driven:
            scale *= self._accelerator.gradient_accumulation_steps * self.part.rounds / self._terms.accumulation
        for parameter, gradient in self._aside:
            parameter.grad = gradient
        self.forget()
        original(loss * scale, **kwargs)
        if self.mid_step:
            # Out of reach of the script's clipping and zero_grad(), which are meant for a whole step's gradient.
            self._aside = [(parameter, parameter.grad) for parameter in self._state.parameters()]
            for parameter, _ in self._aside:
                parameter.grad = None

    def _review(self) -> None:
        calls = [call for call in self._calls if call != "accumulate"]
        if not calls:
            return
        orderly = calls == sorted(calls) and set(calls) == {"backward", "step"}
        self.regular &= orderly and "accumulate" in self._calls
        if batches.wanted and not orderly:
            raise UsageError(
                "To be exact, the loop must call accelerator.backward() and then optimizer.step() for every batch, and "
                f"this one called {', '.join(calls)}. Remove its own gradient accumulation or alternating updates, "
                "or remove elastic_agent.exact()."
            )
