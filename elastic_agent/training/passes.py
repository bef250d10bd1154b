"""A pass goes through a step's micro-batches and ends at a commit point. It starts over if a peer is lost meanwhile.

What the script does between two passes therefore happens once, whenever a loss comes.
"""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from elastic_agent import torch_private
from elastic_agent.comm.process_group import Group
from elastic_agent.data.load_balance import Padded, Portion
from elastic_agent.data.loader import Loader
from elastic_agent.parallel.balancer import LoadBalancer
from elastic_agent.parallel.buffers import Buffers
from elastic_agent.parallel.ddp import Replicas
from elastic_agent.parallel.loss_scaling import LossWeights, Outcome, Weight, nothing_if_weightless
from elastic_agent.protocol.batches import BatchPlan
from elastic_agent.protocol.errors import PeerLost, UsageError
from elastic_agent.recovery.session import Session
from elastic_agent.recovery.standalone import Standalone
from elastic_agent.recovery.state import Tracked
from elastic_agent.training.averages import Averages
from elastic_agent.training.guards import inner_loop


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
    on_start: Callable[[], None]  # Called as each pass begins.
    on_end: Callable[[], None]  # Called as each pass ends.
    # Given a pass's loss, and whether all ranks have one model of device. If it says no, the pass runs again.
    accepts: Callable[[float, bool], bool]
    device_code: int  # Stands for the model of this rank's device, in 16 bits.
    device: torch.device


@dataclass
class StepState:
    """What the passes of one step share."""

    index: int
    sizes: list[int]  # The samples in each micro-batch.
    attempt: int = 0
    passes: int = 0  # How many have begun.
    outcome: Outcome | None = None  # That of the last pass that gave gradients.
    writes: int | None = None  # `count_writes` as that pass ended, until an optimizer steps.
    share: tuple[Group, Portion] | None = None
    metrics: dict[str, float] = field(default_factory=dict)


class Pass(abc.ABC):
    """Subclasses say what a pass produces, and what they add to its commit point for that."""

    def __init__(self, parts: StepParts, step: StepState) -> None:
        self._parts, self._step = parts, step
        # Stored jobs depend on the first pass's seeds, whose position has no number for the pass.
        self._position = (step.passes,) if step.passes else ()
        if step.passes:
            parts.loader.expect_passes()
        step.passes += 1
        self.number: int | None = None  # The micro-batch that the script is working on.
        self._mine = range(0)
        self.over = False

    def seed(self, number: int) -> None:
        self._parts.seed(self._step.index, "micro-batch", number, *self._position)

    def average(self, values: Mapping[str, Any]) -> None:
        if self.number is not None and self.number in self._mine:
            self._averages.add(self.number, self._step.sizes[self.number], values, "step.average()")

    def micro_batches(self) -> Iterator[Any]:
        parts, step, trial = self._parts, self._step, self._parts.buffers.trial
        trained, caches = parts.tracked.trained_buffers, parts.tracked.cached_buffers
        trial.begin_step(trained + caches)
        while True:
            group = parts.session.group
            if self._position:
                _check_all_go_on(group)
            parts.buffers.begin(trained, len(step.sizes))
            self._averages = Averages(len(step.sizes))
            self._begin(group)
            for number, batch in parts.loader.micro_batches(step.index, self._take_share(group)):
                if group.aborted:
                    break
                self.seed(number)
                self.number = number
                padding = contextlib.nullcontext() if number in self._mine else parts.buffers.unchanged()
                with padding, inner_loop.body(), parts.replicas.during("pass"):
                    yield batch
                self.number = None
                self._after_micro_batch()
                parts.buffers.after_micro_batch(number, step.sizes[number])
            if (sums := self._commit(group)) is not None:
                seconds, changes, lengths, *own = sums.split(self._lengths)
                means = self._averages.combine(lengths, lambda values: parts.session.agree("step", values))
                if means is not None and trial.is_over(changes, trained, caches) and self._end(own):
                    step.metrics |= means
                    break
            parts.buffers.roll_back()
            trial.begin_again()
            step.attempt += 1
        if not self._position:  # Only the first pass is sure to have used the balancer's current split.
            parts.balancer.observe(step.sizes, seconds)
        parts.on_end()
        self.over = True
        parts.seed(step.index, "after", *self._position)

    @abc.abstractmethod
    def _begin(self, group: Group) -> None:
        """Begins an attempt."""

    def _after_micro_batch(self) -> None:  # noqa: B027
        """Checks what the script did with a micro-batch."""

    @abc.abstractmethod
    def _exchange(self, group: Group) -> list[torch.Tensor]:
        """Finishes the pass's collectives, and returns the vectors to sum at its commit point."""

    @abc.abstractmethod
    def _end(self, sums: list[torch.Tensor]) -> bool:
        """Takes the sums of those vectors, and makes the result final. Returns False to run the pass again."""

    def _take_share(self, group: Group) -> Portion:
        """Starts the clock, and returns this rank's portion, which only a new group changes within a step."""
        parts, step = self._parts, self._step
        portion = parts.balancer.begin(group, parts.session.portion() if isinstance(parts.session, Session) else None)
        if step.share and step.share[0] is group:
            portion = step.share[1]
        step.share, self._mine = (group, portion), portion.numbers(len(step.sizes))
        if parts.replicas.sharded:
            return Padded(portion.rank, portion.costs)
        if isinstance(parts.session, Session):
            parts.session.idle, parts.session.someone_idle = not self._mine, portion.spares_a_rank(len(step.sizes))
        return portion

    def _commit(self, group: Group) -> torch.Tensor | None:
        """Passes the commit point, and returns its sums. None means: redo the pass."""
        parts = self._parts
        parts.balancer.stopwatch.stop()
        try:
            own = self._exchange(group)
            inputs = [parts.balancer.allreduce_input(), parts.buffers.trial.changes(), self._averages.lengths(), *own]
        except RuntimeError as error:
            if not group.aborted:
                raise
            return parts.session.recover(error)
        self._lengths = list(map(len, inputs))
        return parts.session.agree("step", torch.cat(inputs))


class GradientPass(Pass):
    """Begins with no gradients, and ends with the global batch's on every rank."""

    _backward_done = False

    def backward(self, loss: torch.Tensor, weight: Weight | None, scaler: torch.amp.GradScaler | None) -> None:
        """Adds the gradient of the current micro-batch's mean loss."""
        if self._backward_done:
            raise UsageError("step.backward() was called twice for one micro-batch. Add the losses and call it once.")
        assert self.number is not None
        self._backward_done = True
        with self._until_aborted():
            if self.number in self._mine:
                weighted = (scaler.scale(loss) if scaler else loss) * self._weights.add(self.number, loss, weight)
            else:  # Padding.
                self._weights.prepare()
                weighted, weight = loss * 0, 0
            with nothing_if_weightless(weighted, weight):
                self._accumulate(weighted)

    def backward_from(self, terms: list[torch.Tensor], loss: torch.Tensor) -> None:
        """Adds the gradient of `terms` as it is. It is the current micro-batch's part of a whole batch's `loss`."""
        assert self.number is not None
        with self._until_aborted():
            self._weights.add(self.number, loss, None)
            if terms:
                self._accumulate(sum(terms[1:], terms[0]))

    def _accumulate(self, loss: torch.Tensor) -> None:
        assert self.number is not None
        self._parts.replicas.backward(loss, self.number, last=self.number == self._mine.stop - 1)

    @contextlib.contextmanager
    def _until_aborted(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError:
            if not self._parts.session.group.aborted:
                raise

    def _begin(self, group: Group) -> None:
        parts, step = self._parts, self._step
        unit = parts.tracked.weight_unit if step.index > parts.plan.first_step else None
        self._weights = LossWeights(step.sizes, group, unit, parts.replicas.bitwise)
        self._backward_done = False
        if step.outcome and parts.replicas.bitwise:  # The script may have kept views of an earlier pass's sums.
            parts.replicas.release()
        parts.replicas.begin(group, len(step.sizes))

    def _after_micro_batch(self) -> None:
        if self._parts.replicas.sharded and not self._backward_done:
            raise UsageError(
                "With job.shard(), every micro-batch needs step.backward(), since all ranks take part in each "
                "backward pass. To leave one out, pass `loss * 0`."
            )
        self._backward_done = False

    def _exchange(self, group: Group) -> list[torch.Tensor]:
        parts = self._parts
        if not group.aborted:
            self._weights.prepare()
            parts.replicas.finish()
        group.confirm()
        powers = torch.tensor([parts.device_code**power for power in range(3)], dtype=torch.float64, device="cpu")
        inputs = [parts.replicas.allreduce_input(), self._weights.allreduce_input(), powers]
        return [*inputs, torch.cat([powers[:0], *parts.buffers.allreduce_inputs(group)])]

    def _end(self, sums: list[torch.Tensor]) -> bool:
        parts, step = self._parts, self._step
        uses, weights, devices, buffers = sums
        outcome = self._weights.outcome(weights)
        if not parts.accepts(outcome.loss, _are_alike(devices)):
            return False
        parts.replicas.drop_unused(uses)
        self._correct_gradients(outcome.correction)
        parts.buffers.apply(buffers, sum(step.sizes))
        parts.tracked.weight_unit = max(outcome.unit, parts.tracked.weight_unit if step.outcome else 0.0)
        step.outcome, step.writes = outcome, count_writes(parts.replicas.parameters)
        return True

    @torch.no_grad()
    def _correct_gradients(self, factor: float) -> None:
        for parameter in self._parts.replicas.parameters if factor != 1 else ():
            if parameter.grad is not None:
                parameter.grad.mul_(factor)


def count_writes(parameters: list[torch.nn.Parameter]) -> int:
    """Returns a number that changes when a weight or a gradient is changed in place, or all gradients are cleared."""
    tensors = (tensor for each in parameters if (grad := each.grad) is not None for tensor in (each, grad))
    return sum(1 + torch_private.write_count(tensor) for tensor in tensors)


def _check_all_go_on(group: Group) -> None:
    """Raises if a peer has ended the step instead. No other small all-reduce has one byte, so the two do not match."""
    with contextlib.suppress(PeerLost):  # The pass finds the group aborted, and recovers.
        group.sum(torch.zeros(1, dtype=torch.uint8, device="cpu"))


def _are_alike(sums: torch.Tensor) -> bool:
    """Takes the count, the sum and the sum of squares of the ranks' codes. Equal ones have no variance."""
    count, total, squares = map(int, sums.tolist())
    return count * squares == total**2
