"""The benchmarks' workload on the job's device, until the test says "stop". It takes a width and a group size or 0."""

import sys

import torch

import elastic_agent
from benchmarks.jobs.workload import Workload
from tests.gpu.evidence.jobs.finished_steps import report

job = elastic_agent.init()
work = Workload(width=int(sys.argv[1]), sleep=0.01)
with job.device:
    model, optimizer, data = work.build()
group_size = int(sys.argv[2])
job.shard(model, wrap=torch.nn.Linear, group_size=group_size) if group_size else job.replicate(model)
job.track(model=model, optimizer=optimizer)

for step in job.steps(data.cpu(), global_batch=work.global_batch, micro_batch=work.micro_batch, total=10**7):
    for batch in step:
        step.backward(work.loss(model, batch))
    optimizer.step()
    if report(model, step.index, job.rank, job.world_size, step.loss):
        job.stop()
