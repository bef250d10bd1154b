"""The workload with torch's own HSDP: FSDP2 on a mesh with two dimensions."""

import itertools
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard

from benchmarks.jobs.workload import Workload


def shard(work: Workload, model: torch.nn.Module, mesh: DeviceMesh) -> torch.optim.Optimizer:
    """Shards each layer, and returns an optimizer of the shards."""
    for module in [*(each for each in model.children() if isinstance(each, torch.nn.Linear)), model]:
        fully_shard(module, mesh=mesh)
    return work.optimizer(model)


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
