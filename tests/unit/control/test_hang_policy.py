"""Which rank counts as hung, with no process and no clock."""

import pytest

from elastic_agent.control import events, faults, placement
from elastic_agent.protocol import messages as m
from tests.unit.control.test_control import READY, Driver, node
from tests.unit.control.test_restart_mode import running, world_sizes


def training(step_time=1, **spec):
    driver = Driver(node("a"), node("b"), **spec).train(1, 2)
    driver.state.step_time = step_time
    return driver


def stall(driver, seconds, collectives, **report):
    driver.wait(0.1)
    for worker, count in collectives.items():
        driver.hear(m.Stalled(collectives=count, seconds=seconds, idle=seconds, **report), worker)
    driver.wait(0.1)
    return [worker for workers, _ in driver.sent(m.Kill) for worker in workers]


@pytest.mark.parametrize(("step_time", "limit"), [(0.01, 60), (30, 600), (None, 1200)])
def test_the_default_follows_the_step_time(step_time, limit):
    driver = training(step_time)
    assert stall(driver, limit - 1, {1: 8, 2: 7}) == []
    assert stall(driver, limit, {1: 8, 2: 7}) == [2]


def test_ranks_that_all_stand_still_get_longer_and_the_jobs_own_waits_never_count():
    driver = training()
    assert stall(driver, 5000, {1: 8, 2: 7}, excused=True) == stall(driver, 599, {1: 8, 2: 8}) == []
    assert stall(driver, 600, {1: 8, 2: 8}) == [1, 2]


def test_a_report_of_the_wait_for_a_hung_rank_is_not_held_against_the_survivor():
    driver = training(step_timeout=5)
    stall(driver, 5, {1: 8, 2: 7})
    assert stall(driver, 5.5, {1: 8}) == [2]
    driver.hear(m.Arrived(generation=2), 1)
    assert stall(driver, 0, {}) == [2]


def test_every_rank_that_is_behind_is_restarted_at_once():
    driver = Driver(node("a"), node("b"), node("c"), step_timeout=5).train(1, 2, 3)
    assert stall(driver, 5, {1: 9, 2: 7, 3: 6}) == [2, 3]


def test_collectives_that_do_not_match_end_a_job_that_is_being_cancelled():
    driver = training()
    driver(events.CancelRequested())
    driver.hear(m.Stalled(collectives=8, seconds=6, idle=6, summing=True), 1)
    stall(driver, 6, {2: 8})
    assert "waits in a collective that its peers have not called" in driver.status.reason


def test_a_node_that_keeps_hanging_is_replaced():
    driver = training(step_timeout=5)
    for _ in range(3):
        stall(driver, 5, {1: 8, 2: 7})
        driver.enter()
        driver.hear(m.Exited(code=-9), 2)
        driver.hear(READY, 2)
        driver.enter()
    assert list(driver.state.agents) == [1]
    assert placement.demand(driver.state, driver.now).draining == {"b"}


def test_strikes_expire():
    driver = training(step_timeout=5)
    for _ in range(4):
        assert stall(driver, 5, {1: 8, 2: 7})[-1] == 2
        driver.enter()
        driver.hear(m.Exited(code=-9), 2)
        driver.hear(READY, 2)
        driver.enter()
        driver.now += faults.STRIKE_LASTS / 2
    assert list(driver.state.agents) == [1, 2]


def stand(driver, seconds, groups, **report):
    """The ranks of a worker group report a stall. Returns those whose stack is asked for."""
    driver.actions.clear()
    for worker, counts in groups.items():
        counts = counts if isinstance(counts, dict) else {"0": counts}
        usual = {"collectives": 0, "seconds": seconds, "idle": seconds, "training": True, "in_step": True}
        driver.hear(m.Stalled(groups=counts, **usual | report), worker)
    driver.wait(0.1)
    return [worker for workers, kill in driver.sent(m.Kill) if kill.show_stack for worker in workers]


@pytest.mark.parametrize(("step_time", "limit"), [(0.01, 300), (30, 600)])
def test_a_worker_group_restarts_for_the_rank_that_is_awaited_and_that_is_no_failure(step_time, limit):
    driver = running("abc")
    assert stand(driver, limit - 1, {1: 8, 2: 7, 3: 8}, step_time=step_time) == []
    assert stand(driver, limit, {1: 8, 2: 7, 3: 8}, step_time=step_time) == [2]
    driver.hear(m.Exited(code=-9), 1, 2, 3)
    assert (world_sizes(driver), driver.state.failures) == ([3], 0)


@pytest.mark.parametrize(
    ("counts", "report"),
    [((8, 7), {"idle": 0}), ((8, 7), {"in_step": False}), ((8, 8), {}), (({},), {})],
)
def test_what_the_default_leaves_alone_in_a_worker_group_and_a_given_time_does_not(counts, report):
    nodes, groups = "ab"[: len(counts)], dict(enumerate(counts, 1))
    assert stand(running(nodes), 1e6, groups, **report) == []
    assert len(counts) in stand(running(nodes, step_timeout=5), 5, groups, **report)


def test_a_worker_groups_set_up_its_saves_and_its_end_never_count():
    driver, groups = running(step_timeout=5), {1: 8, 2: 7}
    assert stand(driver, 99, groups, training=False) == stand(driver, 99, groups, excused=True) == []
    driver.hear(m.Exited(code=0), 1)
    assert stand(driver, 99, {2: 7}) == []


def test_a_rank_that_waits_in_a_subgroup_is_not_named():
    groups = {1: {"all": 5, "pair": 3}, 2: {"all": 5, "pair": 2}, 3: {"all": 6}}
    assert stand(running("abc", step_timeout=5), 5, groups) == [2]


@pytest.mark.parametrize(("step_timeout", "named"), [(5, [2]), (None, [])])
def test_a_rank_of_a_worker_group_that_holds_the_gil(step_timeout, named):
    driver = running(step_timeout=step_timeout)
    stand(driver, 0, {1: 7, 2: 7})
    worker = driver.state.agents[2].worker
    worker.heard = worker.stalled_at = driver.now - 1000
    assert stand(driver, 1000, {1: 8}) == named


def test_a_worker_group_that_keeps_hanging_loses_the_node_or_else_ends():
    def hang(driver):
        stand(driver, 5, {1: 8, 2: 7})
        driver.hear(m.Exited(code=-9), 1, 2)

    spare, needed = running(step_timeout=5), running(step_timeout=5, min_workers=2)
    for _ in range(faults.MOST_STRIKES):
        hang(spare)
    assert world_sizes(spare) == [1]
    for _ in range(2 * faults.MOST_SETBACKS + 1):
        hang(needed)
    assert "keep hanging" in needed.state.outcome[1]


@pytest.mark.parametrize(("peers_count", "fails"), [(8, True), (9, False)])
def test_a_collective_that_one_rank_alone_calls_ends_the_job(peers_count, fails):
    driver = training()
    stall(driver, 6, {1: 8})
    stall(driver, 6, {2: peers_count}, summing=True)
    assert bool(driver.state.outcome) == fails
    assert not fails or "a collective that its peers have not called" in driver.state.outcome[1]
