"""An elastic function whose state lacks its schedule and a tensor. Arguments: the rate, and a step that gives NaN."""

import sys

import torch
from points import point, trace, where

import elastic_agent.horovod as hvd

hvd.init()
model = torch.nn.Linear(2, 1)
optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), float(sys.argv[1])))
schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
count, spoiled = torch.zeros(2), int(sys.argv[2])


@hvd.elastic.run
def train(state):
    while state.step < 12:
        where.update(step=state.step, rank=hvd.rank())
        trace(step=state.step, lr=optimizer.param_groups[0]["lr"], count=count[0].item())
        count.add_(1)
        point("forward")
        (model(torch.ones(2)) * (torch.nan if state.step == spoiled else 1)).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        state.step += 1
        while point("after") == "once more":
            state.commit()
        state.commit()


train(hvd.elastic.TorchState(model, optimizer, step=0))
