"""What keeps the driver's work in proportion to the number of workers."""

from benchmarks import driver_scale
from elastic_agent.control import events
from elastic_agent.protocol import messages as m
from tests.unit.control.test_control import Driver, node

WORKERS = range(1, 21)


def large_job():
    driver = Driver(*(node(f"n{worker}") for worker in WORKERS))
    driver.greet(*WORKERS)
    driver.wait(0.1)
    driver.hear(m.Initialized(), *WORKERS)
    driver.hear(m.Ready(), *WORKERS)
    driver.wait(0.1)
    driver.enter()
    return driver


def test_workers_that_are_lost_together_cost_one_generation():
    driver = large_job()
    for worker in WORKERS[:8]:
        driver(events.AgentGone(worker, "its connection closed"))
    driver.wait(0.1)
    assert {(order.number, order.world_size) for _, order in driver.sent(m.Generation)} == {(1, 20), (2, 12)}


def test_the_store_entries_of_one_tick_share_a_message_unless_a_loss_has_ended_their_generation():
    driver = large_job()
    for worker in WORKERS:
        driver.hear(m.StoreEntries(generation=1, values={str(worker): "00"}), worker)
    driver.wait(0.1)
    driver.hear(m.StoreEntries(generation=1, values={"late": "00"}), 2)
    driver(events.AgentGone(1, "its connection closed"))
    driver.wait(0.1)
    values = {str(worker): "00" for worker in WORKERS}
    assert driver.sent(m.StoreEntries) == [(tuple(WORKERS), m.StoreEntries(generation=1, values=values))]


def test_a_worker_that_is_to_leave_still_gets_the_store_entries_of_the_generation_that_it_trains_in():
    driver = Driver(node("a"), node("b")).train(1, 2)
    driver(events.ScaleRequested(1, 1))
    assert driver.sent(m.Depart) == [((2,), m.Depart(generation=2))]
    [relayed] = driver.hear(m.StoreEntries(generation=1, values={"everyone/nccl/0": "00"}), 1)
    assert relayed.agents == (1, 2)


def test_the_benchmarks_workers_train_and_regroup_under_the_real_driver():
    figures = driver_scale.measure(workers=12, seconds=0.1, losses=1)
    assert figures["workers"] == [12]
    assert 0 < figures["loss_seconds"][0] < figures["regroup_seconds"][0]


def test_a_loss_that_ends_a_script_before_the_next_tick_is_not_its_failure():
    driver = large_job()
    driver(events.AgentGone(1, "its connection closed"))
    driver.hear(m.Failing(traceback="PeerLost", broken=0), 2)
    driver.hear(m.Exited(code=1), 2)
    driver.wait(0.1)
    assert driver.state.failures == 0
    assert [worker.id for worker in driver.state.mode.holders] == list(WORKERS[2:])
