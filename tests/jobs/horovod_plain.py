"""A Horovod script with no elastic function. Rank 0 saves every other step, and resumes for all."""

from pathlib import Path

import torch
from horovod_recipe import GLOBAL_BATCH, STEPS_PER_EPOCH, build, loss_of, weights
from points import point, trace, where

import elastic_agent.horovod as hvd

hvd.init()
model, optimizer, schedule = build(seed=hvd.rank())
optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
path, start = Path("ckpt/last.pt"), 0
if hvd.rank() == 0 and path.exists():
    start, *states = torch.load(path)
    for part, state in zip((model, optimizer, schedule), states, strict=True):
        part.load_state_dict(state)
hvd.broadcast_parameters(model.state_dict(), root_rank=0)
hvd.broadcast_optimizer_state(optimizer, root_rank=0)
schedule.load_state_dict(hvd.broadcast_object(schedule.state_dict()))

for step in range(hvd.broadcast_object(start), STEPS_PER_EPOCH):
    where.update(step=step, rank=hvd.rank(), world_size=hvd.size())
    point("forward")
    optimizer.zero_grad()
    loss_of(model, slice(step * GLOBAL_BATCH + hvd.rank(), (step + 1) * GLOBAL_BATCH, hvd.size())).backward()
    optimizer.step()
    schedule.step()
    trace(**where, weights=weights(model))
    if step % 2 and hvd.rank() == 0:
        path.parent.mkdir(exist_ok=True)
        torch.save([step + 1, model.state_dict(), optimizer.state_dict(), schedule.state_dict()], path)
