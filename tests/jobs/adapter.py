"""Trains adapter_recipe.py, and traces the bytes that it receives and reads. DIFFERS names a part to spoil."""

import os

import torch
from adapter_recipe import STEPS, before, build, mean_loss, update
from points import add_points_inside_the_library, point, trace, where

import elastic_agent
from elastic_agent.checkpoint import restore
from elastic_agent.comm import relay
from elastic_agent.recovery.state_transfer import Transfer


def exchange(method, data, *rest, original=relay.exchange_chunk):
    if method == "send":
        point(f"chunk {rest[1] % 2**10}")
    original(method, data, *rest)
    if method == "recv":
        trace(received=data.nbytes)
        point(f"got {rest[1] % 2**10}")


def run(self, original=Transfer.run, **options):
    point("sending" if not options else "receiving")
    original(self, **options)


def read_into(storage, manifest, targets, original=restore.read_into):
    trace(wanted=sum(tensor.nbytes for _, tensor in targets))
    original(storage, manifest, targets)


relay.CHUNK_BYTES, relay.exchange_chunk, Transfer.run, restore.read_into = 2**17, exchange, run, read_into
add_points_inside_the_library()

job = elastic_agent.init()
model, average, encoder, optimizer, data = build()
if part := {"base": model.base, "encoder": encoder}.get(os.environ.get("DIFFERS")):
    part.weight[3, 3] += 1e-3
job.replicate(encoder)
job.track(model=job.replicate(model), average=average, optimizer=optimizer)

for step in job.steps(data, global_batch=8, micro_batch=1, total=STEPS, shuffle=False):
    where.update(step=step.index, rank=job.rank, world_size=job.world_size)
    point("before")
    before(step.index, model)
    for x in step:
        point("forward")
        step.backward(mean_loss(model, encoder, x))
    update(model, average, optimizer)
    trace(step=step.index, attempt=step.attempt, world_size=job.world_size)
    point("after")

if job.rank == 0:
    torch.save([model.state_dict(), average.state_dict()], job.output_dir / "result.pt")
