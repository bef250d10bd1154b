"""Calls to private torch APIs. tests/unit/test_private_apis.py fails when an upgrade moves one."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.utils import _apply_to_tensors
from torch.nn.parallel import DistributedDataParallel

BatchNorm = torch.nn.modules.batchnorm._BatchNorm


def gloo_device(address: str | None) -> Any:
    """Starts listening for peers: on the interface that the user named, or else on `address`."""
    gloo: Any = dist.ProcessGroupGloo
    if interface := os.environ.get("GLOO_SOCKET_IFNAME"):
        return gloo.create_device(interface=interface.split(",")[0])
    return gloo.create_device(hostname=address) if address else gloo.create_default_device()


def gloo_backend(store: dist.Store, rank: int, size: int, device: Any, timeout: timedelta) -> Any:
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices, options._timeout, options._threads = [device], timeout, 2
    return gloo(store, rank, size, options)


def set_timeout(backend: Any, timeout: timedelta) -> None:
    backend._set_default_timeout(timeout)


# The newer names of a ProcessGroup's collectives, and the backend method that serves each.
BACKEND_METHODS = {
    "_allgather_base": "_allgather_base",
    "all_gather_single": "_allgather_base",
    "_reduce_scatter_base": "_reduce_scatter_base",
    "reduce_scatter_single": "_reduce_scatter_base",
    "all_to_all_single": "alltoall_base",
}
# The methods that functional collectives call in torch 2.11 and 2.13, and the backend method to call for each tensor.
COALESCED_METHODS = {
    "allgather_into_tensor_coalesced": "_allgather_base",
    "all_gather_single_coalesced": "_allgather_base",
    "reduce_scatter_tensor_coalesced": "_reduce_scatter_base",
    "reduce_scatter_single_coalesced": "_reduce_scatter_base",
}
GATHER_INTO_TENSOR = "_allgather_base"
SHARDED_COLLECTIVES = (GATHER_INTO_TENSOR, "_reduce_scatter_base")


def collectives_started() -> dict[str, int]:
    """Counts the collectives started in each of torch's groups, keyed by a name that its ranks share. Thread-safe."""
    world, counts = dist.distributed_c10d._world, {}
    for group, name in world.pg_names.copy().items():
        # A group may be half created or just destroyed, or have a backend that keeps no count.
        with contextlib.suppress(RuntimeError, KeyError):
            member: Any = group
            backends = [member._get_backend(device) for device in member._device_types]
            started = sum(backend._get_sequence_number_for_group() for backend in {*backends})
            counts[f"{name}/{min(world.pg_group_ranks[group])}"] = started
    return counts


def sharers(tensor: torch.Tensor) -> int:
    """A number that rises with each tensor that shares this one's memory."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)


def process_groups() -> list[dist.ProcessGroup]:
    return list(dist.distributed_c10d._world.pg_names)


def unhook(ddp: DistributedDataParallel) -> None:
    """Detaches a DDP wrapper from its parameters, so that a new wrapper can take over."""
    ddp._remove_autograd_hooks()


def sync_before_forward(ddp: DistributedDataParallel) -> None:
    """Runs the collectives that DDP's next forward pass would begin with, which then has none of its own."""
    if torch.is_grad_enabled() and ddp.reducer._rebuild_buckets():
        ddp._has_rebuilt_buckets = True
    if ddp._check_sync_bufs_pre_fwd():
        ddp._sync_buffers()
        ddp.require_forward_param_sync = False


def before_each_draw(check: Callable[[object], object]) -> None:
    """Has the iterator of every DataLoader call `check` with itself before it gives a batch."""
    _before_loader_method("__next__", check)


def before_each_start(note: Callable[[object, Any], object]) -> None:
    """Likewise, with its loader, before each epoch. With persistent workers, one iterator serves every epoch."""
    _before_loader_method("__init__", note)
    _before_loader_method("_reset", note)


def _before_loader_method(name: str, hook: Callable[..., object]) -> None:
    iterator = torch.utils.data.dataloader._BaseDataLoaderIter
    method = getattr(iterator, name)

    def hooked(self: object, *args: Any, **more: Any) -> object:
        hook(self, *[*args, *more.values()][:1])
        return method(self, *args, **more)

    setattr(iterator, name, hooked)


def reset_parameters(module: torch.nn.Module) -> None:
    """Initializes a module as its constructor would. torch's attention and transformer modules hide the method."""
    if reset := getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None):
        reset()


def loads_by_copying(module: torch.nn.Module) -> bool:
    """Whether `load_state_dict` only copies tensors, because no submodule has a load hook or overrides loading."""
    plain = (torch.nn.Module._load_from_state_dict, BatchNorm._load_from_state_dict)
    return type(module).load_state_dict is torch.nn.Module.load_state_dict and all(
        type(part)._load_from_state_dict in plain
        and not (part._load_state_dict_pre_hooks or part._load_state_dict_post_hooks)
        for part in module.modules()
    )


def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def choose_gradient_dtypes(sharded: Any) -> None:
    """Makes FSDP choose its gradient dtypes again. It does so only once, for the parameters that are trained then."""
    if group := sharded._get_fsdp_state()._fsdp_param_group:
        group._init_mp_dtypes()


def before_each_reduction(sharded: Any, hook: Callable[[], None]) -> None:
    """Has FSDP call `hook` once a module's gradients are computed, and before it sums them."""
    if group := sharded._get_fsdp_state()._fsdp_param_group:
        reduce = group.post_backward

        def hooked(*args: Any) -> None:
            hook()
            reduce(*args)

        group.post_backward = hooked


def forget_forward_passes(sharded: Any) -> None:
    """Drops the order of forward passes that had no backward pass, from which FSDP would choose what to prefetch."""
    state = sharded._get_fsdp_state()
    getattr(state._comm_ctx, "post_forward_order", []).clear()  # The first forward pass creates it.
    if group := state._fsdp_param_group:
        group._post_forward_indices.clear()


def register_group(group: dist.ProcessGroup, ranks: Iterable[int]) -> None:
    """Enters a group that torch did not create in its tables, under the group's own name."""
    c10d: Any = dist.distributed_c10d
    c10d._world.pg_map[group] = c10d._world.pg_map[dist.group.WORLD]
    c10d._world.pg_group_ranks[group] = {rank: place for place, rank in enumerate(ranks)}
    c10d._unregister_process_group(group.group_name)
    c10d._register_process_group(group.group_name, group)


def tensors_in(value: Any) -> list[torch.Tensor]:
    """Finds the tensors in nested containers and dataclasses, in the way that FSDP finds them in a module's output."""
    found: list[torch.Tensor] = []

    def note(tensor: torch.Tensor) -> torch.Tensor:
        found.append(tensor)
        return tensor

    _apply_to_tensors(note, value)
    return found


def compile_alike_whatever_came_before() -> None:
    """Stops the compilers from choosing kernels by the calls that this process happens to have seen."""
    from torch._dynamo import config  # Takes a second to import.

    config.automatic_dynamic_shapes = False
    config.fail_on_recompile_limit_hit = True  # Otherwise the shapes that come last would run uncompiled.
    torch._C._set_graph_executor_optimize(False)  # TorchScript fuses a function only after its first calls.


def write_count(tensor: torch.Tensor) -> int:
    """Returns the tensor's version counter, which rises with each in-place change."""
    return tensor._version


# Keys of a scheduler's state dict: the rates that it last set, and the private entries that change as it steps.
LAST_RATES = "_last_lr"
SCHEDULER_PROGRESS = (LAST_RATES, "_step_count", "_is_initial", "_get_lr_called_within_step")


def inner_schedulers(scheduler: Any) -> list[Any]:
    """Returns the schedulers inside a SequentialLR or a ChainedScheduler."""
    return list(getattr(scheduler, "_schedulers", ()))


def scheduler_position(state: dict[str, Any]) -> int:
    """Reads a scheduler's step count from its state dict. A ChainedScheduler leaves the counting to its parts."""
    if "last_epoch" not in state and state.get("_schedulers"):
        return scheduler_position(state["_schedulers"][0])
    return int(state.get("last_epoch", 0))


def takes_an_even_mean(node: Any) -> bool:
    """Whether an autograd node is that of `mean`, or of a loss function that gives its elements equal weights."""
    if hasattr(node, "_saved_total_weight") and node._saved_total_weight != node._saved_target.numel():
        return False  # The loss has class weights, or ignores some targets.
    return node.name().startswith("MeanBackward") or getattr(node, "_saved_reduction", None) == 1


def dcp_storage_info(file: str, offset: int, length: int) -> Any:
    from torch.distributed.checkpoint.filesystem import _StorageInfo  # Takes a second to import.

    return _StorageInfo(file, offset, length)


def nccl_backend(store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
    nccl: Any = dist.ProcessGroupNCCL
    options = nccl.Options()
    options._timeout = timeout
    options.config.blocking = 0  # A blocking creation would never end if it lost a peer.
    return nccl(store, rank, size, options)
