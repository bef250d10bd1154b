"""Finding a model that is not finite, and replicas that differ."""

import math

import pytest
import torch

from elastic_agent.checkpoint.fingerprint import fingerprint
from elastic_agent.recovery.finite import FiniteCheck
from elastic_agent.recovery.protocol import odd_ones_out


@pytest.mark.parametrize(
    ("name", "value", "problem"),
    [
        ("0.weight", math.nan, "model.0.weight holds NaN"),
        ("0.bias", -math.inf, "model.0.bias holds infinity"),
        ("1.running_var", math.inf, "model.1.running_var holds infinity"),
        ("learned_mask", math.nan, "model.learned_mask holds NaN"),
        ("learned_mask", -math.inf, None),
        ("later_mask", -math.inf, None),
        ("0.weight", 60000, None),  # Only the sum overflows.
    ],
)
def test_what_counts_as_not_finite(name, value, problem):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2)).half()
    model.learned_mask = torch.nn.Parameter(torch.tensor([0, -math.inf]))
    model.register_buffer("later_mask", torch.zeros(2))
    check = FiniteCheck({"model": model})
    model.state_dict()[name].fill_(value)
    assert check.problem() == problem


def test_an_optimizer_that_holds_nan():
    (weight := torch.nn.Parameter(torch.zeros(2))).grad = torch.ones(2)
    optimizer = torch.optim.Adam([weight])
    check = FiniteCheck({"optimizer": optimizer})
    optimizer.step()
    optimizer.state[weight]["exp_avg"][0] = math.nan
    assert check.problem() == "optimizer.state.0.exp_avg holds NaN"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64])
@pytest.mark.parametrize("shape", [(3, 5), (128, 128), (70, 101)])
def test_the_checksum_sees_values_move(dtype, shape):
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)
    swapped = weight.clone()
    swapped[-1, -2:] = weight[-1, -2:].flip(0)
    moved = [weight, weight.flip(0), weight.roll(1, 1), weight.T, swapped]
    assert len({fingerprint([each], ()) for each in moved}) == len(moved)
    assert fingerprint([weight.T.contiguous().T], ()) == fingerprint([weight], ())


def test_a_finite_replica_wins():
    good, bad = fingerprint([torch.ones(1)], ()), fingerprint([torch.tensor([math.nan])], (), finite=False)
    assert odd_ones_out([bad, bad, good]) == odd_ones_out([bad, bad, good], by_majority=False) == [0, 1]
    assert odd_ones_out([bad, bad]) == []
