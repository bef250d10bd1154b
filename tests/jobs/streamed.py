"""A job on the stream at its argument, with dropout and augmentation."""

import json
import os
import sys
import time

import torch
import torch.distributed as dist
from points import add_points_inside_the_library, point, trace, where
from torch import nn

import elastic_agent
from elastic_agent.storage.s3_files import S3Files


class Numbers(torch.utils.data.IterableDataset):
    """Under DIFFERS, it skips a row. Under ROW_SECONDS, the first 20 rows take so long each once the loop runs."""

    def __iter__(self):
        for id in range(100):
            if id < 20 and dist.is_initialized():
                time.sleep(float(os.environ.get("ROW_SECONDS", 0)))
            if str(id) != os.environ.get("DIFFERS"):
                yield {"id": id}


def sample(row):
    trace(parsed=row["id"])
    x = (torch.arange(1, 5, dtype=torch.float64) * row["id"]).sin()
    return x + 0.1 * torch.randn(4, dtype=torch.float64), x.sum(0, keepdim=True), row["id"]


def counted(files, file, start, stop, read=S3Files.read):
    trace(bytes=len(data := read(files, file, start, stop)))
    return data


S3Files.read = counted
add_points_inside_the_library()
job = elastic_agent.init()
model = job.replicate(nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.3), nn.Linear(8, 1)).double())
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
job.track(model=model, optimizer=optimizer)
if sys.argv[1] == "Numbers":
    data = elastic_agent.stream(Numbers(), sample, buffer_rows=10)
else:
    data = elastic_agent.stream(sys.argv[1], sample, buffer_bytes=8000)

for step in job.steps(data, global_batch=12, micro_batch=2, **json.loads(sys.argv[2])):
    where.update(step=step.index, rank=job.rank, world_size=job.world_size)
    point("before")
    used = {}
    for x, y, ids in step:
        point("forward")
        used.setdefault(step.attempt, []).extend(ids.tolist())
        step.backward(nn.functional.mse_loss(model(x), y))
    optimizer.step()
    trace(step=step.index, epoch=step.epoch, rank=job.rank, world_size=job.world_size, ids=used.get(step.attempt, []))
    point("after")

if job.rank == 0:
    torch.save(model.state_dict(), job.output_dir / "result.pt")
