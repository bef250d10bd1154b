"""Subclasses Lightning's strategies and cluster environment, so that each rank can run several pieces of a batch.

The subclasses are made at run time, since Lightning has two names and a script may bring a strategy of its own.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch

from elastic_agent.checkpoint.strides import match_strides
from elastic_agent.data import seeds
from elastic_agent.integrations.lightning import folders, metric_states, saves
from elastic_agent.integrations.lightning.extras import StepState
from elastic_agent.integrations.patching import changed
from elastic_agent.recovery import restart_client

if TYPE_CHECKING:
    from elastic_agent.integrations.lightning.dealing import BatchPart
    from elastic_agent.integrations.lightning.fit import Fit


def extend(strategy: Any) -> None:
    if not hasattr(strategy, "fitting"):
        strategy.__class__ = _for_a_trainer(among_all_workers(strategy.__class__))


@functools.cache
def among_all_workers(base: Any) -> Any:
    """Lightning takes the world size to be devices times nodes, and nodes may have unequal numbers of workers.

    The subclass serves as a strategy or as a cluster environment, whichever `base` is.
    """
    if base.__module__ == __name__:
        return base

    class Elastic(base):  # type: ignore[misc]
        def validate_settings(self, num_devices: int, num_nodes: int) -> None:
            pass

        @property
        def distributed_sampler_kwargs(self) -> Any:
            return super().distributed_sampler_kwargs | {"num_replicas": self.world_size}

        def __reduce_ex__(self, protocol: object) -> Any:
            """A loader's processes may get a copy of the Trainer, and could not import this class."""
            state: Any = self.__getstate__() or {}
            return object.__new__, (base,), {key: value for key, value in state.items() if key != "fitting"}

    Elastic.__name__ = base.__name__
    return Elastic


@functools.cache
def _for_a_trainer(base: Any) -> Any:
    class Elastic(base):  # type: ignore[misc]
        model: Any
        fitting: Fit | None = None
        _before: StepState | None = None
        _reduced: frozenset[torch.Tensor] | None = None  # The parameters that DDP knows.

        def setup_environment(self) -> None:
            super().setup_environment()
            if self.fitting and self.fitting.job:
                folders.keep_logs(self.fitting.trainer, self.fitting.ours.get("logs"))

        def setup(self, trainer: Any) -> None:
            super().setup(trainer)
            folders.use_this_nodes(trainer)
            if self.fitting:
                self.fitting.set_up()

        def load_checkpoint(self, checkpoint_path: Any, *args: Any, **options: Any) -> Any:
            """The job's checkpoint bypasses CheckpointIO and `weights_only`, which are for the script's own files."""
            fit = self.fitting if self.fitting and checkpoint_path == self.fitting.file else None
            checkpoint = fit.state if fit else super().load_checkpoint(checkpoint_path, *args, **options)
            folders.follow(self.lightning_module.trainer, checkpoint, reuse=fit is not None)
            return saves.completed(checkpoint, self.lightning_module) if fit else checkpoint

        def load_optimizer_state_dict(self, checkpoint: Any) -> None:
            if self.fitting and "groups" in self.fitting.ours:
                self.fitting.extras.add_groups(self.fitting.ours)
            super().load_optimizer_state_dict(checkpoint)
            for optimizer in self.optimizers:
                match_strides(optimizer)

        def save_checkpoint(self, checkpoint: Any, filepath: Any, **options: Any) -> None:
            """After training, every node writes the file, since the script may go on to load it on every rank."""
            folders.note_origin(checkpoint)
            super().save_checkpoint(checkpoint, filepath, **options)
            finished = restart_client.current() and self.lightning_module.trainer.state.finished
            if finished and folders.is_local(filepath) and not self.is_global_zero and self.local_rank == 0:
                self.checkpoint_io.save_checkpoint(checkpoint, filepath, **options)

        def configure_ddp(self) -> None:
            super().configure_ddp()
            self._reduced = frozenset(self._trainable())

        def on_train_start(self) -> None:
            super().on_train_start()
            if self.fitting:
                self.fitting.start_training()

        def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
            """DDP reduces what was trainable when it was made, so it is made again when layers thaw or freeze."""
            super().on_train_batch_start(batch, batch_idx)
            if self._reduced is not None:
                now = frozenset(self._trainable())
                if not (now <= self._reduced if self.model.find_unused_parameters else now == self._reduced):
                    self.model = self.model.module
                    self.configure_ddp()

        def training_step(self, batch: Any, *args: Any) -> Any:
            """Lightning's loop sees the first of this rank's pieces of a batch. `backward` runs the others."""
            if not self.fitting:
                return super().training_step(batch, *args)
            self._pieces, self._arguments = self.fitting.pieces(), args
            self._before = StepState(self.lightning_module) if len(self._pieces) > 1 else None
            with self.fitting.watching():
                return self._forward(batch, self._pieces[0])

        def backward(self, closure_loss: Any, optimizer: Any, *args: Any, **options: Any) -> Any:
            if not self.fitting:
                return super().backward(closure_loss, optimizer, *args, **options)
            module, trainer, loss = self.lightning_module, self.fitting.trainer, closure_loss
            # Each piece stands for a worker. All begin alike, and rank 0's buffers are the ones that DDP keeps.
            after = self._before and StepState(module)
            for piece in self._pieces:
                if self._before and piece is not self._pieces[0]:
                    self._before.put_back()
                    if self._reduced is not None:
                        self.model.require_forward_param_sync = True
                    batch = module._on_before_batch_transfer(self.precision_plugin.convert_input(piece.batch))
                    batch = self.batch_to_device(batch, dataloader_idx=0)
                    trainer._results.batch, trainer._results.batch_size = batch, None
                    with changed(module, _current_fx_name="training_step"):
                        output = self._forward(batch, piece)
                    loss = (output["loss"] if isinstance(output, Mapping) else output) / trainer.accumulate_grad_batches
                self.fitting.add_loss(loss)
                done = super().backward(loss if piece.weight == 1 else loss * piece.weight, optimizer, *args, **options)
            if after:
                after.put_back()
            self._before = None
            # DDP does not know the parameters that were thawed inside this very step.
            for late in (each for each in self._trainable() if each not in self._reduced) if self._reduced else ():
                late.grad = self.reduce(torch.zeros_like(late) if late.grad is None else late.grad)
            return done

        def all_gather(self, *args: Any, **options: Any) -> Any:
            gather = super().all_gather
            return self.fitting.note_gathering(gather, *args, **options) if self.fitting else gather(*args, **options)

        def _forward(self, batch: Any, piece: BatchPart) -> Any:
            assert self.fitting
            if piece.seed is not None:
                seeds.seed_all(piece.seed, self.root_device)
            with contextlib.ExitStack() as stack:
                if piece is not self._pieces[-1] and self._reduced is not None:
                    stack.enter_context(self.block_backward_sync())
                if not piece.weight:
                    stack.enter_context(metric_states.unchanged(self.fitting.trainer))
                output = super().training_step(batch, *self._arguments)
            self.fitting.check_output(output)
            return output

        def _trainable(self) -> list[torch.Tensor]:
            return [each for each in self.lightning_module.parameters() if each.requires_grad]

    Elastic.__name__ = base.__name__
    return Elastic
