"""Subclasses Lightning's strategies and cluster environment, for several pieces of a batch and for changing ranks.

The subclasses are made at run time, since Lightning has two names and a script may bring a strategy of its own.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from lightning_utilities.core.rank_zero import rank_zero_only
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from elastic_agent import torch_private
from elastic_agent.checkpoint.strides import match_strides
from elastic_agent.integrations.lightning import folders, saves
from elastic_agent.integrations.patching import Call, changed
from elastic_agent.recovery import restart_client

if TYPE_CHECKING:
    from elastic_agent.integrations.lightning.fit import Fit

# Their broadcasts are of values that every rank has, so any rank can stand in for the source.
_OWN_CODE = ("lightning.", "pytorch_lightning.", "elastic_agent.")


def extend(strategy: Any) -> None:
    if not hasattr(strategy, "fitting"):
        strategy.__class__ = _for_a_trainer(_with_retries(among_all_workers(strategy.__class__)))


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

        def set_world_ranks(self) -> None:
            super().set_world_ranks()
            if (job := restart_client.current()) and job.joining:
                # A newcomer sets up as a world of one, and must open no logger.
                rank_zero_only.rank = max(1, self.global_rank)  # type: ignore[attr-defined]

        def __reduce_ex__(self, protocol: object) -> Any:
            """A loader's processes may get a copy of the Trainer, and could not import this class."""
            state: Any = self.__getstate__() or {}
            return object.__new__, (base,), {key: value for key, value in state.items() if key != "fitting"}

    Elastic.__name__ = base.__name__
    return Elastic


@functools.cache
def _with_retries(base: Any) -> Any:
    """In place, each of a strategy's collectives is repeated among the survivors if a loss interrupts it."""

    class Elastic(base):  # type: ignore[misc]
        fitting: Fit | None = None

        def barrier(self, *args: Any, **options: Any) -> None:
            self._retried(super().barrier, *args, **options)

        def reduce_boolean_decision(self, *args: Any, **options: Any) -> Any:
            return self._retried(super().reduce_boolean_decision, *args, **options)

        def all_gather(self, *args: Any, **options: Any) -> Any:
            gather = functools.partial(self._retried, super().all_gather)
            return self.fitting.note_gathering(gather, *args, **options) if self.fitting else gather(*args, **options)

        def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
            reduce = super().reduce
            if not (torch.is_tensor(tensor) and dist.is_initialized() and dist.get_backend() == "elastic"):
                return reduce(tensor, group, reduce_op)
            # Lightning asks any backend but gloo for the mean, and ours may be gloo underneath.
            mean, group = str(reduce_op).lower() in ("mean", "avg"), None if group is dist.group.WORLD else group

            def work() -> Any:
                result = reduce(tensor.detach().clone(), group, "sum" if mean else reduce_op)
                return result / dist.get_world_size(group) if mean else result

            tensor.data.copy_(self._retried(work))
            return tensor

        def broadcast(self, obj: Any, src: int = 0) -> Any:
            broadcast, live = super().broadcast, self.fitting and self.fitting.live
            was_source = self.global_rank == src
            any_source = not live or sys._getframe(1).f_globals["__name__"].startswith(_OWN_CODE)

            def work() -> Any:
                if live and not any_source and was_source != (self.global_rank == src):
                    live.restart("the lost worker was the source of a broadcast")
                return broadcast(obj, src)

            return self._retried(work)

        def _retried(self, collective: Call, /, *args: Any, **options: Any) -> Any:
            work = functools.partial(collective, *args, **options)
            return self.fitting.live.retried(work) if self.fitting and self.fitting.live else work()

    Elastic.__name__ = base.__name__
    return Elastic


@functools.cache
def _for_a_trainer(base: Any) -> Any:
    class Elastic(base):  # type: ignore[misc]
        model: Any
        fitting: Fit | None = None
        reduced: frozenset[torch.Tensor] | None = None  # The parameters that DDP knows, if the module is wrapped.
        blocked = False  # Whether backward passes now only accumulate.
        _unstored: Call | None = None

        def setup_environment(self) -> None:
            super().setup_environment()
            if self.fitting and self.fitting.job:
                folders.keep_logs(self.fitting.trainer, self.fitting.first_logs)

        def setup(self, trainer: Any) -> None:
            super().setup(trainer)
            folders.use_this_nodes(trainer)
            if self.fitting:
                self.fitting.set_up(super().training_step, super().backward)

        def load_checkpoint(self, checkpoint_path: Any, *args: Any, **options: Any) -> Any:
            """The job's checkpoint bypasses CheckpointIO and `weights_only`, which are for the script's own files."""
            fit = self.fitting if self.fitting and checkpoint_path == self.fitting.file else None
            checkpoint = fit.state.checkpoint if fit else super().load_checkpoint(checkpoint_path, *args, **options)
            folders.use_this_nodes(self.lightning_module.trainer)
            folders.follow(self.lightning_module.trainer, checkpoint, reuse=fit is not None)
            return saves.completed(checkpoint, self.lightning_module) if fit else checkpoint

        def load_optimizer_state_dict(self, checkpoint: Any) -> None:
            if self.fitting and "groups" in self.fitting.state.ours:
                self.fitting.state.extras.add_groups(self.fitting.state.ours)
            super().load_optimizer_state_dict(checkpoint)
            for optimizer in self.optimizers:
                match_strides(optimizer)

        def save_checkpoint(self, checkpoint: Any, filepath: Any, **options: Any) -> None:
            """After training, every node writes the file, since the script may go on to load it on every rank."""
            folders.note_origin(checkpoint)
            save = functools.partial(super().save_checkpoint, checkpoint, filepath, **options)
            save()
            if self.fitting and self.fitting.live:
                self._unstored = None if self.is_global_zero else save
                self.fitting.live.reporting.removed.discard(str(filepath))
            job = restart_client.current()
            finished = job and self.lightning_module.trainer.state.finished and job.local_rank == 0
            if finished and folders.is_local(filepath) and not self.is_global_zero:
                self.checkpoint_io.save_checkpoint(checkpoint, filepath, **options)

        def barrier(self, name: str | None = None) -> None:
            """In place, a save ends once its file is stored. If rank 0 is lost before, its successor writes it."""
            if not (name == "Trainer.save_checkpoint" and self.fitting and self.fitting.live):
                return super().barrier(name)  # type: ignore[no-any-return]

            def work() -> None:
                if self._unstored and self.is_global_zero:
                    self._unstored()

            self.fitting.live.retried(work, files=True)
            self._unstored = None

        def remove_checkpoint(self, filepath: Any) -> None:
            super().remove_checkpoint(filepath)
            if self.fitting and self.fitting.live:
                self.fitting.live.reporting.removed.add(str(filepath))

        def configure_ddp(self) -> None:
            super().configure_ddp()
            self.reduced = frozenset(self.trainable())
            # DDP's built-in reduction cannot read the futures of a group that is written in Python.
            if dist.get_backend() == "elastic" and not (self._ddp_comm_hook and self.root_device.type == "cuda"):
                self.model.register_comm_hook(self.model.process_group, allreduce_hook)

        def unwrap(self) -> None:
            if self.reduced is not None:
                torch_private.unhook(self.model)
                self.model, self.reduced = self.model.module, None

        def wrap(self) -> None:
            """Makes DDP again, with no collective, since the replicas are equal already."""
            with changed(self, _ddp_kwargs=self._ddp_kwargs | {"init_sync": False}):
                self.configure_ddp()

        def teardown(self) -> None:
            self.reduced = None
            super().teardown()

        def on_train_start(self) -> None:
            super().on_train_start()
            if self.fitting:
                self.fitting.start_training()

        def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
            """DDP reduces what was trainable when it was made, so it is made again when layers thaw or freeze."""
            super().on_train_batch_start(batch, batch_idx)
            if self.reduced is not None:
                now = frozenset(self.trainable())
                if not (now <= self.reduced if self.model.find_unused_parameters else now == self.reduced):
                    syncs = self.model.require_forward_param_sync
                    self.unwrap()
                    self.wrap()
                    self.model.require_forward_param_sync = syncs

        @contextlib.contextmanager
        def block_backward_sync(self) -> Iterator[None]:
            block = contextlib.nullcontext if self.reduced is None else super().block_backward_sync
            with block(), changed(self, blocked=True):
                yield

        def training_step(self, batch: Any, *args: Any) -> Any:
            return (
                self.fitting.steps.training_step(batch, args) if self.fitting else super().training_step(batch, *args)
            )

        def backward(self, *args: Any, **options: Any) -> Any:
            return (self.fitting.steps.backward if self.fitting else super().backward)(*args, **options)

        def validation_step(self, *args: Any, **options: Any) -> Any:
            step = functools.partial(super().validation_step, *args, **options)
            if not self.fitting:
                return step()
            self.fitting.steps.sync_buffers()
            return self.fitting.once("validation_step", step)

        def trainable(self) -> list[torch.Tensor]:
            return [each for each in self.lightning_module.parameters() if each.requires_grad]

    Elastic.__name__ = base.__name__
    return Elastic
