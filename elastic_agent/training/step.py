"""One step of `job.steps`. It yields this rank's micro-batches, and starts over if a peer is lost meanwhile."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from elastic_agent.data.load_balance import Padded
from elastic_agent.data.loader import Loader
from elastic_agent.parallel.balancer import LoadBalancer
from elastic_agent.parallel.buffers import Buffers
from elastic_agent.parallel.ddp import Replicas
from elastic_agent.parallel.loss_scaling import LossWeights, Outcome, as_weight, nothing_if_weightless
from elastic_agent.protocol.batches import BatchPlan
from elastic_agent.protocol.errors import UsageError
from elastic_agent.recovery.session import Session
from elastic_agent.recovery.standalone import Standalone
from elastic_agent.recovery.state import Tracked

UNFINISHED = (
    "The inner loop, `for batch in step`, must run to its end once in every step, and the optimizer steps after it. "
    "To end training early, call job.stop() instead of `break`."
)


@dataclass(frozen=True)
class StepParts:
    """What every step of a loop works with."""

    plan: BatchPlan
    session: Session | Standalone
    loader: Loader
    replicas: Replicas
    buffers: Buffers
    balancer: LoadBalancer
    tracked: Tracked
    seed: Callable[..., None]
    on_start: Callable[[], None]
    # Given the step's loss, and whether all ranks have one model of device. If it says no, the inner loop runs again.
    accepts: Callable[[float, bool], bool]
    device_code: int  # Stands for the model of this rank's device, in 16 bits.


class Step:
    """Iterate over it for this worker's micro-batches. When that loop ends, gradients are the global batch's.

    `index` counts from 0 over the whole job. `attempt` counts from 0 too, and rises when a lost worker makes
    the inner loop start over.
    """

    def __init__(self, index: int, parts: StepParts) -> None:
        self.index = index
        self.epoch, micro_batches = parts.loader.feed.outline(index)
        self.attempt = 0
        self._parts = parts
        self._sizes = [len(positions) for positions in micro_batches]
        self._samples = sum(self._sizes)
        self._started = False
        self._outcome: Outcome | None = None
        self._weights: LossWeights
        self._number: int | None = None
        self._mine = range(0)
        self._backward_due = False

    @property
    def loss(self) -> float:
        """The mean loss over the global batch, the same on every worker."""
        if self._outcome is None:
            raise UsageError("step.loss is known only after the inner loop, since it is the global batch's mean.")
        return self._outcome.loss

    def backward(
        self,
        loss: torch.Tensor,
        *,
        weight: float | torch.Tensor | None = None,
        scaler: torch.amp.GradScaler | None = None,
    ) -> None:
        """Add the gradient of this micro-batch's mean loss.

        `weight` is what that is the mean over, such as its count of tokens. By default it is the samples.
        With `scaler`, `step.loss` stays unscaled.
        """
        number, group = self._number, self._parts.session.group
        if number is None:
            raise UsageError("Call step.backward() inside the inner loop, `for batch in step`.")
        if not self._backward_due:
            raise UsageError("step.backward() was called twice for one micro-batch. Add the losses and call it once.")
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            raise UsageError("step.backward() takes the micro-batch's mean loss: a tensor with one element.")
        weight = None if weight is None else as_weight(weight, loss)
        if not loss.requires_grad:
            # Left to torch, this would fail or pass with the split, since a rank's last loss gets a graph from DDP.
            if weight is not None and weight == 0:
                return
            raise UsageError(
                "The loss given to step.backward() depends on no trainable parameter. Do not detach it or compute it "
                "under no_grad(). To leave a micro-batch out, give it weight=0 or no step.backward()."
            )
        self._backward_due = False
        try:
            if number in self._mine:
                weighted = (scaler.scale(loss) if scaler else loss) * self._weights.add(number, loss, weight)
            else:  # Padding.
                self._weights.prepare()
                weighted, weight = loss * 0, 0
            with nothing_if_weightless(weighted, weight):
                self._parts.replicas.backward(weighted, number, last=number == self._mine.stop - 1)
        except RuntimeError:
            if not group.aborted:
                raise

    def __iter__(self) -> Iterator[Any]:
        if self._started:
            raise UsageError(UNFINISHED)
        self._started = True
        self._parts.on_start()
        return self._micro_batches()

    def _micro_batches(self) -> Iterator[Any]:
        parts, trial = self._parts, self._parts.buffers.trial
        trained, caches = parts.tracked.trained_buffers, parts.tracked.cached_buffers
        trial.begin_step(trained + caches)
        while True:
            group = parts.session.group
            unit = parts.tracked.weight_unit if self.index else None
            self._weights = LossWeights(self._sizes, group, unit, parts.replicas.bitwise)
            parts.buffers.begin(trained, len(self._sizes))
            parts.replicas.begin(group, len(self._sizes))
            portion = parts.balancer.begin(group)
            self._mine = portion.numbers(len(self._sizes))
            if parts.replicas.sharded:
                portion = Padded(portion.rank, portion.costs)
            for number, batch in parts.loader.micro_batches(self.index, portion):
                if group.aborted:
                    break
                parts.seed(self.index, "micro-batch", number)
                self._number, self._backward_due = number, True
                with contextlib.nullcontext() if number in self._mine else parts.buffers.unchanged():
                    yield batch
                self._number = None
                if self._backward_due and parts.replicas.sharded:
                    raise UsageError(
                        "With job.shard(), every micro-batch needs step.backward(), since all ranks take part in each "
                        "backward pass. To leave one out, pass `loss * 0`."
                    )
                parts.buffers.after_micro_batch(number, self._sizes[number])
            if (sums := self._commit()) is not None:
                uses, weights, seconds, changes, devices, buffers = sums.split(self._lengths)
                outcome = self._weights.outcome(weights)
                if trial.is_over(changes, trained, caches) and parts.accepts(outcome.loss, _are_alike(devices)):
                    break
            parts.buffers.roll_back()
            trial.begin_again()
            self.attempt += 1
        parts.replicas.drop_unused(uses)
        self._correct_gradients(outcome.correction)
        parts.balancer.observe(self._sizes, seconds)
        parts.buffers.apply(buffers, self._samples)
        parts.tracked.weight_unit, self._outcome = outcome.unit, outcome
        parts.seed(self.index, "after")

    def _commit(self) -> torch.Tensor | None:
        """Finishes the gradient's all-reduce and passes the step's commit point. None means: redo the step."""
        parts, group = self._parts, self._parts.session.group
        parts.balancer.stopwatch.stop()
        try:
            if not group.aborted:
                self._weights.prepare()
                parts.replicas.finish()
            group.confirm()
            inputs = [
                parts.replicas.allreduce_input(),
                self._weights.allreduce_input(),
                parts.balancer.allreduce_input(),
            ]
            powers = [parts.device_code**power for power in range(3)]
            inputs += [parts.buffers.trial.changes(), torch.tensor(powers, dtype=torch.float64, device="cpu")]
            buffers = parts.buffers.allreduce_inputs(group)
        except RuntimeError as error:
            if not group.aborted:
                raise
            return parts.session.recover(error)
        self._lengths = [*map(len, inputs), sum(map(len, buffers))]
        return parts.session.agree("step", torch.cat([*inputs, *buffers]))

    @torch.no_grad()
    def _correct_gradients(self, factor: float) -> None:
        for parameter in self._parts.replicas.parameters if factor != 1 else ():
            if parameter.grad is not None:
                parameter.grad.mul_(factor)


def _are_alike(sums: torch.Tensor) -> bool:
    """Takes the count, the sum and the sum of squares of the ranks' codes. Equal ones have no variance."""
    count, total, squares = map(int, sums.tolist())
    return count * squares == total**2


def has_started(step: Step) -> bool:
    return step._started


def has_finished(step: Step) -> bool:
    return step._outcome is not None


def is_empty(step: Step) -> bool:
    """Whether all of the step's micro-batches had a weight of zero."""
    return step._outcome is not None and step._outcome.empty
