"""The soak test's job. Its argument is the folder for its trace, where files tell it to hang, diverge or stop."""

import json
import os
import socket
import sys
import time
from pathlib import Path

import torch
from regression import GLOBAL_BATCH, MICRO_BATCH, build, data

import elastic_agent

FOLDER, HOST = Path(sys.argv[1]), socket.gethostname()
STEP_SECONDS, COMPARED_EVERY = 0.08, 100


def ordered_to(verb):
    try:
        (FOLDER / HOST / verb).unlink()
    except FileNotFoundError:
        return False
    return True


job = elastic_agent.init()
model, optimizer, tally = build()
job.track(model=job.replicate(model), optimizer=optimizer, tally=tally)

for step in job.steps(data(), global_batch=GLOBAL_BATCH, micro_batch=MICRO_BATCH, total=10**7, shuffle=False):
    time.sleep(3600 if ordered_to("hang") else STEP_SECONDS)
    used = {}
    for x, y, ids in step:
        used.setdefault(step.attempt, []).extend(ids.tolist())
        step.backward(torch.nn.functional.mse_loss(model(x), y))
    optimizer.step()
    tally.add(model)
    job.log(loss=step.loss)
    row = {"host": HOST, "pid": os.getpid(), "step": step.index, "world_size": job.world_size, "loss": step.loss}
    with (FOLDER / "trace.jsonl").open("a") as trace:
        trace.write(json.dumps(row | {"ids": used.get(step.attempt, [])}) + "\n")
    # Diverge just before the replicas are compared, and only as a minority, so that no wrong gradient results.
    if (step.index + 1) % COMPARED_EVERY == 0 and job.world_size >= 3 and ordered_to("diverge"):
        model.bias.data += 1e-3
    if (FOLDER / "stop").exists():
        job.stop()

if job.rank == 0:
    torch.save({"model": model.state_dict(), "tally": tally.state_dict()}, job.output_dir / "result.pt")
