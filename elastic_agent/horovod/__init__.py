"""`import elastic_agent.horovod as hvd` stands in for `horovod.torch`. docs/reference/horovod.md is its manual."""

from __future__ import annotations

from typing import NoReturn

from elastic_agent.horovod import elastic
from elastic_agent.integrations.horovod.builds import (
    ccl_built,
    cuda_built,
    ddl_built,
    gloo_built,
    gloo_enabled,
    mpi_built,
    mpi_enabled,
    mpi_threads_supported,
    nccl_built,
    rocm_built,
)
from elastic_agent.integrations.horovod.collectives import (
    allgather_async,
    allreduce_,
    allreduce_async,
    allreduce_async_,
    barrier,
    broadcast_,
    broadcast_async,
    broadcast_async_,
    grouped_allreduce_,
    grouped_allreduce_async,
    grouped_allreduce_async_,
    poll,
    synchronize,
)
from elastic_agent.integrations.horovod.compression import Compression
from elastic_agent.integrations.horovod.differentiable import allgather, allreduce, broadcast, grouped_allreduce
from elastic_agent.integrations.horovod.objects import (
    allgather_object,
    broadcast_object,
    broadcast_optimizer_state,
    broadcast_parameters,
)
from elastic_agent.integrations.horovod.optimizer import DistributedOptimizer
from elastic_agent.integrations.horovod.reduction import Adasum, Average, Max, Min, Product, Sum
from elastic_agent.integrations.horovod.refusals import refuse_name
from elastic_agent.integrations.horovod.world import (
    cross_rank,
    cross_size,
    init,
    is_initialized,
    local_rank,
    local_size,
    rank,
    shutdown,
    size,
)
from elastic_agent.protocol.errors import PeerLost as HorovodInternalError

__all__ = [
    "Adasum", "Average", "Compression", "DistributedOptimizer", "HorovodInternalError", "Max", "Min", "Product", "Sum",
    "allgather", "allgather_async", "allgather_object", "allreduce", "allreduce_", "allreduce_async",
    "allreduce_async_", "barrier", "broadcast", "broadcast_", "broadcast_async", "broadcast_async_", "broadcast_object",
    "broadcast_optimizer_state", "broadcast_parameters", "ccl_built", "cross_rank", "cross_size", "cuda_built",
    "ddl_built", "elastic", "gloo_built", "gloo_enabled", "grouped_allreduce", "grouped_allreduce_",
    "grouped_allreduce_async", "grouped_allreduce_async_", "init", "is_initialized", "local_rank", "local_size",
    "mpi_built", "mpi_enabled", "mpi_threads_supported", "nccl_built", "poll", "rank", "rocm_built", "shutdown", "size",
    "synchronize",
]  # fmt: skip


def __getattr__(name: str) -> NoReturn:
    refuse_name("hvd", name)
