"""The least that an adapter does, for two trainings of four steps. Their steps are 0 to 3, and then 10 to 13."""

import torch
import torch.distributed as dist

from elastic_agent.recovery import restart_client
from tests.jobs import points

dist.init_process_group("gloo")
job, rank = restart_client.current(), dist.get_rank()
points.add_point_before_uploads()
for name, first in (("first", 0), ("second", 10)):
    done = job.load(name).get("done", 0)
    job.attach(name)
    while done < 4:
        points.where.update(step=first + done, rank=rank)
        points.point("forward")
        on_disk = [folder.parent.name for folder in job.saves() if (folder / "state.pt").exists()]
        points.trace(**points.where, on_disk=on_disk)
        done += 1
        if job.due(done) or done == 4:
            job.save(name, done, {"models": [torch.nn.Linear(1, 1).state_dict()], "done": done}, {}, final=done == 4)
    job.detach()
    points.point(f"after the {name}")
