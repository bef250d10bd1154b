"""Gradient buckets over real process groups, whose ranks are threads. Every case has a fixed seed."""

import copy
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from elastic_agent.comm.process_group import Group
from elastic_agent.parallel import buckets
from elastic_agent.parallel.ddp import Replicas
from elastic_agent.protocol.errors import PeerLost, UsageError


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 100)


class Odd(nn.Module):
    """Has layers that only some micro-batches use, one that none does, and several dtypes and layouts."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 4, 2).double().to(memory_format=torch.channels_last)
        self.recomputed = nn.Linear(4, 4).double()
        self.experts = nn.ModuleList(nn.Linear(4, 4).double() for _ in range(3))
        self.phase, self.gain = nn.Parameter(torch.randn(4, dtype=torch.complex128)), nn.Parameter(torch.ones(()))
        self.spare = nn.Linear(4, 4).double()

    def forward(self, x, expert):
        hidden = checkpoint(self.recomputed, self.conv(x).flatten(1), use_reentrant=True)
        return (self.experts[expert](hidden) * self.phase).abs().mean() * self.gain


def take_step(replicas, group, losses):
    replicas.begin(group, 0)
    for number, loss in enumerate(losses, 1):
        replicas.backward(loss(), number, last=number == len(losses))
    replicas.finish()
    replicas.drop_unused(group.sum(replicas.allreduce_input()))


@pytest.mark.parametrize("size", [2, 3])
def test_any_split_gives_the_gradients_of_one_process(worlds, size):
    torch.manual_seed(0)
    rng, plain = random.Random(0), Odd()
    models = [copy.deepcopy(plain) for _ in range(size)]
    replicas = [Replicas([model], lambda: None) for model in models]
    for _ in range(12):
        batches = [(rng.randrange(size), torch.randn(3, 2, 2, 2).double(), rng.randrange(3)) for _ in range(3)]
        plain.zero_grad()
        sum(plain(x, expert) for _, x, expert in batches).backward()
        shares = [[] for _ in models]
        for rank, x, expert in batches:
            shares[rank].append(lambda model=models[rank], x=x, expert=expert: model(x, expert))
        with ThreadPoolExecutor(size) as ranks:
            list(ranks.map(take_step, replicas, worlds[size], shares))
        for model in models:
            for ours, right in zip(model.parameters(), plain.parameters(), strict=True):
                torch.testing.assert_close(ours.grad, right.grad)
                assert ours.grad is None or ours.grad.stride() == ours.stride()


class Alone:
    """Stands for a group of two whose other rank has no gradients."""

    def __init__(self):
        self.group, self.given, self.sum = Group(dist.HashStore(), 0, 1, "127.0.0.1"), [], lambda values: values

    def size(self):
        return 2

    def allreduce(self, tensors):
        self.given += tensors
        return self.group.allreduce(tensors)


@pytest.fixture
def alone():
    yield (group := Alone())
    group.group.abort_with("Done.")


def test_an_unused_layer_does_not_keep_the_others_from_being_reduced_during_the_backward_pass(alone):
    model, started = nn.Sequential(*(nn.Linear(5, 5) for _ in range(4))), []
    model[0].weight.register_hook(lambda _: started.append(len(alone.given)))
    replicas = Replicas([model], lambda: None)
    for _ in range(2):
        alone.given.clear()
        take_step(replicas, alone, [lambda: model[:3](torch.ones(5)).sum()])
    assert started == [0, 3]


def test_memory_is_used_again_unless_an_aborted_reduction_may_still_write_to_it(alone):
    model = nn.Linear(2, 2)
    replicas, losses = Replicas([model], lambda: None), [lambda: model(torch.ones(2)).sum()]
    take_step(replicas, alone, losses)
    (lost := Alone()).group.abort_with("A peer is gone.")
    with pytest.raises(PeerLost):
        take_step(replicas, lost, losses)
    take_step(replicas, alone, losses)
    assert lost.given[0] is alone.given[0] is not alone.given[1]
    lost.given[0].fill_(7)
    assert model.bias.grad.tolist() == [1, 1]


def test_a_gradient_that_comes_after_its_reduction_is_refused(alone):
    model = nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 5))

    def twice():
        hidden = checkpoint(model[1], model[0](torch.ones(5)), use_reentrant=True)
        return checkpoint(model[1], hidden, use_reentrant=True).sum()

    with pytest.raises(UsageError, match="use_reentrant=False"):
        take_step(Replicas([model], lambda: None), alone, [twice])


@pytest.mark.parametrize("keep", [lambda gradient: gradient, torch.Tensor.detach, torch.Tensor.numpy])
def test_a_gradient_that_the_script_keeps_stays_as_it_was(alone, keep):
    model, kept = nn.Linear(2, 1), []
    replicas = Replicas([model], lambda: None)
    for factor in (1, 2, 3):
        take_step(replicas, alone, [lambda factor=factor: factor * model(torch.ones(2)).sum()])
        kept.append(keep(model.bias.grad))
    assert [each.item() for each in kept] == [1, 2, 3]
