"""The benchmarks' workload on the job's device, until the test says "stop". It takes a width and a group size or 0."""

import sys
import time

import psutil
import torch

import elastic_agent
from benchmarks.jobs.workload import Workload
from tests.gpu.evidence.part import REHEARSAL
from tests.jobs.points import point, trace, where

job = elastic_agent.init()
assert REHEARSAL or job.device.type == "cuda", f"The job trains on {job.device}."
work = Workload(width=int(sys.argv[1]), sleep=0.01)
with job.device:
    model, optimizer, data = work.build()
group_size = int(sys.argv[2])
job.shard(model, wrap=torch.nn.Linear, group_size=group_size) if group_size else job.replicate(model)
job.track(model=model, optimizer=optimizer)


def usage():
    process = psutil.Process()
    used = {"host_mb": process.memory_info().rss / 1e6, "descriptors": process.num_fds()}
    used["threads"] = process.num_threads()
    if not REHEARSAL:
        # What NCCL holds shows only in the whole card's figure.
        free, total = torch.cuda.mem_get_info()
        used |= {"tensors_mb": torch.cuda.memory_allocated() / 1e6, "card_mb": (total - free) / 1e6}
    return used


for step in job.steps(data.cpu(), global_batch=work.global_batch, micro_batch=work.micro_batch, total=10**7):
    for batch in step:
        step.backward(work.loss(model, batch))
    optimizer.step()
    # This waits for the GPU, so the time below is that of a finished step.
    sums = torch.stack([each.detach().sum() for each in model.parameters()])
    weights = (sums.full_tensor() if group_size else sums).tolist()
    facts = {"step": step.index, "world_size": job.world_size, "rank": job.rank}
    trace(**facts, ended=time.monotonic(), weights=hash(tuple(weights)), loss=step.loss, lr=0, usage=usage())
    where.update(facts)
    if point("after") == "stop":
        job.stop()
