"""How a step's micro-batches are split among workers, on simulated timings."""

import itertools
import random

import pytest

from elastic_agent.data.load_balance import FIRST_RETRY, Portion, Split, apportion
from elastic_agent.protocol.batches import share


def duration(counts, costs):
    return max(count * cost for count, cost in zip(counts, costs, strict=True))


def run(split, costs, steps, noise=lambda: 1.0):
    """The split that each step used."""
    used = []
    for _ in range(steps):
        used.append(split.counts)
        seconds = [count * cost * noise() for count, cost in zip(split.counts, costs, strict=True)]
        split.observe([4] * sum(split.counts), seconds)
    return used


def changes(used):
    return sum(earlier != later for earlier, later in itertools.pairwise(used))


def jitter(seed, spread):
    """With a long pause now and then."""
    chance = random.Random(seed)
    return lambda: chance.lognormvariate(0, spread) * (5 if chance.random() < 0.03 else 1)


def test_portions_tile_any_step_in_order_and_no_other_split_ends_sooner():
    chance = random.Random(0)
    for _ in range(200):
        count, ranks = chance.randint(1, 8), range(chance.randint(1, 3))
        costs, everyone = tuple(chance.uniform(1, 9) for _ in ranks), chance.random() < 0.5
        assert [n for rank in ranks for n in Portion(rank, costs, everyone).numbers(count)] == list(range(count))
        assert all(Portion.even(rank, len(ranks)).numbers(count) == share(count, rank, len(ranks)) for rank in ranks)
        splits = [each for each in itertools.product(range(count + 1), repeat=len(ranks)) if sum(each) == count]
        assert duration(apportion(count, costs), costs) == min(duration(each, costs) for each in splits)


@pytest.mark.parametrize(("count", "world_size"), [(3, 3), (20, 3), (60, 2), (32, 8)])
def test_noise_never_moves_equal_workers_off_the_even_split(count, world_size):
    assert changes(run(Split(count, world_size), [0.1] * world_size, 600, jitter(count, 0.1))) == 0


def test_a_mixed_fleet_settles_near_the_ideal_split():
    for seed in range(15):
        chance = random.Random(seed)
        costs = [chance.uniform(0.05, 0.2) for _ in range(chance.randint(2, 6))]
        count = chance.randint(4 * len(costs), 60)
        used = run(Split(count, len(costs)), costs, 150, jitter(seed, 0.02))
        assert duration(used[-1], costs) <= 1.1 * duration(apportion(count, costs), costs), seed
        assert changes(used) <= 2, seed


def test_a_worker_that_slows_down_and_recovers():
    split = Split(20, 3)
    assert run(split, [0.05, 0.1, 0.05], 40)[4:] == [[8, 4, 8]] * 36
    run(split, [0.05] * 3, 40)
    assert split.portion(1) == Portion.even(1, 3)


def test_workers_with_nothing_are_tried_again_ever_more_rarely():
    split = Split(4, 4)
    used = run(split, [0.1, 0.9, 0.9, 0.9], 4 * FIRST_RETRY)
    tried = [len(list(steps)) for counts, steps in itertools.groupby(used) if counts == [1] * 4]
    assert (tried, used[-1]) == ([4, 4, 4], [4, 0, 0, 0])
    assert run(split, [0.1, 0.9, 0.9, 0.1], 4 * FIRST_RETRY)[-1] == [2, 0, 0, 2]


@pytest.mark.parametrize(
    ("sizes", "seconds"),
    [
        pytest.param([4, 4, 1], [0.8, 0.1], id="a short micro-batch that is quicker"),
        pytest.param([4, 4, 1], [0.4, 0.4, 0.4], id="one that is not"),
        pytest.param([4, 4, 4], [0.008, 0.001], id="too little to gain"),
        pytest.param([4, 4, 4], [0.8, 0.0], id="no measurement"),
        pytest.param([4, 4], [0.8, 0.1], id="an epoch's last step"),
    ],
)
def test_what_is_no_reason_to_change(sizes, seconds):
    split = Split(3, len(seconds))
    for _ in range(40):
        split.observe(sizes, seconds)
        assert split.portion(0) == Portion.even(0, len(seconds))
