"""A job that keeps its best step. Its arguments are a Recipe's fields as JSON, and words that change the script."""

import json
import math
import sys
from pathlib import Path

import torch
from points import add_point_before_uploads, add_points_inside_the_library, point, trace, where
from recipe import Data, Recipe, build, mean_loss

import elastic_agent

SCORES = {3: 0.9, 6: math.nan, 9: 0.3, 12: 0.6, 15: 0.3, 18: -math.inf, 21: 0.4}

recipe, words = Recipe(**json.loads(sys.argv[1])), sys.argv[2:]
add_points_inside_the_library()
add_point_before_uploads()

job = elastic_agent.init()
model, optimizer, schedule, tally = build(recipe)
job.replicate(model)
job.track(**{"net" if "renamed" in words else "model": model}, optimizer=optimizer, schedule=schedule, tally=tally)
if "extra" in words:
    job.track(extra={"kept": 1})


def validate():
    if job.rank == 0:
        done = where["step"] + 1
        job.log(val_loss=SCORES.get(done, 1.0))
        with Path("validated.txt").open("a") as file:
            print(done, file=file)


job.every(3, validate)
job.keep_best("val_los" if "typo" in words else "val_loss")

sizes = {"global_batch": recipe.global_batch, "micro_batch": recipe.micro_batch, "epochs": recipe.epochs}
for step in job.steps(Data(recipe), shuffle=False, **sizes):
    where.update(step=step.index, rank=job.rank, world_size=job.world_size)
    point("before")
    weight = tally.next_weight()
    for x, y, ids in step:
        where.update(rank=job.rank, world_size=job.world_size)
        point("forward")
        step.backward(weight * mean_loss(model, x, y, ids))
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    schedule.step()
    job.log(loss=step.loss)
    if "late best" in words and step.index == 13 and job.rank == job.world_size - 1:
        job.log(val_loss=0.1)
    trace(step=step.index, world_size=job.world_size, loss=step.loss)
    point("after")

if job.rank == 0:
    torch.save({"model": model.state_dict(), "tally": tally.state_dict()}, job.output_dir / "result.pt")
