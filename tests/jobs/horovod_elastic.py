"""An elastic Horovod script with a fixed global batch. Arguments: the epochs, and the method that ends each step."""

import sys
import time

import torch
from horovod_recipe import GLOBAL_BATCH, SAMPLES, build, loss_of, weights
from points import point, trace, where
from torch.utils.data import DataLoader, DistributedSampler

import elastic_agent.horovod as hvd
from elastic_agent.integrations.horovod.commits import CommittedState
from elastic_agent.integrations.horovod.world import group
from elastic_agent.recovery import agent_client

AWAITED = {
    "await a generation": lambda: agent_client.current.prepared(),
    "await a save": lambda: agent_client.current.save_order,
    "await a save and a generation": lambda: agent_client.current.save_order and agent_client.current.prepared(),
}


def visit(name):
    if (answer := point(name)) == "drift":
        weight = next(model.parameters())
        weight.data.add_(1)
        optimizer.state[weight]["drift"] = torch.ones(1)
    awaited = AWAITED.get(answer, lambda: True)
    while not awaited():
        time.sleep(0.01)


def commit_or_miss(ledger, commit=CommittedState.commit):
    """On "miss", this rank's records reach its peers, but a loss keeps it from committing."""
    if point("committing") == "miss":
        ledger.merge()
        group().wait_until_aborted()
    commit(ledger)
    point("committed")


CommittedState.commit = commit_or_miss

hvd.init()
model, optimizer, schedule = build(seed=hvd.rank())
optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
sampler = hvd.elastic.ElasticSampler(range(SAMPLES))
held_out = DistributedSampler(range(6), hvd.size(), hvd.rank(), shuffle=False)
hvd.barrier()


def set_batch_size():
    global batch_size
    batch_size = GLOBAL_BATCH // hvd.size()


def trace_reset():
    trace(reset=state.step, own=torch.cat([state.own, model.own]).unique().tolist())


@hvd.elastic.run
def train(state, epochs, boundary):
    for state.epoch in range(state.epoch, epochs):  # noqa: B020
        sampler.set_epoch(state.epoch)
        for number, ids in enumerate(DataLoader(range(SAMPLES), batch_size, sampler=sampler)):
            where.update(step=state.step, rank=hvd.rank(), world_size=hvd.size())
            loss_of(model, ids).backward()
            visit("backward")
            optimizer.step()
            optimizer.zero_grad()  # Last, so that a step which is given up leaves its gradients behind.
            schedule.step()
            sampler.record_batch(number, batch_size)
            trace(**where, ids=ids.tolist(), weights=weights(model), held_out=list(held_out))
            state.step += 1
            state.own.fill_(hvd.rank())
            model.own.fill_(hvd.rank())
            visit("after")
            getattr(state, boundary)()
    visit("returning")
    return {"steps": state.step}


set_batch_size()
# These differ between ranks, and are large enough to lie in several shards.
own = torch.zeros(1000)
model.register_buffer("own", own.clone())
state = hvd.elastic.TorchState(model, optimizer, schedule=schedule, sampler=sampler, epoch=0, step=0, own=own)
state.register_reset_callbacks([set_batch_size, trace_reset])
returned = train(state, int(sys.argv[1]), sys.argv[2])
visit("end")
trace(returned=returned, final=weights(model), ranks=hvd.allgather_object(hvd.rank()))
