"""What the driver does when the fleet moves its job to another zone, or gives it up."""

from dataclasses import replace

from autoscaler.demand import Grant
from elastic_agent.control import actions, events
from elastic_agent.protocol import messages as m
from tests.unit.control.test_control import READY, Driver, node

OLD, NEW = (node("a1"), node("a2")), (node("b1"), node("b2"))
MOVED = events.NodesSeen((*OLD, *NEW), Grant(zone="b", unsuitable=frozenset({"a1", "a2"})))


def test_the_old_zone_trains_until_the_new_one_can_take_over_and_the_two_never_mix():
    driver = Driver(*OLD, min_workers=1, max_workers=2).train(1, 2)
    driver(MOVED)
    driver.greet(3, 4)
    driver.hear(READY, 3)
    driver.wait(20)
    assert (driver.members, driver.sent(m.Save)) == ([1, 2], [])
    driver.hear(READY, 4)
    assert driver.sent(m.Save) == [((1, 2), m.Save(request=1, halt=True))]
    assert len(driver.sent(m.Generation)) == 2


def test_workers_that_have_no_state_yet_leave_the_old_zone_at_once():
    driver = Driver(*OLD, min_workers=2, max_workers=2)
    driver.greet(1, 2)
    driver.hear(m.Initialized(), 1, 2)
    driver.hear(READY, 1, 2)
    driver(MOVED)
    assert [action.agent for action in driver.did(actions.ReleaseAgent)] == [1, 2]


def test_an_unchanged_script_restarts_in_the_new_zone():
    driver = Driver(*OLD, min_workers=2, max_workers=2)
    driver.greet(1, 2)
    driver.hear(m.Attached(attached=True), 1, 2)
    driver(MOVED)
    driver.greet(3, 4)
    assert not driver.sent(m.Save)
    driver.hear(m.Warm(), 3, 4)
    assert driver.sent(m.Save) == [((1, 2), m.Save(request=1, halt=True))]


def test_a_job_that_is_given_up_saves_first_and_only_if_it_is_below_its_minimum():
    driver, given_up = Driver(*OLD, min_workers=2).train(1, 2), events.NodesSeen(OLD, Grant(hopeless="A quota."))
    driver(given_up)
    assert (driver.status.state, driver.sent(m.Save)) == ("running", [])
    driver(events.AgentGone(2, "its connection closed"))
    driver(events.NodesSeen(OLD[:1], given_up.grant))
    driver(events.AgentGone(3, "its node is gone"))
    assert (driver.state.outcome, driver.sent(m.Save)) == (None, [((1,), m.Save(request=1, halt=True))])
    driver(events.AgentGone(1, "its connection closed"))
    assert driver.state.outcome == ("failed", "The job cannot get the 2 workers that it needs. A quota.")


def test_the_first_node_of_the_new_zone_does_not_take_over_while_others_boot():
    driver = Driver(*OLD, min_workers=1, max_workers=2).train(1, 2)
    driver(events.NodesSeen((*OLD, NEW[0]), replace(MOVED.grant, booting=True)))
    driver.greet(3)
    driver.hear(READY, 3)
    driver.wait(20)
    assert not driver.sent(m.Save)
    driver(events.NodesSeen((*OLD, NEW[0]), MOVED.grant))
    assert driver.sent(m.Save) == [((1, 2), m.Save(request=1, halt=True))]
