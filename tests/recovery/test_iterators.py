"""A second source of samples is either restored in a newcomer, or refused by name."""

import pytest

from tests.recovery.test_loops import assert_ends_as_alone
from tests.rig.scripts import write_script
from tests.rig.story import join, kill

SCRIPT = """
import itertools
from torch.utils.data import DataLoader, DistributedSampler
from tests.jobs.points import point, where

def forever(source):
    while True:
        yield from source

def counting():
    at = 0
    while True:
        yield data[at]
        at += 1

prepare()
{set_up}
for {head}:
    where.update(step=step.index, rank=job.rank, world_size=job.world_size)
    {draw}
    for x, y in step:
        step.backward(loss_of(x, y) + loss_of(*extra))
    optimizer.step()
    point("after")
save()
"""
LEGAL = """
class Stateful:
    taken = 0

    def __iter__(self):
        for batch in itertools.islice(DataLoader(data, 8, generator=torch.Generator()), self.taken, None):
            self.taken += 1
            yield batch
        self.taken = 0

    def state_dict(self):
        return {"taken": self.taken}

    def load_state_dict(self, state):
        self.taken = state["taken"]

def noise():
    while True:
        yield torch.randn(1, dtype=torch.float64)

job.track(second=(second := Stateful()))
batches, noises, shown = forever(second), noise(), itertools.count()
validation = DataLoader(data, 8, num_workers=1, persistent_workers=True)
job.every(2, lambda: (list(validation), next(iter(validation)), print(next(shown))))
loader = DataLoader(data, 4, sampler=DistributedSampler(data), num_workers=1)
"""


def script(folder, set_up, head="step in steps()", draw="extra = next(batches)"):
    return write_script(folder, SCRIPT.format(set_up=set_up, head=head, draw=draw))


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        ("batches", ["batches = forever(DataLoader(data, 2))"]),
        ("batches", ["batches = itertools.cycle(list(data))"]),
        ("batches", ["batches = counting()"]),
        ("extra", ["", "step, extra in zip(steps(), list(data))", ""]),
    ],
)
def test_an_iterator_that_a_newcomer_would_start_again_is_refused(stage, tmp_path, name, parts):
    result = stage.run(script(tmp_path, *parts), nodes="a")
    assert (result.state, result.failures) == ("failed", 0)
    assert f"`{name}`" in result.reason and "keeps its position" in result.reason


def test_a_tracked_loader_that_would_shift_a_newcomers_random_numbers_is_refused(stage, tmp_path):
    result = stage.run(script(tmp_path, LEGAL.replace(", generator=torch.Generator()", "")), nodes="a")
    assert result.state == "failed" and "Give it `generator=torch.Generator()`" in result.reason


def test_a_tracked_loader_a_validation_loader_and_a_bare_distributed_sampler_are_right(stage, tmp_path):
    head, draw = (
        "step in job.steps(loader, global_batch=12, total=8)",
        "extra = next(batches); extra[1] += next(noises)",
    )
    path = script(tmp_path, LEGAL, head, draw)
    stage.run(path, join("b", step=1), kill(at="after", step=5, node="a"), nodes="a")
    assert_ends_as_alone(stage, tmp_path, script=path)
