"""A 10M-parameter model whose workers note when each step ends. A sleep stands in for GPU time."""

import os
import sys
import time

import torch
from torch import nn

import elastic_agent

job = elastic_agent.init()
model = job.replicate(nn.Sequential(*(layer for _ in range(10) for layer in (nn.Linear(1000, 1000), nn.ReLU()))))
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
job.track(model=model, optimizer=optimizer)

with open(sys.argv[1], "a", buffering=1) as times:
    for step in job.steps(torch.randn(1200, 1000), global_batch=24, micro_batch=4, total=10**6):
        for x in step:
            time.sleep(0.03)
            step.backward(model(x).square().mean())
        optimizer.step()
        print(os.getpid(), time.time(), job.world_size, file=times)
