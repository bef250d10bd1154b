"""train.py with job.shard(). Its argument is a Recipe's fields, as JSON, a device to build on and a group size."""

import json
import sys

import torch
import torch.distributed as dist
from points import add_points_inside_the_library, point, trace, where
from recipe import Data, Recipe, build, mean_loss, score
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

import elastic_agent

recipe = Recipe(**json.loads(sys.argv[1]))
job = elastic_agent.init()
add_points_inside_the_library()
device, group_size = [*sys.argv, "cpu"][2], int(sys.argv[3]) if sys.argv[3:] else None
with torch.device(device):
    model, optimizer, schedule, tally = build(recipe, device)
parameters = list(model.parameters())
# `middle` has a tied weight, and `last` has one row.
job.shard(model, wrap=["frozen", "first", model.middle, "last", torch.nn.BatchNorm1d], group_size=group_size)
job.track(model=model, optimizer=optimizer, schedule=schedule, tally=tally)
data = Data(recipe)


def between_two_units(module, inputs, output):
    point("in forward" if module.training else "in evaluation")
    if output.requires_grad:
        output.register_hook(lambda gradient: (point("in backward"), gradient)[1])


model.dropout.register_forward_hook(between_two_units)


def evaluate():
    total = score(model, data, job.rank, job.world_size)
    dist.all_reduce(total)
    tally.scores[len(tally.scores)] = total.item()


job.every(recipe.evaluate_every, evaluate)

batches = {"global_batch": recipe.global_batch, "micro_batch": recipe.micro_batch}
for step in job.steps(data, **batches, epochs=recipe.epochs, shuffle=False):
    where.update(step=step.index, rank=job.rank, world_size=job.world_size)
    point("before")
    weight = tally.next_weight()
    for x, y, ids in step:
        point("forward")
        step.backward(weight * mean_loss(model, x, y, ids))
    point("before optimizer")
    norm = torch.nn.utils.clip_grad_norm_(parameters, 1.0)
    optimizer.step()
    schedule.step()
    job.log(loss=step.loss, norm=norm)
    rows = len(model.first.weight.to_local())
    trace(**where, loss=step.loss, norm=float(norm), rows=rows, attempt=step.attempt)
    match point("after"):
        case "drift":
            model.first.weight.to_local().data += 1e-3
        case "overflow":
            model.first.weight.to_local().data.fill_(float("inf"))
        case "evaluate":
            means = job.evaluate(data, lambda batch: {"loss": mean_loss(model, *batch)}, micro_batch=20)
            trace(evaluated=step.index, value=means["loss"])
        case "score":
            trace(evaluated=step.index, value=score(model, data).item())
            model.train()

whole = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
if job.rank == 0:
    torch.save({"model": whole, "tally": tally.state_dict()}, job.output_dir / "result.pt")
