"""A job that tracks little of what it keeps. Its arguments name what it does besides, or are NAME=NUMBER."""

import copy
import itertools
import random
import sys

import numpy
import torch
from points import point, trace, where
from torch import nn

import elastic_agent

does = set(sys.argv[1:])
given = {"lr": 0.05, "total": 12, "data": 1} | {k: float(v) for k, _, v in (a.partition("=") for a in does) if v}
total = int(given["total"])
data = torch.randn(48, 3, generator=torch.Generator().manual_seed(1), dtype=torch.float64)
data[7] *= given["data"]


class Counter:
    def __init__(self):
        self.count = 0

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class Centre(nn.Module):
    """Its forward pass trains one buffer that is not persistent, and fills another once."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(()), persistent=False)
        self.register_buffer("table", torch.zeros(()), persistent=False)
        self.filled = False

    def forward(self, x):
        if not self.filled:
            self.filled = bool(self.table.fill_(2))
        assert self.table == 2
        self.mean = 0.9 * self.mean + 0.1 * x.detach().mean()
        return x - self.mean


def main():
    job = elastic_agent.init()
    model = nn.Sequential(nn.Linear(3, 100), nn.Tanh(), nn.Linear(100, 1)).double()
    model.register_buffer("offset", torch.zeros(300, dtype=torch.float64), persistent=False)
    model.register_buffer("mask", torch.tensor([0, -torch.inf]))
    teacher, follower = copy.deepcopy(model), copy.deepcopy(model[2])
    model.append(Centre().double())
    if "sharded" in does:
        job.shard(model)
    else:
        job.replicate(model)
    model[0].requires_grad_("sharded" in does)
    optimizer = torch.optim.AdamW(model[2].parameters(), given["lr"])
    by_hand = does & {"rate by count", "group"}
    schedule = None if by_hand else torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, total)
    named, history = torch.zeros(2), {}
    job.track(model=model, named=named, history=history)

    noise, dice, counter = numpy.random.default_rng(0), random.Random(0), Counter()
    average, late = torch.zeros(3, 100, dtype=torch.float64), numpy.zeros(3)
    running, losses, last, best = torch.zeros(()), [], None, None
    next_count = itertools.count().__next__  # The job can neither read nor restore it.
    for step in job.steps(data, global_batch=12, micro_batch=4, total=total):
        where.update(step=step.index, rank=job.rank, world_size=job.world_size)
        point("before")
        count = next_count()
        shift = noise.normal() + dice.random() + counter.count / 10 + count * ("loss by count" in does)
        for rows in step:
            point("forward")
            target = teacher(rows).detach() + shift + model.offset.mean() + average.mean() + late.sum()
            if "own noise" in does:
                target += noise.normal()
            if "fresh noise" in does:
                target += numpy.random.default_rng().normal()
            loss = (model(rows) - target).square().mean()
            step.backward(loss * (torch.nan if step.index == given.get("nan") else 1))
            running = running + loss.detach()
        last = rows
        if "rate by count" in does:
            optimizer.param_groups[0]["lr"] = 0.05 / (1 + count)
        rate = optimizer.param_groups[0]["lr"]
        optimizer.step()
        if schedule:
            schedule.step()
        counter.count, history[step.index] = counter.count + 1, step.loss
        losses.append(step.loss)
        average = 0.9 * average + 0.1 * step.loss
        follower.weight.data.lerp_(torch.full_like(follower.weight, step.loss), 0.1)
        model.offset += 0.01
        named += 1
        if step.index >= 4:
            late += 0.01
        if "group" in does and step.index == 2:
            optimizer.add_param_group({"params": list(model[0].requires_grad_().parameters()), "lr": 0.003})
        if "best" in does:
            best = copy.deepcopy(model.state_dict())
        trace(step=step.index, loss=step.loss, lr=rate, world_size=job.world_size)
        if point("after") == "spoil":
            model[2].bias.data.fill_(torch.nan)
    trace(final=[follower.weight.sum().item(), *named.tolist(), *history.values()])
    return last, best


main()
