"""Accumulates gradients over several runs of a loop's body, although the body is written to take a step each time."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import torch

from elastic_agent.integrations import batches
from elastic_agent.integrations.accelerate import topology
from elastic_agent.integrations.accelerate.feed import Part
from elastic_agent.protocol.errors import UsageError

if TYPE_CHECKING:
    from elastic_agent.integrations.accelerate.loop import AccelerateLoop


class Accumulation:
    """Weighs each micro-batch's loss. In a driven loop it also decides which micro-batch ends a step."""

    def __init__(self, loop: AccelerateLoop) -> None:
        self._loop, self._accelerator = loop, loop.accelerator
        # Whether every batch so far went through accumulate(), backward() and step(). Only such a loop can be driven.
        self.regular: bool = loop.accelerator.gradient_state.sync_with_dataloader
        self.part: Part | None = None
        self.loss: torch.Tensor | float = 0.0
        self._calls: list[str] = []
        self._aside: list[tuple[torch.Tensor, torch.Tensor | None]] = []
        self._checked = False

    @property
    def mid_step(self) -> bool:
        return self._loop.driven and self.part is not None and not self.part.last

    @contextlib.contextmanager
    def micro_batch(self, part: Part) -> Iterator[None]:
        accelerator, self.part, self._calls = self._accelerator, part, []
        with contextlib.ExitStack() as stack:
            stack.callback(setattr, self, "part", None)
            if self._loop.driven:
                accelerator.sync_gradients = part.last
                stack.callback(setattr, accelerator, "sync_gradients", True)
            if self.mid_step:
                # Accelerate ignores zero_grad() in mid-step, so the last step's gradient may still be there.
                for parameter in self._loop.parameters():
                    parameter.grad = None
                for model in self._loop.models():
                    stack.enter_context(accelerator.no_sync(model))
                # A scheduler that the script has not prepared would step with every run of the body.
                for kind in set(map(type, self._loop.schedulers())):
                    stack.enter_context(topology.ACCELERATE.patched({"kind:step": lambda *_, **__: None}, kind=kind))
            yield
        self._review()

    def note_step(self) -> None:
        self._calls.append("step")

    def forget(self) -> None:
        self._aside = []

    def left_to_script(self) -> bool:
        """The script has entered `accumulate`. Returns whether Accelerate is to decide if this batch ends a step."""
        self._calls.append("accumulate")
        return not self._loop.driven

    def backward(self, original: Callable[[torch.Tensor], None], loss: torch.Tensor) -> None:
        assert self.part
        if batches.wanted and not self._checked:
            topology.refuse_batch_norm(self._loop.models())
            self._checked = True
        self._calls.append("backward")
        # DDP divides by the world size, and Accelerate by the accumulation steps, even in an epoch's short last step.
        scale, self.loss = self.part.weight * self._accelerator.num_processes, loss.detach().sum()
        if self._loop.driven:
            rounds = self.part.rounds / self._loop.feed.terms.accumulation
            scale *= self._accelerator.gradient_accumulation_steps * rounds
        for parameter, gradient in self._aside:
            parameter.grad = gradient
        self.forget()
        original(loss * scale)
        if self.mid_step:
            # The partial gradient is hidden from the script's clipping and zero_grad(), which expect a whole one.
            self._aside = [(parameter, parameter.grad) for parameter in self._loop.parameters()]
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
