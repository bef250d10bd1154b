import itertools
import random

import numpy
import pytest
import torch
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    Sampler,
    WeightedRandomSampler,
    get_worker_info,
)

from elastic_agent.checkpoint import tree
from elastic_agent.data.arguments import DataArguments
from elastic_agent.data.load_balance import Portion
from elastic_agent.data.streams.outages import OutagePolicy
from elastic_agent.protocol.errors import UsageError
from elastic_agent.recovery.state import OWN_KEY, Tracked

CPU, DATA = torch.device("cpu"), range(10)


class Run:
    def __init__(self, data, epochs=3, **arguments):
        sizes = {} if isinstance(data, DataLoader) else {"global_batch": 4, "micro_batch": 2}
        arguments = DataArguments(data, **sizes | {"collate_fn": list} | arguments).unwrapped()
        self.feed = arguments.feed({"seed": 0}, None, epochs, OutagePolicy(print, 1))
        self.loader, self.tracked = arguments.loader(self.feed, CPU), Tracked({}, self.feed, CPU)

    def __iter__(self):
        """Yields each step's micro-batches."""
        while not self.feed.ends_before(step := self.tracked.step):
            batches = [batch for _, batch in self.loader.micro_batches(step, Portion.even(0, 1))]
            self.tracked.step += 1
            self.feed.mark(step + 1)
            yield batches
        self.loader.close()


class Rows(IterableDataset):
    def __iter__(self):
        return iter(DATA)


class Counting(Sampler):
    """It has no length and no set_epoch(), and each epoch is longer than the last."""

    def __init__(self, seed=0):
        self.passes, self.rng = 0, numpy.random.default_rng(seed)

    def __iter__(self):
        self.passes += 1
        return iter(self.rng.integers(10, size=3 + 2 * self.passes))


class ByLength(Sampler):
    def __iter__(self):
        return iter(random.sample([[0, 1, 2], [3], [4, 5], [6, 7, 8, 9], [0]], 5))


def weighted(**options):
    return WeightedRandomSampler([0] * 5 + [1] * 5, 14, **options)


def flat(steps):
    return [sample for step in steps for batch in step for sample in batch]


def sizes(steps):
    return [sum(map(len, step)) for step in steps]


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: Run(DATA, drop_last=True), [4] * 6),
        (lambda: Run(Rows(), drop_last=True), [4] * 6),
        (lambda: Run(DATA, global_batch=lambda index: index + 1), [1, 2, 3, 4, 5, 5, 7, 3]),
        (lambda: Run(Rows(), global_batch=lambda index: index + 1), [1, 2, 3, 4, 5, 5, 7, 3]),
        (lambda: Run(DATA, global_batch=lambda index: index + 2, drop_last=True), [2, 3, 4, 5, 6]),
        (lambda: Run(Rows(), global_batch=lambda index: index + 2, drop_last=True), [2, 3, 4, 5, 6]),
        (lambda: Run(DATA, sampler=weighted()), [4, 4, 4, 2] * 3),
        (lambda: Run(DATA, sampler=Counting()), [4, 1, 4, 3, 4, 4, 1]),
        (lambda: Run(DataLoader(DATA, 3, shuffle=True, drop_last=True)), [3] * 9),
        (lambda: Run(DataLoader(DATA, 5, shuffle=True, generator=torch.Generator().manual_seed(1))), [5] * 6),
        (lambda: Run(DataLoader(DATA, 2, sampler=DistributedSampler(DATA, 4, 1)), global_batch=5), [5] * 6),
        (lambda: Run(DataLoader(DATA, batch_sampler=ByLength()), global_batch=10, micro_batch=2), [11] * 3),
    ],
)
def test_a_new_process_goes_on_from_any_step_with_the_same_samples(make, expected):
    run, states, steps = make(), [], []
    for step in run:
        steps.append(step)
        states.append(run.tracked.capture())
    assert sizes(steps) == expected
    for taken, state in enumerate(states, 1):
        (resumed := make()).tracked.load(state)
        assert list(resumed) == steps[taken:]


def test_samplers_give_what_they_would_give_a_plain_loop():
    plain = weighted(generator=torch.Generator().manual_seed(3))
    assert flat(Run(DATA, sampler=plain)) == [sample for _ in range(3) for sample in plain]
    whole = DistributedSampler(DATA, 1, 0, seed=5)
    expected = [sample for epoch in range(3) for sample in (whole.set_epoch(epoch), whole)[1]]
    assert flat(Run(DATA, sampler=DistributedSampler(DATA, 3, 2, seed=5))) == expected
    assert flat(Run(DataLoader(DATA, 4))) == [*DATA] * 3
    drawn = flat(Run(DATA, sampler=weighted()))
    assert set(drawn) == {5, 6, 7, 8, 9} and drawn[:14] != drawn[14:28]
    batches = [batch for step in Run(DataLoader(DATA, batch_sampler=ByLength()), epochs=1) for batch in step]
    assert sorted(batches) == sorted(ByLength())


def test_a_loaders_workers_use_its_functions():
    class Opened(list):
        def __getitem__(self, index):
            return self.offset + index

    def open_files(_):
        get_worker_info().dataset.offset = 100

    loader = DataLoader(Opened(DATA), 10, collate_fn=sum, num_workers=1, worker_init_fn=open_files)
    assert list(Run(loader, epochs=1, collate_fn=None)) == [[1045]]


def test_a_checkpoint_with_no_place_in_the_data_goes_on_where_its_step_says():
    run, resumed = Run(DATA), Run(DATA)
    list(itertools.islice(run, 4))
    state = tree.join(*run.tracked.capture())
    del state[OWN_KEY]["data"]["place"]
    resumed.tracked.load(tree.split(state))
    assert list(resumed) == list(run)


class Unseeded(Sampler):
    def __iter__(self):
        return iter(numpy.random.default_rng().integers(10, size=50))


class Halved(DistributedSampler):
    pass


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"sampler": Unseeded()}, "Unseeded cannot be repeated: it gave two different orders"),
        ({"sampler": iter(DATA)}, "cannot be read anew for each epoch"),
        ({"sampler": Halved(DATA, 2, 0)}, "Give Halved num_replicas=1 and rank=0"),
        ({"sampler": ByLength()}, "as its batch_sampler"),
        ({"sampler": [3, 10]}, "yields 10, but the dataset has 10 samples"),
        ({"sampler": []}, "yields no samples"),
        ({"sampler": [1], "shuffle": True}, "does not go with shuffle=True"),
        ({"global_batch": 11, "drop_last": True}, "nothing would be left"),
        ({"global_batch": lambda index: index}, r"global_batch\(0\) must be a whole number"),
        ({"global_batch": lambda index, calls=itertools.count(1): next(calls)}, "only on the step's index"),  # noqa: B008
    ],
)
def test_bad_input_is_refused_by_name(arguments, message):
    with pytest.raises(UsageError, match=message):
        list(Run(DATA, **arguments))


def test_a_sampler_that_differs_between_processes_or_is_changed_is_refused():
    with pytest.raises(UsageError, match="Counting cannot be repeated: it gives another order here"):
        Run(DATA, sampler=Counting(seed=1)).tracked.load(Run(DATA, sampler=Counting(seed=2)).tracked.capture())
    run = Run(DATA, sampler=(sampler := weighted()))
    sampler.weights[0] = 1
    with pytest.raises(UsageError, match="The script changed the sampler WeightedRandomSampler"):
        list(run)
