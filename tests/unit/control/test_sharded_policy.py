"""The driver's decisions for a job whose state is sharded."""

import pickle

import pytest

from elastic_agent.control import actions, checkpointing, events
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.manifest import CheckpointId, Layout, Shard
from tests.unit.control.test_control import READY, Driver, node

SHARDED = READY.model_copy(update={"sharded": True})


@pytest.fixture
def driver():
    driver = Driver(*map(node, "abc"), checkpoint_every=1000)
    driver.greet(1, 2, 3)
    driver.hear(m.Initialized(), 1, 2, 3)
    driver.hear(SHARDED, 1, 2, 3)
    driver.enter()
    return driver


def killed(driver):
    return [worker for workers, _ in driver.sent(m.Kill) for worker in workers]


def world_sizes(driver):
    return [order.world_size for _, order in driver.sent(m.Generation) if order.rank == 0]


def halt(driver):
    """The members save as ordered, and none is stopped before the commit."""
    workers, order = driver.sent(m.Save)[-1]
    assert order.halt and driver.status.reason == "Saving a checkpoint, to restart with other workers."
    checkpoint, shard = CheckpointId(run=1, generation=1, step=5), Shard(file="", size=0, sha256="", pieces=())
    parts = {"checkpoint": checkpoint, "shard": shard, "layout": Layout(tree="", tensors=()), "layout_digest": 0}
    for rank, worker in enumerate(workers):
        driver.hear(m.ShardSaved(request=order.request, rank=rank, world_size=len(workers), **parts), worker)
    assert not killed(driver) and not driver.did(actions.ReleaseAgent)
    driver.state = pickle.loads(pickle.dumps(driver.state))
    driver(events.Committed(checkpoint))


def restart(driver, *workers):
    driver.hear(m.Exited(code=-9), *workers)
    driver.hear(SHARDED, *workers)


def test_a_newcomer_warms_up_beside_the_others_and_then_waits_for_their_restart(driver):
    driver.see(*map(node, "abcd"))
    driver.greet(4)
    driver.wait(20)
    assert not driver.sent(m.Save)
    driver.hear(SHARDED, 4)
    halt(driver)
    assert killed(driver) == [1, 2, 3]
    driver.wait(30)
    restart(driver, 1, 2, 3)
    assert world_sizes(driver) == [3, 4]


def test_a_warned_worker_trains_on_but_leaves_time_for_the_save(driver):
    driver.hear(m.NoticeReport(seconds_left=120), 2)
    driver.wait(60)
    assert not any(order.halt for _, order in driver.sent(m.Save))
    driver.wait(15)
    halt(driver)
    restart(driver, 1, 3)
    assert (world_sizes(driver), driver.did(actions.ReleaseAgent)) == ([3, 2], [actions.ReleaseAgent(2)])


def test_a_minimum_that_is_out_of_reach_saves_first(driver):
    driver(events.ScaleRequested(4, 4, ()))
    halt(driver)
    restart(driver, 1, 2, 3)
    assert (world_sizes(driver), driver.status.state) == ([3], "waiting")


def test_an_unwarned_loss_restarts_the_rest_is_no_failure_and_brings_checkpoints_closer(driver):
    driver.state.spec = driver.state.spec.model_copy(update={"checkpoint_every": None})
    driver.state.checkpoints.pause = 5
    before = checkpointing.interval(driver.state)
    driver(events.AgentGone(2, "killed"))
    assert killed(driver) == [1, 3]
    restart(driver, 1, 3)
    assert (world_sizes(driver), driver.state.failures) == ([3, 2], 0)
    assert checkpointing.interval(driver.state) < before
