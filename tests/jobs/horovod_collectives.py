"""Every rank checks each collective, and DistributedOptimizer, against what it can work out alone."""

import copy
import warnings

import torch
from horovod_recipe import X, Y, build, loss_of, weights
from points import trace
from torch import nn

import elastic_agent.horovod as hvd
from elastic_agent import ElasticError

warnings.simplefilter("error", UserWarning)  # As a scheduler gives when it misses its optimizer's steps.
hvd.init()
rank, size = hvd.rank(), hvd.size()
every, mine = X[: 2 * size].view(size, 2, 4), X[2 * rank : 2 * rank + 2]


def same(actual, expected, atol=1e-12):
    torch.testing.assert_close(actual, expected, rtol=0, atol=atol)


def reductions():
    expected = {hvd.Average: torch.mean, hvd.Sum: torch.sum, hvd.Min: torch.amin, hvd.Max: torch.amax}
    for op, reduce in (expected | {hvd.Product: torch.prod}).items():
        same(hvd.allreduce(mine, op=op, prescale_factor=2, postscale_factor=5), 5 * reduce(2 * every, 0))
    same(hvd.allreduce(mine.T, average=False), every.sum(0).T)
    same(hvd.allreduce(torch.tensor(rank**2)), torch.tensor(sum(each**2 for each in range(size)) // size))
    narrowed = hvd.allreduce(mine, compression=hvd.Compression.fp16)
    same(narrowed, every.mean(0), atol=1e-2)
    same(narrowed, narrowed.half().double())
    grouped = hvd.grouped_allreduce([mine, torch.tensor([rank]), mine[0], torch.zeros(0)], op=hvd.Max)
    same(grouped, [every.amax(0), torch.tensor([size - 1]), every.amax(0)[0], torch.zeros(0)])

    target = nn.Parameter(mine.clone())
    first, second = hvd.allreduce_async(mine, name="first"), hvd.allreduce_async_(target, name="second", op=hvd.Sum)
    assert hvd.synchronize(second) is target and hvd.poll(second)
    same(target.data, every.sum(0))
    same([hvd.synchronize(first), hvd.synchronize(first)], [every.mean(0)] * 2)
    same(hvd.allreduce_(mine.clone()), every.mean(0))
    same(hvd.grouped_allreduce_([mine.clone()]), [every.mean(0)])


def gathers_and_broadcasts():
    same(hvd.allgather(X[:rank]), torch.cat([X[:each] for each in range(size)]))
    same(hvd.allgather(torch.tensor(rank == 1)), torch.arange(size) == 1)
    assert hvd.allgather_object({"rank": "x" * rank}) == [{"rank": "x" * each} for each in range(size)]
    assert hvd.broadcast_object(range(rank), root_rank=1) == range(1)
    same(hvd.broadcast(mine.T, 1), every[1].T)
    same(hvd.broadcast_(mine.clone(), 2), every[2])
    assert hvd.allgather_object((hvd.cross_rank(), hvd.cross_size())) == [(each, size) for each in range(size)]

    def trained(seed):
        model, optimizer, _ = build(seed)
        optimizer.param_groups[0]["lr"] *= seed
        if seed == 1:  # The others' optimizers have no state yet.
            loss_of(model, [0]).backward()
            optimizer.step()
        return model, optimizer

    (model, optimizer), (root_model, root_optimizer) = trained(rank), trained(1)
    hvd.broadcast_parameters(model.state_dict(), root_rank=1)
    hvd.broadcast_optimizer_state(optimizer, root_rank=1)
    assert weights(model) == weights(root_model)
    same(optimizer.state_dict(), root_optimizer.state_dict())


def gradients():
    def gradient(collective, of=mine):
        leaf = of.clone().requires_grad_()
        (collective(leaf).mul_(rank + 1)).sum().backward()
        return leaf.grad

    mean = torch.full_like(mine, (size + 1) / 2)
    same(gradient(hvd.allreduce), mean)
    same(gradient(lambda leaf: hvd.allreduce(leaf, op=hvd.Sum)), size * mean)
    same(gradient(lambda leaf: hvd.broadcast(leaf, 1)), mean * (rank == 1))
    start, rows = rank * (rank + 1) // 2, size * (size + 1) // 2
    same(gradient(lambda leaf: hvd.allgather(leaf) * X[:rows], X[: rank + 1]), mean[0] * X[start : start + rank + 1])


def training(op=hvd.Average, clip=False, schedule_first=False, closure=False, atol=1e-12, **options):
    """Each rank takes two backward passes a step. Only rank 1 uses `rare`, and nobody uses `unused`."""

    def loss(model, step, rank, part):
        ids = [6 * step + 2 * rank + part]
        return loss_of(model["main"], ids) + ((model["rare"](X[ids]) - Y[ids]).square().sum() if rank == 1 else 0)

    plain = nn.ModuleDict({"main": build()[0], "rare": nn.Linear(4, 1), "unused": nn.Linear(1, 1)}).double()
    model = copy.deepcopy(plain)
    reference, optimizer = (torch.optim.SGD(each.parameters(), 0.01, 0.9, weight_decay=0.1) for each in (plain, model))
    schedules = [torch.optim.lr_scheduler.ExponentialLR(reference, 0.5)]
    if schedule_first:
        schedules.append(torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5))
    optimizer = hvd.DistributedOptimizer(optimizer, op=op, backward_passes_per_step=2, **options)
    if not schedule_first:
        schedules.append(torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5))
    for step in range(3):
        reference.zero_grad()
        total = sum(loss(plain, step, each, part) for each in range(size) for part in range(2))
        (total / size if op == hvd.Average else total).backward()
        if clip:
            nn.utils.clip_grad_norm_(plain.parameters(), 0.1)
        reference.step()

        def backward(step=step):
            optimizer.zero_grad()
            for part in range(2):
                loss(model, step, rank, part).backward()

        if closure:
            optimizer.step(backward)
        elif clip:
            backward()
            optimizer.synchronize()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            with optimizer.skip_synchronize():
                optimizer.step()
        else:
            backward()
            optimizer.step()
        for schedule in schedules:
            schedule.step()
    same(model.state_dict(), plain.state_dict(), atol)
    assert hvd.allgather_object(weights(model)) == [weights(model)] * size


def sampling():
    """Seven samples over three ranks: the last round is filled up, and records merge."""
    state = hvd.elastic.ObjectState(sampler=hvd.elastic.ElasticSampler(range(7), shuffle=False), rank=rank)
    assert list(state.sampler) == [[0, 3, 6], [1, 4, 0], [2, 5, 1]][rank]
    state.sampler.record_batch(0, 2)
    state.sync()
    assert (list(state.sampler), len(state.sampler), state.rank) == ([6], 1, 0)


def mismatches():
    for call in (
        lambda: hvd.allreduce(mine, name="loss" if rank < 2 else "accuracy"),
        lambda: hvd.allreduce(torch.zeros(1 + rank)),
        lambda: hvd.barrier() if rank else hvd.broadcast_object(1),
    ):
        try:
            call()
        except ElasticError as error:
            trace(mismatch=str(error))


reductions()
gathers_and_broadcasts()
gradients()
training(gradient_predivide_factor=4)
training(op=hvd.Sum, clip=True, schedule_first=True)
training(closure=True, schedule_first=True)
training(compression=hvd.Compression.fp16, atol=1e-3)
sampling()
mismatches()
hvd.shutdown()
