"""The least that an adapter does, in a restarted script that saves one training before it loads another."""

import torch
import torch.distributed as dist

from elastic_agent.recovery import restart_client
from tests.jobs import points

dist.init_process_group("gloo")
job = restart_client.current()
points.where["rank"] = dist.get_rank()
name = "first" if job.newest("second") else "second"
job.attach(name)
job.save(name, 1, {"models": [torch.nn.Linear(1, 1).state_dict()], "name": name}, texts={}, final=True)
points.point("saved")
points.trace(loaded=job.load("second")["name"], name=name)
dist.barrier()
