"""The workload with elastic-train's API."""

from collections.abc import Callable, Iterator

import torch

import elastic_agent
from benchmarks.jobs.workload import Workload, note_ready, note_step


def steps(
    work: Workload, on_ready: Callable[[torch.nn.Module], None] = lambda _: None, bitwise: bool = False
) -> Iterator[tuple[int, int, int]]:
    """Trains, and yields each finished step's index, rank and world size."""
    job = elastic_agent.init(bitwise=bitwise)
    model, optimizer, data = work.build()
    if work.group_size:
        job.shard(model, wrap=torch.nn.Linear, group_size=work.group_size)
    else:
        job.replicate(model)
    job.track(model=model, optimizer=optimizer)
    on_ready(model)
    for step in job.steps(
        data, global_batch=work.global_batch, micro_batch=work.micro_batch, total=10**7, shuffle=False
    ):
        for batch in step:
            step.backward(work.loss(model, batch))
        optimizer.step()
        yield step.index, job.rank, job.world_size


if __name__ == "__main__":
    workload = Workload.of_this_node()
    for index, rank, world_size in steps(workload, note_ready):
        if rank % workload.workers_a_node == 0:
            note_step(index, world_size // workload.workers_a_node, workload.global_batch)
