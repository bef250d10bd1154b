"""The sums of `init(bitwise=True)` over real process groups, whose ranks are threads. Every case has a fixed seed."""

import copy
import itertools
import math
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from elastic_agent.comm import nccl
from elastic_agent.parallel import tree_sum
from elastic_agent.parallel.bitwise import BitwiseBuffers, BitwiseReplicas
from elastic_agent.parallel.loss_scaling import LossWeights
from elastic_agent.parallel.tree_sum import TreeSum
from elastic_agent.protocol.errors import UsageError


@pytest.fixture(autouse=True)
def small_segments(monkeypatch):
    monkeypatch.setattr(tree_sum, "_SEGMENT_BYTES", 1024)
    monkeypatch.setattr(nccl, "_all_pairs", False)


def on_every_split(worlds, count, rng, work):
    """Calls `work(group, numbers)` on all ranks of each world, with random shares that may be empty."""
    results = []
    for size, groups in worlds.items():
        cuts = [0, *sorted(rng.randint(0, count) for _ in range(size - 1)), count]
        with ThreadPoolExecutor(size) as ranks:
            results += ranks.map(work, groups, itertools.starmap(range, itertools.pairwise(cuts)))
    return results


def summed(terms):
    def work(group, numbers):
        total = TreeSum([torch.empty(300)], torch.float32, group.size())
        total.begin(len(terms))
        for number in numbers:
            if terms[number] is not None:
                total.add(number, [terms[number]])
        return total.finish(group)[0]

    return work


def bits(tensor):
    return None if tensor is None else bytes(tensor.resolve_conj().contiguous().view(-1).view(torch.uint8).tolist())


def wild_terms(count, seed):
    """Each element has a scale of its own, from denormal to 1e30, and its terms differ a thousandfold."""
    generator = torch.Generator().manual_seed(seed)
    scales = torch.logspace(-42, 27, 300) * 1000 ** torch.rand(count, 300, generator=generator)
    return scales * torch.randn(count, 300, generator=generator)


@pytest.mark.parametrize("count", [1, 2, 3, 6, 7, 13, 32, 45])
def test_any_split_gives_the_bits_of_the_whole_tree(worlds, count):
    for seed in range(4):
        rng = random.Random(seed)
        terms = [None if rng.random() < seed / 4 else term for term in wild_terms(count, seed)]
        level = [torch.full((300,), -0.0) if term is None else term for term in terms]
        while len(level) > 1:
            level = [sum(level[at + 1 : at + 2], level[at]) for at in range(0, len(level), 2)]
        assert set(map(bits, on_every_split(worlds, count, rng, summed(terms)))) == {bits(level[0])}


@pytest.mark.parametrize("count", [8, 64, 500])
def test_every_element_is_as_accurate_as_in_float32(worlds, count):
    terms = wild_terms(count, count)
    exact = torch.tensor([math.fsum(column) for column in terms.T.tolist()], dtype=torch.float64)
    total, *_ = on_every_split({3: worlds[3]}, count, random.Random(count), summed(terms))
    magnitude = terms.double().abs().sum(0)
    ours, accumulated = ((each - exact).abs() / magnitude for each in (total, sum(terms)))
    assert ours.max() <= math.ceil(math.log2(count)) * 2**-24
    assert ours.mean() <= accumulated.mean()


def test_infinity_nan_and_signed_zeros_come_out_as_in_any_sum(worlds):
    terms = torch.full((5, 300), -0.0)
    terms[1, 1], terms[4, 2], terms[2, 3], terms[0, 4], terms[3, 4] = 0.0, math.inf, math.nan, math.inf, -math.inf
    terms[:, 5] = 1e38
    for total in on_every_split(worlds, 5, random.Random(0), summed(terms)):
        assert str(total[:6].tolist()) == "[-0.0, 0.0, inf, nan, nan, inf]"


def test_gradients_of_every_type_and_buffers_do_not_depend_on_the_split(worlds):
    dtypes = torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128
    generator, count = torch.Generator().manual_seed(0), 11
    inputs = torch.randn(count, 4, 3, generator=generator)
    model = nn.ParameterDict(
        {str(number): torch.randn(3, 4, dtype=dtype, generator=generator).T for number, dtype in enumerate(dtypes)}
        | {"sparse": torch.ones(5, 3), "sometimes": torch.ones(()), "never": torch.ones(2), "empty": torch.ones(0)}
    )
    model.norm = nn.BatchNorm1d(3)
    model.register_buffer("seen", torch.zeros((), dtype=torch.int64))

    def loss_of(model, number):
        model.seen += 4
        x, rows = model.norm(inputs[number]), torch.tensor([number % 3, 1, 1, 4])
        loss = sum((model[str(place)].conj() * x).abs().square().mean() for place in range(len(dtypes)))
        loss = loss + (nn.functional.embedding(rows, model["sparse"], sparse=True) * x).sum()
        return loss + model["sometimes"] * x[0, 0] if number == 6 else loss

    def work(group, numbers):
        own = copy.deepcopy(model)
        replicas, buffers = BitwiseReplicas([own]), BitwiseBuffers([own])
        replicas.begin(group, count)
        buffers.begin([], count)
        for number in numbers:
            replicas.backward(loss_of(own, number), number, last=number == numbers[-1])
            buffers.after_micro_batch(number, 4)
        replicas.finish()
        replicas.drop_unused(group.sum(replicas.allreduce_input()))
        assert buffers.allreduce_inputs(group) == []
        buffers.apply(torch.zeros(0), 4 * count)
        assert all(each.grad.stride() == each.stride() for each in own.parameters() if each.dim() == 2)
        return [*(each.grad for each in own.parameters()), *own.buffers()]

    results = on_every_split(worlds, count, random.Random(1), work)
    assert len({tuple(map(bits, result)) for result in results}) == 1
    sum(loss_of(model, number) for number in range(count)).backward()
    plain = [
        *(each.grad if each.grad is None else each.grad.to_dense() for each in model.parameters()),
        *model.buffers(),
    ]
    for ours, expected in zip(results[0], plain, strict=True):
        loose = {"rtol": 0.03, "atol": 0} if expected is not None and expected.element_size() == 2 else {}
        torch.testing.assert_close(ours, expected, **loose)


def test_half_precision_is_rounded_only_once(worlds):
    model = nn.ParameterList([torch.ones((), dtype=torch.bfloat16)])
    (replicas := BitwiseReplicas([model])).begin(worlds[1][0], 4)
    for number, gradient in enumerate([1024, 1, -1024, 1]):
        replicas.backward(model[0] * gradient, number, last=number == 3)
    replicas.finish()
    assert model[0].grad == 2


def test_the_first_steps_loss_scale_does_not_depend_on_the_split(worlds):
    tokens = [0, 0, 3, 900, 70, 20000]

    def work(group, numbers):
        weights = LossWeights([1] * len(tokens), group, None, bitwise=True)
        for number in numbers:
            weights.add(number, torch.ones(()), tokens[number])
        weights.prepare()
        return weights.outcome(group.sum(weights.allreduce_input()))

    outcomes = {each for seed in range(4) for each in on_every_split(worlds, len(tokens), random.Random(seed), work)}
    assert [outcome.correction for outcome in outcomes] == [4 * len(tokens) / sum(tokens)]


def test_a_gradient_that_would_miss_the_sum_is_refused(worlds):
    model = nn.ParameterList([torch.ones(()), nn.Parameter(torch.ones(()), requires_grad=False)])
    (replicas := BitwiseReplicas([model])).begin(worlds[1][0], 2)
    replicas.backward(model[0] * 2, 0, last=False)
    model[0].backward()
    with pytest.raises(UsageError, match=r"not loss\.backward"):
        replicas.finish()
    replicas.begin(worlds[1][0], 2)
    with pytest.raises(UsageError, match="unfrozen in the inner loop"):
        replicas.backward(model[1].requires_grad_() * 2, 0, last=False)
