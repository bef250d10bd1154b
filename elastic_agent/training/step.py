"""One step of `job.steps`, as the script sees it. `passes.py` runs each pass over its micro-batches."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from elastic_agent.parallel.loss_scaling import as_weight
from elastic_agent.protocol.errors import UsageError
from elastic_agent.training import whole_batch
from elastic_agent.training.passes import GradientPass, Pass, StepParts, StepState, count_writes
from elastic_agent.training.whole_batch import GatherPass

__all__ = ["UNFINISHED", "Step", "StepParts", "before_update", "has_finished", "has_started"]

UNFINISHED = (
    "Every step needs an inner loop, `for batch in step`, or a step.gather() and a step.backward(). An inner loop must "
    "run to its end, and the optimizer steps after it. To end training early, call job.stop() instead of `break`."
)


class Step:
    """Iterate over it for this worker's micro-batches. When that loop ends, gradients are the global batch's.

    Each further loop is another pass over the same micro-batches, which begins with no gradients again.
    `index` counts from 0 over the whole job.
    """

    def __init__(self, index: int, parts: StepParts) -> None:
        self.index = index
        self.epoch, micro_batches = parts.loader.feed.outline(index)
        self._parts, self._state = parts, StepState(index, [len(positions) for positions in micro_batches])
        self._pass: Pass | None = None
        self._gathers: list[GatherPass] = []  # Those that wait for a backward pass.
        self._stale: list[torch.Tensor] = []  # The leaves of those that can no longer have one.
        self._cleared: set[torch.Tensor] = set()  # The parameters whose gradients a later pass has cleared.
        self._unused: set[torch.Tensor] = set()  # Those of them whose gradients the script had done nothing with.
        self._updated: set[torch.optim.Optimizer] = set()

    @property
    def attempt(self) -> int:
        """Counts from 0, and rises when a lost worker makes one of the step's passes start over."""
        return self._state.attempt

    @property
    def loss(self) -> float:
        """The last finished pass's mean loss over the global batch, the same on every worker."""
        if self._state.outcome is None:
            raise UsageError("step.loss is known only after the inner loop, since it is the global batch's mean.")
        return self._state.outcome.loss

    @property
    def metrics(self) -> dict[str, float]:
        """The global batch's means of what finished passes gave to `average`, the same on every worker."""
        if not (self._pass and self._pass.over):
            raise UsageError("step.metrics is known only after the inner loop, since it covers the global batch.")
        return dict(self._state.metrics)

    @property
    def rows(self) -> slice:
        """The current micro-batch's place in the global batch, for indexing what `gather` has returned."""
        if self._pass is None or self._pass.number is None:
            raise UsageError("step.rows is known only inside the inner loop, `for batch in step`.")
        sizes, number = self._state.sizes, self._pass.number
        return slice(sum(sizes[:number]), sum(sizes[: number + 1]))

    def __iter__(self) -> Iterator[Any]:
        return self._begin_gradients().micro_batches()

    def average(self, **values: Any) -> None:
        """Count the current micro-batch's metrics toward `metrics`.

        A value is the micro-batch's mean, a tensor with an element for each sample or token, or `(mean, weight)`.
        """
        if self._pass is None or self._pass.number is None:
            raise UsageError("Call step.average() inside the inner loop, `for batch in step`.")
        self._pass.average(values)

    def gather(self, fn: Callable[[Any], Any]) -> Any:
        """Run `fn(batch)` on each micro-batch, and give every worker the results for the whole global batch.

        `fn` returns a tensor, or a tuple or a dictionary of tensors, which are joined along their first dimension.
        Pass a loss over them to `backward`, outside the inner loop. See docs/reference/passes.md.
        """
        if not callable(fn) or (self._pass and self._pass.number is not None):
            raise UsageError(
                "step.gather() takes the place of the inner loop. Call it outside that loop, with a function of a "
                "micro-batch, as in `embeddings = step.gather(lambda batch: model(batch[0]))`."
            )
        if self._parts.replicas.sharded:
            raise UsageError("step.gather() does not work with job.shard(). Use job.replicate().")
        self._start()
        gather = self._pass = GatherPass(self._parts, self._state, fn)
        outputs = gather.run()
        if torch.is_grad_enabled():
            self._gathers.append(gather)
        return outputs

    def backward(
        self,
        loss: torch.Tensor,
        *,
        weight: float | torch.Tensor | None = None,
        scaler: torch.amp.GradScaler | None = None,
    ) -> None:
        """Add the gradient of this micro-batch's mean loss. After `gather`, it takes the global batch's loss instead.

        `weight` is what a micro-batch's loss is the mean over, such as its count of tokens. By default it is the
        samples. With `scaler`, `step.loss` stays unscaled.
        """
        current = self._pass if self._pass and self._pass.number is not None else None
        if not (isinstance(current, GradientPass) or (current is None and self._gathers)):
            raise UsageError(
                "Call step.backward() inside the inner loop, `for batch in step`, or once after a step.gather() that "
                "is not under no_grad()."
            )
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            raise UsageError("step.backward() takes the mean loss: a tensor with one element.")
        if current is None and weight is not None:
            raise UsageError("After step.gather(), the loss is the whole global batch's, so it takes no weight=.")
        weight = None if weight is None else as_weight(weight, loss)
        if not loss.requires_grad:
            if weight is not None and weight == 0:
                return
            raise UsageError(
                "The loss given to step.backward() depends on no trainable parameter. Do not detach it or compute it "
                "under no_grad(). To leave a micro-batch out, give it weight=0 or no step.backward()."
            )
        if isinstance(current, GradientPass):
            current.backward(loss, weight, scaler)
        else:
            gathers, stale = self._gathers, self._stale
            whole_batch.backward(self._begin_gradients(), loss, scaler, gathers, stale, self._parts.replicas.parameters)

    def _start(self) -> None:
        if self._pass and not self._pass.over:
            raise UsageError(UNFINISHED)
        self._parts.on_start()

    def _begin_gradients(self) -> GradientPass:
        self._start()
        self._stale, self._gathers = [*self._stale, *(leaf for each in self._gathers for leaf in each.leaves)], []
        if outcome := self._state.outcome:
            parameters = self._parts.replicas.parameters
            self._cleared.update(cleared := [each for each in parameters if each.grad is not None])
            if not outcome.empty and math.isfinite(outcome.loss) and self._state.writes == count_writes(parameters):
                self._unused.update(cleared)
            else:
                self._unused.clear()
        self._pass = GradientPass(self._parts, self._state)
        return self._pass


def has_started(step: Step) -> bool:
    return step._pass is not None


def has_finished(step: Step) -> bool:
    """Whether a pass has given gradients, and none is in progress."""
    return bool(step._state.outcome and step._pass and step._pass.over)


def before_update(step: Step, optimizer: torch.optim.Optimizer) -> None:
    """Called when a tracked optimizer is about to step, outside any pass."""
    step._state.writes = None
    if step._cleared:
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        bare = optimizer not in step._updated and all(each.grad is None for each in parameters)
        if bare and not step._cleared.isdisjoint(parameters):
            raise UsageError(
                "An optimizer steps with no gradients, since each pass over a step clears those of the pass before. "
                "Call its step() right after the inner loop that is meant for it."
            )
        if not step._unused.isdisjoint(parameters):
            raise UsageError(
                "An optimizer steps after two passes over a step, but passes do not add up: the second has cleared "
                "the first one's gradients. Add the losses in one inner loop. If the first pass's gradients are not "
                "meant for this update, call zero_grad() between the two."
            )
    step._updated.add(optimizer)
    if step._state.outcome and step._state.outcome.empty:
        # Zero gradients would still apply momentum and decay. They stay until now because a GradScaler needs some.
        optimizer.zero_grad()
