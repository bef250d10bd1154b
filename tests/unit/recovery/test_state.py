"""Tracked state in one process: plain containers, many tensors, and what is refused with a remedy."""

import copy
import random

import numpy
import pytest
import torch
from torch import nn

from elastic_agent.checkpoint import tree
from elastic_agent.checkpoint.stateful import InPlace
from elastic_agent.data.streams.iterable import refuse_node_splitter
from elastic_agent.protocol.errors import UsageError
from elastic_agent.recovery.state import Tracked

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("make", "draw"),
    [
        (torch.Generator, lambda each: torch.rand((), generator=each)),
        (random.Random, random.Random.random),
        (numpy.random.default_rng, numpy.random.Generator.random),
        (numpy.random.RandomState, numpy.random.RandomState.rand),
    ],
)
def test_a_generator_goes_on_where_it_was(make, draw):
    old, new = make(), make()
    draw(old)
    InPlace(new).load_state_dict(tree.join(*tree.split(InPlace(old).state_dict())))
    assert draw(new) == draw(old)


def test_a_dictionary_is_loaded_into_its_own_tensors():
    present = {"average": (average := torch.zeros(2)), "stale": 1}
    InPlace(present).load_state_dict({"value": {"average": torch.ones(2), "best": 0.5}})
    assert present == {"average": average, "best": 0.5} and average.tolist() == [1, 1]


def test_many_tensors_are_loaded_in_linear_time(monkeypatch):
    old = nn.ModuleList(nn.Linear(1, 1) for _ in range(1500))
    new = copy.deepcopy(old)
    nn.init.ones_(old[-1].weight)
    monkeypatch.setattr(nn.Module, "load_state_dict", None)
    Tracked({"model": new}, None, CPU).load(Tracked({"model": old}, None, CPU).capture())
    assert new[-1].weight == 1


def test_a_lazy_layer_is_refused_with_the_remedy():
    with pytest.raises(UsageError, match=r"model\.weight belongs to a lazy layer.*one forward pass in the set-up"):
        Tracked({"model": nn.LazyLinear(2)}, None, CPU).check_savable()


def test_a_pipeline_that_splits_by_node_is_refused_with_the_remedy():
    def split_by_node(shards):
        return shards

    with pytest.raises(UsageError, match=r"WebDataset has split_by_node.*nodesplitter=None"):
        refuse_node_splitter(type("WebDataset", (), {"pipeline": [["0.tar"], split_by_node]})())
