"""What the driver decides while nodes copy --data."""

from autoscaler.demand import Grant
from elastic_agent.control import actions, events
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.spec import DataSource
from tests.unit.control.test_control import READY, Driver, node

URL = "s3://b/p"
DATA = (DataSource(url=URL, folder="data"),)
HALF = m.DataProgress(url=URL, digest="first", files=3, size=2**31, done=2**30)


def training_on_one_of_two_nodes():
    driver = Driver(node("a"), node("b", 2), data=DATA, idle_timeout=1, step_timeout=1000)
    driver.greet(1, 2, 3)
    driver.hear(HALF, 1, 2)
    driver.hear(m.DataReady(), 1)
    driver.wait(5.1)
    driver.hear(m.Initialized(), 1)
    driver.hear(READY, 1)
    driver.wait(5.1)
    driver.enter()
    return driver


def test_a_long_copy_is_shown_and_is_no_hang_or_idleness():
    driver = Driver(node("a"), data=DATA, idle_timeout=1, step_timeout=1)
    driver.greet(1)
    assert driver.status.reason == "Waiting for the nodes to copy --data."
    driver.hear(HALF, 1)
    driver.wait(120)
    assert (driver.status.state, driver.status.reason) == ("starting", f"Copying {URL} to 1 node: 1.0 GB of 2.0 GB.")
    assert not driver.sent(m.Launch) and not driver.did(actions.ReleaseAgent)
    driver.hear(m.DataReady(), 1)
    assert len(driver.sent(m.Launch)) == 1


def test_the_agents_of_one_node_start_as_one_group():
    driver = Driver(node("a", 2), data=DATA)
    driver.greet(1, 2)
    driver.hear(m.DataReady(), 1, 2)
    assert [launch.env["WORLD_SIZE"] for _, launch in driver.sent(m.Launch)] == ["2", "2"]


def test_a_node_that_finds_other_data_is_left_out_while_the_rest_train():
    driver = training_on_one_of_two_nodes()
    assert [worker.state for worker in driver.status.workers] == ["training", "copying data", "copying data"]
    driver.hear(HALF.model_copy(update={"digest": "second"}), 2)
    assert driver.did(actions.ReleaseAgent) == [actions.ReleaseAgent(2), actions.ReleaseAgent(3)]
    assert "has changed since the first node listed it" in driver.did(actions.Record)[-1].text
    assert driver.status.state == "running"


def test_a_job_that_needs_the_node_fails_instead_of_waiting_for_ever():
    driver = training_on_one_of_two_nodes()
    driver.wait(3.2, silent=[1])
    driver.hear(m.DataFailed(url=URL, reason="No room."), 2)
    assert (driver.status.state, driver.status.reason) == ("failed", f"Node b cannot copy --data {URL}. No room.")


def test_an_on_demand_agent_is_kept_until_a_spot_one_has_the_data():
    driver, dear = Driver(data=DATA, on_demand_after=0), frozenset({"dear"})
    driver(events.NodesSeen((node("dear"),), grant=Grant(on_demand_nodes=dear, may_use_on_demand=True)))
    driver.greet(1)
    # The fleet withdraws its consent as soon as a spot node is there.
    both = events.NodesSeen((node("dear"), node("spot")), grant=Grant(on_demand_nodes=dear))
    driver(both)
    driver.greet(2)
    driver(both)
    assert not driver.did(actions.ReleaseAgent)
    driver.hear(m.DataReady(), 2)
    driver(both)
    assert driver.did(actions.ReleaseAgent) == [actions.ReleaseAgent(1)]
