"""The soak test's job: `train.py FOLDER [--bitwise | --sharded] [--steps N]`.

Its trace goes in the folder, where files tell it to hang, diverge or stop. With `--steps` it takes those at full speed.
"""

import argparse
import time
from pathlib import Path

import regression
import torch
import transformer
from orders import ordered_to, told_to_stop, trace
from regression import GLOBAL_BATCH, MICRO_BATCH, SAMPLES, RunningTotals, whole

import elastic_agent

parser = argparse.ArgumentParser()
parser.add_argument("folder", type=Path)
parser.add_argument("--bitwise", action="store_true")
parser.add_argument("--sharded", action="store_true")
parser.add_argument("--steps", type=int)
args = parser.parse_args()
STEP_SECONDS, COMPARED_EVERY = 0 if args.steps else 0.08, 100

job = elastic_agent.init(bitwise=args.bitwise)
recipe = transformer if args.bitwise else regression
(model, optimizer), data, totals = recipe.build(), recipe.data(SAMPLES), RunningTotals()
job.shard(model, group_size=2) if args.sharded else job.replicate(model)
job.track(model=model, optimizer=optimizer, totals=totals)

total, micro_batch = args.steps or 10**7, 1 if args.sharded else MICRO_BATCH  # Each worker needs a micro-batch.
for step in job.steps(data, global_batch=GLOBAL_BATCH, micro_batch=micro_batch, total=total, shuffle=args.bitwise):
    time.sleep(3600 if ordered_to("hang") else STEP_SECONDS)
    used = {}
    for x, y, ids in step:
        used.setdefault(step.attempt, []).extend(ids.tolist())
        step.backward(recipe.loss(model(x), y))
    optimizer.step()
    totals.add(model)
    job.log(loss=step.loss)
    trace(step=step.index, world_size=job.world_size, rank=job.rank, loss=step.loss, ids=used.get(step.attempt, []))
    # Diverge just before the replicas are compared, and only as a minority, so that no wrong gradient results.
    if (step.index + 1) % COMPARED_EVERY == 0 and job.world_size >= 3 * (1 + args.sharded) and ordered_to("diverge"):
        next(model.parameters()).data.add_(1e-3)
    if told_to_stop():
        job.stop()

weights = {name: whole(each) for name, each in model.state_dict().items()}
if job.rank == 0:
    torch.save({"model": weights, "totals": totals.state_dict()}, job.output_dir / "result.pt")
