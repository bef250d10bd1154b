"""Runs a rank's pieces of each batch, and redoes a step that a loss has interrupted.

Lightning's loop never sees a loss. A rank that has regrouped in mid-step goes on with the pieces that it has, as far as
the gradients' reduction. There all survivors run the step's batches again, newly dealt, and with no batch hooks.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from elastic_agent import torch_private
from elastic_agent.checkpoint.fingerprint import fingerprint
from elastic_agent.data import seeds
from elastic_agent.integrations import batches
from elastic_agent.integrations.in_place.rollback import Rollback
from elastic_agent.integrations.lightning import losses, metric_states
from elastic_agent.integrations.lightning.dealing import BatchPart
from elastic_agent.integrations.lightning.step_state import ManualStepState, StepState
from elastic_agent.integrations.patching import Call, changed

if TYPE_CHECKING:
    from elastic_agent.integrations.lightning.fit import Fit


class _Interrupted(BaseException):
    """Leaves a `training_step` that optimizes by hand. The script's own handlers must not catch it."""


class _Batch(NamedTuple):
    number: int
    arguments: tuple[Any, ...]
    before: StepState


class Steps:
    """`forward` and `backward` are the methods of the script's own strategy."""

    def __init__(self, fit: Fit, forward: Call, backward: Call) -> None:
        self._fit, self._plain_forward, self._plain_backward = fit, forward, backward
        self._trainer, self._strategy, self._module = fit.trainer, fit.trainer.strategy, fit.trainer.lightning_module
        self.losses: list[torch.Tensor] = []
        self._batches: list[_Batch] = []  # Those of the step in progress.
        self._pieces: list[BatchPart] = []
        self._arguments: tuple[Any, ...] = ()
        self._before: StepState | None = None
        self._redone = False  # Whether the batch that Lightning holds is no longer this rank's.
        # Under manual optimization: the global step at the last backward pass, and whether that pass was reduced.
        self._backward_at, self._shared = -1, True
        self._passes = 0  # How many backward passes the present call has finished.
        self._updates = False  # Whether `training_step` changes frozen parameters.

    @property
    def accumulates_by_hand(self) -> bool:
        """Whether a `training_step` has left gradients for a later one to apply."""
        return bool(0 < self._trainer.global_step == self._backward_at)

    def begin(self, number: int, again: bool = False) -> None:
        """Collective, in place. Deals the step that begins with the batch of this number among the present ranks."""
        assert self._fit.live
        self._batches, self._redone = [], again
        place, _ = self._fit.live.meet()
        if self._strategy.reduced is None and self.accumulates_by_hand and not self._shared:
            self._fit.live.restart("its training_step had accumulated gradients that no other worker has")
        if again or place != self._fit.rounds.place:
            self._fit.live.deal(place, number)
        if self._strategy.reduced is None and not self._fit.live.regrouped:
            self._strategy.wrap()

    def training_step(self, batch: Any, arguments: tuple[Any, ...]) -> Any:
        """Lightning's loop sees the first of this rank's pieces of a batch. `backward` runs the others."""
        number = self._trainer.fit_loop.batch_idx
        if not self._fit.live:
            return self._first_piece(number, arguments, batch)
        if not self._module.automatic_optimization:
            return self._by_hand(number, arguments, batch)
        # An optimizer such as LBFGS runs one batch several times.
        earlier = [each for each in self._batches if each.number < number]
        self._batches = [*earlier, _Batch(number, arguments, before := StepState(self._module, buffers=not earlier))]
        return self._first_piece(number, arguments, batch, before)

    def backward(self, loss: torch.Tensor, *arguments: Any, **options: Any) -> Any:
        def backward(tensor: torch.Tensor) -> Any:
            return self._plain_backward(tensor, *arguments, **options)

        done = self._all_pieces(loss, backward)
        if self._module.automatic_optimization:
            return self._redo(backward) if done is None else done
        if done is None:
            raise _Interrupted
        self._backward_at, self._shared = self._trainer.global_step, not self._strategy.blocked
        self._passes += 1
        return done

    def sync_buffers(self, before: StepState | None = None) -> None:
        """Runs DDP's collectives ahead of its forward pass, so that a loss in them repeats no code of the script."""

        def sync() -> None:
            if self._strategy.reduced is not None:
                torch_private.sync_before_forward(self._strategy.model)

        if self._fit.live and self._strategy.reduced is not None:
            before = before or (StepState(self._module) if self._strategy.model.require_forward_param_sync else None)
            self._fit.live.retried(sync, before.put_back if before else None)
        else:
            sync()

    def _by_hand(self, number: int, arguments: tuple[Any, ...], batch: Any) -> Any:
        """Runs `training_step` again after a loss in one of its backward passes."""
        assert self._fit.live
        step, accumulated, self._passes = self._trainer.global_step, self.accumulates_by_hand, 0
        while True:
            before = ManualStepState(self._trainer, self._updates)
            with contextlib.suppress(_Interrupted):
                return self._first_piece(number, arguments, batch)
            began = self._passes or self._trainer.global_step != step or self._updates
            if accumulated or (began and not before.has_weights):
                self._fit.live.restart("its training_step optimizes by hand, and had done a part of its step")
            before.put_back()
            self.losses, self._backward_at, self._passes = [], -1, 0
            self.begin(number, again=True)
            next(self._fit.rounds)

    def _redo(self, backward: Call) -> Any:
        """Computes the step's gradient and buffers again. All else stays as the first run left it."""
        module, step, done = self._module, self._batches, None
        if self._updates and self._fit.live:
            self._fit.live.restart("its training_step changes parameters, and had begun its step")
        after, numbers = Rollback([module], modules=[module]), StepState(module, buffers=False)
        with metric_states.unchanged(self._trainer):
            while done is None:
                self.begin(step[0].number, again=True)
                self.losses = []
                module.zero_grad(set_to_none=True)
                for each in step:
                    next(self._fit.rounds)
                    each.before.put_back()
                    with self._going_back(step[-1].number - each.number):
                        loss = self._loss_of(self._first_piece(each.number, each.arguments, None))
                        done = self._all_pieces(loss, backward)
        buffers = StepState(module).buffers_unlike(step[0].before)  # The first run's may be of another rank's samples.
        after.restore()
        numbers.put_back()
        buffers.put_back()
        self._batches = step
        return done

    @contextlib.contextmanager
    def _going_back(self, count: int) -> Iterator[None]:
        """Shows the script the batch that was `count` batches ago, whose gradient only accumulates."""
        progress = self._trainer.fit_loop.epoch_loop.batch_progress
        with (
            changed(progress.total, ready=progress.total.ready - count),
            changed(progress.current, ready=progress.current.ready - count),
            self._strategy.block_backward_sync() if count else contextlib.nullcontext(),
        ):
            yield

    def _first_piece(self, number: int, arguments: tuple[Any, ...], batch: Any, before: StepState | None = None) -> Any:
        self._pieces, self._arguments = self._fit.rounds.read[number][0], arguments
        self.sync_buffers(before)
        self._before = StepState(self._module) if len(self._pieces) > 1 else None
        with self._watching():
            return self._forward(self._on_device(self._pieces[0]) if self._redone else batch, self._pieces[0])

    def _all_pieces(self, loss: torch.Tensor, backward: Call) -> Any:
        """Returns None if the gradients were due to be reduced, and the ranks have regrouped since the step began."""
        # Each piece stands for a worker. All begin alike, and rank 0's buffers are the ones that DDP keeps.
        fit, before, self._before = self._fit, self._before, None
        after = before and StepState(self._module)
        for piece in self._pieces:
            if before and piece is not self._pieces[0]:
                before.put_back()
                loss = self._loss_of(self._forward(self._on_device(piece), piece))
            self.losses.append(loss.detach().sum())
            if fit.job and not (fit.limited or batches.wanted):
                fit.terms.mean = fit.terms.mean and losses.is_a_mean_of_samples(loss)
            weighted = loss if piece.weight == 1 else loss * piece.weight
            reduces = piece is self._pieces[-1] and not self._strategy.blocked
            done = self._reduce(weighted, backward, after) if reduces else backward(weighted)
        if after and (done is None or not reduces):
            after.put_back()
        return done

    def _reduce(self, loss: torch.Tensor, backward: Call, after: StepState | None) -> Any:
        strategy, live = self._strategy, self._fit.live

        def work() -> Any:
            if live and strategy.reduced is None:
                return None
            done = backward(loss)
            if after:
                after.put_back()
            # DDP does not know the parameters that were thawed inside this very step.
            for late in (
                (each for each in strategy.trainable() if each not in strategy.reduced) if strategy.reduced else ()
            ):
                late.grad = strategy.reduce(torch.zeros_like(late) if late.grad is None else late.grad)
            if live and batches.wanted:  # Rank 0 may be gone by the next step, and no other has run its micro-batch.
                with torch.no_grad(), changed(strategy.model, require_forward_param_sync=True):
                    torch_private.sync_before_forward(strategy.model)
            return done

        return live.retried(work) if live else work()

    def _forward(self, batch: Any, piece: BatchPart) -> Any:
        if piece.seed is not None:
            seeds.seed_all(piece.seed, self._strategy.root_device)
        with contextlib.ExitStack() as stack:
            stack.enter_context(changed(self._module, _current_fx_name="training_step"))
            if piece is not self._pieces[-1]:
                stack.enter_context(self._strategy.block_backward_sync())
            if not piece.weight:
                stack.enter_context(metric_states.unchanged(self._trainer))
            output = self._fit.once("training_step", lambda: self._plain_forward(batch, *self._arguments))
        self._fit.check_output(output)
        return output

    def _on_device(self, piece: BatchPart) -> Any:
        batch = self._module._on_before_batch_transfer(self._strategy.precision_plugin.convert_input(piece.batch))
        batch = self._strategy.batch_to_device(batch, dataloader_idx=0)
        self._trainer._results.batch, self._trainer._results.batch_size = batch, None
        return batch

    def _loss_of(self, output: Any) -> Any:
        return (output["loss"] if isinstance(output, Mapping) else output) / self._trainer.accumulate_grad_batches

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        """Surrounds a call of `training_step`, and notes whether that changes a frozen parameter."""
        looks = self._fit.job and not self._fit.limited
        frozen = [each for each in self._module.parameters() if not each.requires_grad] if looks else []
        before = frozen and fingerprint(frozen, ())
        try:
            yield
        finally:
            self._updates |= bool(frozen) and fingerprint(frozen, ()) != before
            self._fit.terms.updates |= self._updates and self._module.automatic_optimization
