"""The parts of Horovod that are not offered, and what to do instead."""

from __future__ import annotations

from typing import NoReturn

from elastic_agent.protocol.errors import UsageError

_ADVICE = {
    name: advice
    for names, advice in {
        "ProcessSet global_process_set add_process_set remove_process_set": "Every collective is over all workers.",
        "join": "Give every worker the same number of batches, as ElasticSampler and DistributedSampler do.",
        "SyncBatchNorm": "Use BatchNorm or GroupNorm.",
        "sparse_allreduce_async": "Reduce tensor.to_dense().",
        "alltoall alltoall_async": "Use hvd.allgather() and keep this worker's rows.",
        "reducescatter reducescatter_async grouped_reducescatter grouped_reducescatter_async": (
            "Use hvd.allreduce() and keep this worker's rows."
        ),
        "grouped_allgather grouped_allgather_async": "Call hvd.allgather() for each tensor.",
        "start_timeline stop_timeline": "Use torch.profiler.",
        "State state": "Use TorchState, which takes any object with state_dict() and load_state_dict().",
    }.items()
    for name in names.split()
}


class Unsupported(UsageError, AttributeError):
    """It is also an AttributeError, so that `hasattr(hvd, name)` is False."""


def refuse_name(module: str, name: str) -> NoReturn:
    advice = _ADVICE.get(name, "See docs/reference/horovod.md for what is.")
    raise Unsupported(f"{module}.{name} is not supported by elastic_agent.horovod. {advice}")
