import collections

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from elastic_agent.checkpoint import tree
from elastic_agent.data import indexed, seeds
from elastic_agent.data.indexed import IndexedFeed
from elastic_agent.data.shuffle import Permutation
from elastic_agent.protocol.batches import BatchPlan
from elastic_agent.protocol.errors import ElasticError
from elastic_agent.recovery.state import OWN_KEY, Tracked


def feed_of(samples, **changes):
    plan = BatchPlan(**{"samples": samples, "global_batch": 8, "micro_batch": 4, "shuffle": True, "seed": 0} | changes)
    return IndexedFeed(range(samples), plan, 10, list)


def tracking(feed):
    return Tracked({}, feed, torch.device("cpu"))


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.integers(1, 1100), st.integers(0, 2**63 - 1))
def test_the_computed_order_is_a_permutation(count, seed):
    assert sorted(Permutation(count, seed)) == list(range(count))


def test_the_computed_order_favours_no_sample():
    firsts = collections.Counter(Permutation(5, seed)[0] for seed in range(1000))
    assert all(160 < firsts[sample] < 240 for sample in range(5))
    tenths = collections.Counter(key // 10**8 for key in feed_of(10**9).keys(0, range(2000)))
    assert all(160 < tenths[tenth] < 240 for tenth in range(10))


def test_a_trillion_samples_need_no_table_and_their_order_never_changes():
    feed = feed_of(10**12)
    assert feed.keys(0, range(3)) == [674989204346, 620367024571, 718025845442]
    assert feed.keys(feed.plan.steps_per_epoch, range(3)) != feed.keys(0, range(3))


def test_a_job_keeps_the_order_that_it_began_with(monkeypatch):
    table = torch.randperm(100, generator=torch.Generator().manual_seed(seeds.derive(0, "epoch", 0))).tolist()
    assert feed_of(100).keys(0, range(100)) == table
    monkeypatch.setattr(indexed, "LARGEST_TABLE", 50)
    new, resumed = feed_of(100), feed_of(100)
    tracking(resumed).load(stored := tracking(new).capture())
    assert resumed.keys(0, range(100)) == new.keys(0, range(100)) != table
    earlier_release = tree.join(*stored)
    del earlier_release[OWN_KEY]["data"]
    tracking(resumed).load(tree.split(earlier_release))
    tracking(newcomer := feed_of(100)).load(tracking(resumed).capture())
    assert resumed.keys(0, range(100)) == newcomer.keys(0, range(100)) == table


def test_another_global_batch_is_refused_with_both_values():
    with pytest.raises(ElasticError, match="global_batch is 4, not 8 as when it was saved"):
        tracking(feed_of(100, global_batch=4)).load(tracking(feed_of(100)).capture())
