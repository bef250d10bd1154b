"""The least that an adapter does, around a model that its argument spoils."""

import sys

import torch
import torch.distributed as dist

from elastic_agent.recovery import restart_client
from tests.jobs import points

dist.init_process_group("gloo")
job, rank, fault = restart_client.current(), dist.get_rank(), sys.argv[1]
torch.manual_seed(0)
model = torch.nn.Linear(2, 1)
model.register_buffer("mask", torch.tensor([-torch.inf]))
job.watch({"model": model, "optimizer": (optimizer := torch.optim.SGD(model.parameters()))})
job.attach("loop")
for step in range(1, 7):
    model.weight.data += 1
    if step == 4 and (fault == "all NaN" or (fault, rank) == ("one NaN", 0)):
        model.weight.data[0, 0] = torch.nan
    if rank == 0 and fault in ("apart", "rounding"):
        model.weight.data *= 1.1 if fault == "apart" else 1 + 2e-7
    if fault == "own momentum":  # As in a distributed Muon, each rank has the state of other parameters.
        optimizer.state[model.weight]["momentum"] = torch.full((1, 2), 1.0 + rank)
    if fault == "missing momentum" and rank == 0:
        optimizer.state[model.weight]["momentum"] = torch.ones(1, 2)
    if fault == "rounded momentum":
        optimizer.state[model.weight]["momentum"] = torch.full((1, 2), 1 + 2e-7 * rank)
    # An infinite loss alone, as in a step that a GradScaler skips, stops nothing.
    job.due(step, torch.inf if step == 1 else model.weight.detach().sum())
    if step in (3, 6):
        job.save("loop", step, {"models": [model.state_dict()]}, texts={})
points.trace(final=model.weight.tolist())
