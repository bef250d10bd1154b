"""Loads and guards the state of a sharded job, in which each rank holds only its own rows of some tensors."""

from __future__ import annotations

import copyreg
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from elastic_agent.checkpoint import catalog, restore, tree
from elastic_agent.checkpoint.shards import RowRange
from elastic_agent.checkpoint.tree import FlatState
from elastic_agent.comm.process_group import Group
from elastic_agent.parallel.fsdp import current
from elastic_agent.protocol.errors import UsageError
from elastic_agent.protocol.manifest import CheckpointId, Layout
from elastic_agent.recovery import state_transfer
from elastic_agent.recovery.state import Tracked
from elastic_agent.storage import Storage


def read_own(storage: Storage, checkpoint: CheckpointId, tracked: Tracked, mesh: DeviceMesh) -> FlatState:
    """Reads this rank's rows of a checkpoint's sharded tensors, and the whole of the other tensors."""
    manifest = catalog.read_manifest(storage, checkpoint)
    entries, sharded = manifest.layout.tensors, _to_be_sharded(manifest.layout, tracked)
    wanted = [
        RowRange.of_rank(index, entry.shape, mesh.get_local_rank(), mesh.size())
        if cut
        else RowRange.whole(index, entry.shape)
        for index, (entry, cut) in enumerate(zip(entries, sharded, strict=True))
    ]
    found = zip(restore.read_rows(storage, manifest, wanted, tracked.capture()), entries, sharded, strict=True)
    return FlatState(manifest.layout, [_spread(rows, entry.shape, mesh) if cut else rows for rows, entry, cut in found])


def start_alike(tracked: Tracked, group: Group) -> None:
    """Copies rank 0's unsharded state to all ranks, since each set-up may have read a clock or drawn a random id."""

    def allocate(layout: Layout) -> list[torch.Tensor]:
        return [tree.empty(entry, (0,) if entry.sharded else entry.shape) for entry in layout.tensors]

    tracked.check_savable()
    layout, tensors = tracked.capture()
    rows = {entry.name: tensor for entry, tensor in zip(layout.tensors, tensors, strict=True) if entry.sharded}
    if group.rank() == 0:
        whole = [tree.local_part(tensor).new_empty(0) if tree.is_sharded(tensor) else tensor for tensor in tensors]
        state_transfer.send_state(group, [0], FlatState(layout, whole))
    else:
        layout, tensors = state_transfer.receive_state(group, [0], allocate)
        found = zip(layout.tensors, tensors, strict=True)
        tracked.load(FlatState(layout, [rows.get(entry.name, tensor) for entry, tensor in found]))


def as_rows(state: FlatState) -> FlatState:
    """Turns a rank's state into plain tensors, for the ranks of other groups that are to hold the same shards."""
    return tree.split({"layout": state.layout.to_json().decode(), "rows": [*map(tree.local_part, state.tensors)]})


def from_rows(received: FlatState, mesh: DeviceMesh) -> FlatState:
    parts = tree.join(*received)
    layout = Layout.from_json(parts["layout"])
    found = zip(parts["rows"], layout.tensors, strict=True)
    return FlatState(layout, [_spread(rows, entry.shape, mesh) if entry.sharded else rows for rows, entry in found])


def refuse_pickled_shards() -> None:
    """Stops `torch.save(model.state_dict())` from writing one rank's rows under the whole model's names and shapes."""
    copyreg.pickle(DTensor, _pickled)


def _pickled(tensor: DTensor) -> Any:
    advice = (
        "Gather the weights on every rank first, with get_model_state_dict(model, options=StateDictOptions("
        "full_state_dict=True, cpu_offload=True)). `elastic-train export NAME` takes them from the job's checkpoint."
    )
    if tensor.device_mesh.size() > 1:
        raise UsageError(f"A sharded tensor cannot be saved as it is: this rank has only some of its rows. {advice}")
    warnings.warn(f"Saving a sharded tensor works only with one worker. {advice}", stacklevel=1)
    return tensor.to_local().detach().__reduce_ex__(2)


def adapt_optimizer(optimizer: torch.optim.Optimizer, mesh: DeviceMesh) -> None:
    """Points an optimizer at the sharded parameters, and shards any state that it already has, as Adagrad does."""
    for group in optimizer.param_groups:
        group["params"][:] = current(group["params"])
    for old in list(optimizer.state):
        state = optimizer.state[parameter := current(old)] = optimizer.state.pop(old)
        for key, value in state.items():
            if tree.is_sharded(parameter) and isinstance(value, torch.Tensor) and value.shape == parameter.shape:
                if value.is_meta:
                    raise UsageError(
                        f"{type(optimizer).__name__} made its state on the meta device, where it has no values. "
                        "Build the model on the CPU, or choose another optimizer."
                    )
                rows = RowRange.of_rank(0, value.shape, mesh.get_local_rank(), mesh.size())
                state[key] = _spread(rows.of([value]).clone(), value.shape, mesh)


def _to_be_sharded(layout: Layout, tracked: Tracked) -> list[bool]:
    """Says which stored tensors to shard. The layout alone cannot, since a replicated job may have written it."""
    names = {entry.name for entry in tracked.capture().layout.tensors if entry.sharded}
    shapes = {
        f"{name}.state.{number}": tuple(parameter.shape)
        for name, optimizer in tracked.named(torch.optim.Optimizer)
        for number, parameter in enumerate(p for group in optimizer.param_groups for p in group["params"])
        if tree.is_sharded(parameter)
    }
    return [
        bool(entry.shape)
        and (entry.sharded or entry.name in names or shapes.get(entry.name.rpartition(".")[0]) == entry.shape)
        for entry in layout.tensors
    ]


def _spread(rows: torch.Tensor, shape: Sequence[int], mesh: DeviceMesh) -> torch.Tensor:
    whole = torch.empty(tuple(shape), device="meta")
    return DTensor.from_local(rows, mesh, [Shard(0)], run_check=False, shape=whole.shape, stride=whole.stride())
