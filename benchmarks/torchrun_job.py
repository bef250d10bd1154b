"""The work of stall_job.py as an ordinary torchrun script, which saves every 20 steps and on SIGTERM."""

import contextlib
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

CHECKPOINT, MICRO_BATCHES = Path("checkpoints/last.pt"), 6

terminated = torch.zeros(1)
signal.signal(signal.SIGTERM, lambda *_: terminated.fill_(1))
dist.init_process_group("gloo")
rank, world_size = dist.get_rank(), dist.get_world_size()
model = nn.Sequential(*(layer for _ in range(10) for layer in (nn.Linear(1000, 1000), nn.ReLU())))
optimizer, first = torch.optim.AdamW(model.parameters(), fused=True), 0
if CHECKPOINT.exists():
    first, weights, moments = torch.load(CHECKPOINT)
    model.load_state_dict(weights)
    optimizer.load_state_dict(moments)
ddp = nn.parallel.DistributedDataParallel(model)

with open(sys.argv[1], "a", buffering=1) as times:
    for step in range(first + 1, 10**6):
        optimizer.zero_grad()
        for remaining in reversed(range(MICRO_BATCHES // world_size)):
            time.sleep(0.03)
            with ddp.no_sync() if remaining else contextlib.nullcontext():
                ddp(torch.randn(4, 1000)).square().mean().backward()
        optimizer.step()
        dist.all_reduce(stop := terminated.clone())
        if rank == 0:
            print("rank-0", time.time(), world_size, file=times)
            if stop or step % 20 == 0:
                CHECKPOINT.parent.mkdir(exist_ok=True)
                torch.save((step, model.state_dict(), optimizer.state_dict()), CHECKPOINT)
        if stop:
            break
