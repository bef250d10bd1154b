"""The workload sharded with plain FSDP2: for torchft's replicas, and as torch's own HSDP on a 2-D mesh."""

import itertools
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from benchmarks.jobs.workload import Workload


def shard(work: Workload, model: torch.nn.Module, mesh: DeviceMesh) -> torch.optim.Optimizer:
    """Shards each layer, and returns an optimizer of the shards."""
    for module in [*(each for each in model.children() if isinstance(each, torch.nn.Linear)), model]:
        fully_shard(module, mesh=mesh)
    return work.optimizer(model)


def flat_gradients(model: torch.nn.Module) -> torch.Tensor:
    """Makes all shards' gradients views of one tensor to all-reduce. FSDP adds to a gradient that is there already."""
    shards = {parameter: parameter.to_local() for parameter in model.parameters()}
    flat = torch.zeros(sum(sizes := [shard.numel() for shard in shards.values()]))
    for (each, shard), part in zip(shards.items(), flat.split(sizes), strict=True):
        each.grad = DTensor.from_local(
            part.view_as(shard), each.device_mesh, each.placements, shape=each.shape, stride=each.stride()
        )
    return flat


def steps(work: Workload) -> Iterator[int]:
    model, _, data = work.build()
    mesh = init_device_mesh("cpu", (work.nodes, work.group_size), mesh_dim_names=("replicate", "shard"))
    optimizer = shard(work, model, mesh)
    for index in itertools.count():
        optimizer.zero_grad()
        (batch,) = work.share(data, index, dist.get_rank(), dist.get_world_size())
        work.loss(model, batch).backward()
        optimizer.step()
        yield index
