"""What the driver decides while nodes install the job's packages."""

import pytest

from elastic_agent.control import actions, events, placement
from elastic_agent.control.preparing import installs
from elastic_agent.control.state import Packages
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.packages import PackageLock
from tests.unit.control.test_control import READY, Driver, node
from tests.unit.control.test_data_copies import DATA

LOCK = PackageLock(request="r", pins=("tiny==1",))
DONE, FAILED = m.Installed(lock=LOCK, count=1), m.InstallFailed(reason="No room.")


def greeted(optional=False, **spec):
    driver = Driver(node("a"), node("b"), **spec)
    driver.state.packages = Packages("requirements.txt", ("tiny",), optional)
    driver.greet(1, 2)
    return driver


def fail_on_b(driver):
    """Lets the newest agent fail, and waits for the one that is tried next."""
    driver.hear(FAILED, driver.state.last_agent)
    driver.wait(installs.PAUSE_AFTER_FAILURE + 1)
    if driver.state.last_agent in driver.state.agents:
        driver.greet(driver.state.last_agent)


def test_one_agent_resolves_and_another_takes_over_if_it_is_lost():
    driver = greeted(data=DATA, idle_timeout=1)
    driver.hear(m.Installing(doing="Building tiny"), 1)
    driver.wait(60)
    assert driver.status.reason == "Installing the packages of requirements.txt on 1 node: Building tiny."
    assert [agent.installing for agent in driver.state.agents.values()] == ["Building tiny", None]
    driver.wait(3.2, silent=[1])
    assert driver.state.agents[2].installing == ""
    driver.hear(DONE, 2)
    assert driver.did(actions.StoreLock) == [actions.StoreLock(LOCK)]
    assert driver.status.workers[0].state == "copying data"


@pytest.mark.parametrize(("optional", "preempted"), [(False, False), (True, False), (False, True)])
def test_an_install_that_keeps_killing_its_agent_is_given_up(optional, preempted):
    driver = Driver(node("0"), max_workers=1)
    driver.state.packages = Packages("requirements.txt", ("tiny",), optional)
    for agent in range(1, installs.MOST_FAILURES + 1):
        assert driver.state.packages and not driver.state.outcome
        driver.greet(agent)
        driver.wait(installs.PAUSE_AFTER_FAILURE + 1)
        driver.see(node(str(agent)))
        if preempted:
            driver.hear(m.NoticeReport(seconds_left=120, source="EC2"), agent)
        driver(events.AgentGone(agent, "its node ran out of memory"))
    assert bool(driver.state.outcome) == (not optional and not preempted)
    if optional:
        assert "out of memory" in driver.state.not_installed
    elif not preempted:
        assert driver.status.state == "failed" and "out of memory" in driver.status.reason


def test_packages_that_were_asked_for_fail_the_job_at_once():
    driver = greeted()
    driver.hear(FAILED, 1)
    assert driver.status.reason == "Node a cannot install the packages of requirements.txt.\nNo room."
    assert driver.status.state == "failed"


def test_a_job_that_needs_the_node_tries_it_a_few_times():
    driver = greeted(optional=True, min_workers=2)
    driver.hear(DONE, 1)
    for _ in range(installs.MOST_FAILURES):
        assert driver.status.state != "failed"
        fail_on_b(driver)
    assert driver.status.state == "failed" and driver.status.reason.endswith("No room.")


def test_a_job_that_trains_goes_on_and_stops_paying_for_nodes_that_fail():
    driver = greeted(max_workers=4)
    driver.hear(DONE, 1)
    driver.wait(5.1)
    driver.hear(m.Initialized(), 1)
    driver.hear(READY, 1)
    driver.wait(5.1)
    driver.enter()
    fail_on_b(driver)
    fail_on_b(driver)
    assert "b" in placement.demand(driver.state, driver.now).draining
    driver.state.excluded_until.clear()  # The same id stands for the node that replaces it.
    driver.state.packages.failed_nodes.clear()
    driver.wait(1)
    driver.greet(driver.state.last_agent)
    fail_on_b(driver)
    fail_on_b(driver)
    assert (driver.status.state, list(driver.state.agents)) == ("running", [1])
    assert placement.demand(driver.state, driver.now).most == 1
