"""Lightning's ModelParallelStrategy, with FSDP2 over all workers. It recovers by a restart from a sharded checkpoint.

Each rank saves its own rows, and cuts its new rows from the whole tensors when it loads.
"""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection

from elastic_agent.checkpoint.tree import is_sharded
from elastic_agent.integrations.patching import changed
from elastic_agent.protocol.errors import UsageError


def spread(strategy: Any, several_devices: bool) -> None:
    """Makes all workers the strategy's data-parallel dimension."""
    size = strategy._tensor_parallel_size
    if several_devices if size == "auto" else size > 1:
        raise UsageError(
            "Lightning's ModelParallelStrategy cannot be resumed at another world size with tensor parallelism. "
            "Give it tensor_parallel_size=1, and shard the model with fully_shard."
        )
    strategy.__class__ = _with_rows(strategy.__class__)
    strategy._data_parallel_size, strategy._tensor_parallel_size = int(os.environ["WORLD_SIZE"]), 1
    # Nodes share no disk, so the script's own checkpoints are single files.
    strategy._save_distributed_checkpoint = False


def shards(strategy: Any) -> bool:
    return hasattr(strategy, "keeping_rows")


def own_rows(strategy: Any) -> contextlib.AbstractContextManager[None]:
    """Until the block ends, Lightning's checkpoint holds this rank's rows, and not gathered tensors."""
    return strategy.keeping_rows() if shards(strategy) else contextlib.nullcontext()


@functools.cache
def _with_rows(base: Any) -> Any:
    if shards(base):
        return base
    from torch.distributed.fsdp import FSDPModule
    from torch.distributed.tensor import DTensor, distribute_tensor

    def like(own: Any, whole: Any) -> Any:
        if not (isinstance(own, DTensor) and torch.is_tensor(whole) and whole.shape == own.shape):
            return whole
        return distribute_tensor(whole, own.device_mesh, own.placements, src_data_rank=None)

    class Sharded(base):  # type: ignore[misc]
        _gathers = True
        _from_a_folder = False  # Lightning loads a checkpoint that is a folder by itself.

        @property
        def lightning_restore_optimizer(self) -> bool:
            return not self._from_a_folder

        def setup(self, trainer: Any) -> None:
            super().setup(trainer)
            self._reshard()
            for name, each in self.model.named_parameters() if trainer.state.fn == "fit" else ():
                by_rows = is_sharded(each) and each.device_mesh.size() == self.world_size
                if not by_rows and (isinstance(each, DTensor) or (each.requires_grad and self.world_size > 1)):
                    raise UsageError(
                        f"Under ModelParallelStrategy, {name} is not sharded by rows over all workers. In "
                        'configure_model(), apply only fully_shard, with mesh=self.device_mesh["data_parallel"], and '
                        "to every trained parameter."
                    )

        @contextlib.contextmanager
        def keeping_rows(self) -> Iterator[None]:
            self._reshard()
            with changed(self, _gathers=False):
                yield

        def lightning_module_state_dict(self) -> Any:
            return self._gathered(self.model.state_dict())

        def optimizer_state(self, optimizer: Any) -> Any:
            return self._gathered(optimizer.state_dict())

        def load_checkpoint(self, checkpoint_path: Any, *args: Any, **options: Any) -> Any:
            """Each rank reads a file at its own path, since nodes have their working folders in different places."""
            self._from_a_folder = os.path.isdir(checkpoint_path)
            load = super().load_checkpoint if self._from_a_folder else self.checkpoint_io.load_checkpoint
            return load(checkpoint_path, **options | dict(zip(["weights_only"], args, strict=False)))

        def load_model_state_dict(self, checkpoint: Any, strict: bool = True) -> None:
            if not self._from_a_folder:
                own = self.model.state_dict()
                rows = {name: like(own.get(name), whole) for name, whole in checkpoint["state_dict"].items()}
                self.model.load_state_dict(rows, strict=strict)

        def load_optimizer_state_dict(self, checkpoint: Any) -> None:
            for optimizer, saved in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
                own = [each for group in optimizer.param_groups for each in group["params"]]
                keys = [each for group in saved["param_groups"] for each in group["params"]]
                named = dict(zip(keys, own, strict=False))
                rows = {
                    key: {name: like(named.get(key), whole) for name, whole in state.items()}
                    for key, state in saved["state"].items()
                }
                optimizer.load_state_dict(saved | {"state": rows})

        def _gathered(self, state: Any) -> Any:
            """Collective. Only a rank that will write the file keeps the whole tensors."""
            writes = self.is_global_zero or (self.local_rank == 0 and self.lightning_module.trainer.state.finished)

            def whole(rows: Any) -> Any:
                gathered = rows.full_tensor()
                return gathered.cpu() if writes else torch.empty(0)

            return apply_to_collection(state, DTensor, whole) if self._gathers else state

        def _reshard(self) -> None:
            """A forward pass with no backward pass leaves the outermost module's parameters gathered."""
            for each in self.model.modules():
                if isinstance(each, FSDPModule):
                    each.reshard()

    Sharded.__name__ = base.__name__
    return Sharded
