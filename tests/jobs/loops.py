"""Loops that people write, named by the argument. Each saves what it trained and measured, to compare between runs."""

import copy
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from points import add_points_inside_the_library, point, trace, where
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset, WeightedRandomSampler

import elastic_agent

add_points_inside_the_library()
job = elastic_agent.init()
torch.set_default_dtype(torch.float64)
samples = torch.randn(50, 4)
data = TensorDataset(samples, (samples.norm(dim=1) > 2).long())
held_out = Subset(data, range(23))
model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Tanh(), nn.Linear(8, 2))
model = job.shard(model) if "shard" in sys.argv else job.replicate(model)
optimizer = torch.optim.Adam(model.parameters(), 0.01)
job.track(model=model, optimizer=optimizer)
state = job.state(lowest=float("inf"), scores=[], accuracies=[])


def score(batch):
    x, y = batch
    point("evaluating")
    return {"val_loss": F.cross_entropy(output := model(x), y), "accuracy": output.argmax(1) == y}


def validate():
    scores = job.evaluate(held_out, score, micro_batch=4)
    state.lowest = min(state.lowest, scores["val_loss"])
    state.scores.append(scores)
    job.log(**scores)


def fit(source, teacher=None, **options):
    for step in job.steps(source, **options):
        where.update(step=step.index, rank=job.rank, world_size=job.world_size)
        point("before")
        for x, y in step:
            where.update(rank=job.rank, world_size=job.world_size)
            point("forward")
            loss = F.cross_entropy(output := model(x), y)
            step.backward(loss + (F.mse_loss(output[:, :2], teacher(x)) if teacher else 0))
            step.average(accuracy=output.argmax(1) == y)
        optimizer.step()
        state.accuracies.append(step.metrics["accuracy"])
        if step.index % 3 == 0:
            state.scores.append(job.evaluate(DataLoader(held_out, 5, drop_last=True), score))
        trace(step=step.index, epoch=step.epoch, world_size=job.world_size)
        point("after")


def loader():
    job.every_epoch(validate)
    job.keep_best("val_loss")
    fit(DataLoader(data, batch_size=4, shuffle=True, drop_last=True, num_workers=1), global_batch=12, epochs=3)


def sampler():
    weighted = WeightedRandomSampler(1.0 + 3 * data.tensors[1], 30, generator=torch.Generator().manual_seed(1))
    job.every_epoch(validate)
    fit(data, sampler=weighted, global_batch=lambda index: min(12, 4 * (index + 1)), micro_batch=4, total=12)


def stages():
    """Between the loops come an evaluation, a save, a teacher, a new head and a new optimizer."""
    global optimizer
    job.every_epoch(validate)
    fit(data, global_batch=12, micro_batch=4, total=6)

    where.update(step=None, rank=job.rank)
    point("between")
    state.scores.append(job.evaluate(held_out, score, micro_batch=6))
    dist.barrier()
    if job.rank == 0:
        torch.save(model.state_dict(), job.output_dir / "pretrained.pt")
        with open(job.output_dir / "stages.txt", "a") as file:
            print("pretrained", file=file)
        torch.rand(())  # The ranks now draw different heads, and rank 0's counts.
    teacher = copy.deepcopy(model).eval().requires_grad_(False)
    model[0].bias.requires_grad_(False)
    model[3] = nn.Linear(8, 3)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    job.track(optimizer=optimizer)
    fit(Subset(data, range(20)), teacher, global_batch=9, micro_batch=3, epochs=3)


globals()[sys.argv[1]]()
weights = {name: getattr(each, "full_tensor", each.detach)() for name, each in model.state_dict().items()}
if job.rank == 0:
    torch.save({"model": weights, "state": vars(state), "held_out": data[:23]}, job.output_dir / "result.pt")
