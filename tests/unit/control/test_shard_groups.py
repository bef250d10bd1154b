"""How the driver makes, places and disbands the groups of a sharded job."""

import itertools

import pytest

from elastic_agent.control import actions, events
from elastic_agent.control.state import Phase
from elastic_agent.protocol import messages as m
from tests.unit.control.test_control import READY, Driver, node
from tests.unit.control.test_sharded_policy import killed, world_sizes


def set_up(driver, workers, group_size, ready=READY):
    for worker in workers:
        driver.hear(m.Initialized(), worker)
    for worker in workers:
        driver.hear(ready.model_copy(update={"sharded": True, "group_size": group_size}), worker)


def start(group_size, rooms, **spec):
    driver = Driver(*(node(name, room, room) for name, room in zip("abcdef", rooms, strict=False)), **spec)
    while new := [agent.id for agent in driver.state.agents.values() if not agent.hello]:
        driver.greet(*new)
        set_up(driver, sorted(new, key=lambda worker: worker % 2), group_size)
    driver.enter()
    return driver


def places(driver):
    return "".join(agent.node.id for agent in driver.state.mode.members)


def restart(driver, *workers):
    driver.hear(m.Exited(code=-9, detail="", free_port=1), *workers)
    set_up(driver, workers, 2)


@pytest.mark.parametrize(
    ("rooms", "expected"), [([2, 2], "aabb"), ([3, 3], "aabb"), ([1, 2, 1], "bbac"), ([3, 1], "aaab")]
)
def test_groups_stay_within_nodes_where_they_fit(rooms, expected):
    assert places(start(2, rooms, max_workers=4)) == expected


def test_workers_beyond_the_last_whole_group_are_given_up_where_no_group_fits():
    driver = Driver(node("a", 2, 2), node("b", 2, 2), max_workers=3)
    driver.greet(1, 2, 3)
    set_up(driver, [3, 2, 1], group_size=2)
    assert places(driver) == "aa"


@pytest.mark.parametrize(
    ("rooms", "spec", "size"),
    [
        ([2, 2, 2], {}, 2),
        ([2, 4], {"min_workers": 2}, 2),
        ([2, 2], {"min_workers": 3}, 0),  # The model does not fit on a node.
        ([2, 2], {"max_workers": 3}, 0),  # There could be no second group.
        ([2, 3], {}, 0),
        ([1, 1, 1], {}, 0),
    ],
)
def test_each_node_is_a_group_by_default(rooms, spec, size):
    driver = start(0, rooms, **spec)
    assert {order.group_size for _, order in driver.sent(m.Generation)} == {size}
    assert len(driver.members) == min(sum(rooms), spec.get("max_workers", 6))


def test_the_survivors_of_two_broken_groups_make_a_new_one():
    driver = start(2, [1] * 6)
    first, second, third = (driver.members[at : at + 2] for at in (0, 2, 4))
    for lost in (first[0], third[0]):
        driver(events.AgentGone(lost, "killed"))
        driver.enter()
    assert (killed(driver), driver.members) == ([first[1], third[1]], second)
    driver.see(*(agent.node for agent in driver.state.agents.values() if agent.hello))
    restart(driver, first[1])
    assert driver.members == second
    restart(driver, third[1])
    driver.wait(11)  # Replacements may be starting.
    assert world_sizes(driver) == [6, 4, 2, 4] and driver.sent(m.Generation)[-1][1].planned
    assert driver.members[:2] == second and {*driver.members[2:]} == {first[1], third[1]}


def bring_up(driver, group_size=2, ready=READY):
    """Lets every worker that is ending or starting get as far as the job allows."""
    for _ in range(6):
        agents = list(driver.state.agents.values())
        driver.hear(m.Exited(code=-9, detail="", free_port=1), *(a.id for a in agents if a.phase is Phase.KILLING))
        driver.greet(*(agent.id for agent in agents if not agent.hello))
        driver.wait(0.1)
        set_up(driver, [agent.id for agent in agents if agent.phase is Phase.SETTING_UP], group_size, ready)
        driver.wait(0.1)
        driver.enter()


def with_a_group_across_nodes(**spec):
    """Nodes b and c each lose an agent, and their other workers make a group before the replacements start."""
    driver = start(2, [2, 2, 2], checkpoint_every=1000, **spec)
    (_, _, lost, b, also_lost, c) = driver.members
    for agent in lost, also_lost:
        driver(events.AgentGone(agent, "killed"))
        driver.enter()
    restart(driver, b, c)
    driver.wait(11)  # Replacements may be starting.
    driver.enter()
    assert places(driver) == "aabc"
    return driver


def test_a_group_that_spans_nodes_leaves_once_its_workers_can_stay_within_them():
    driver = with_a_group_across_nodes()
    first, generations = driver.members[:2], len(world_sizes(driver))
    bring_up(driver)
    assert places(driver) in ("aabbcc", "aaccbb") and driver.members[:2] == first
    assert not {*first} & {*killed(driver)} and not driver.sent(m.Save)
    assert all(order.planned for _, order in driver.sent(m.Generation) if order.number > generations)


def test_it_saves_first_if_the_others_are_too_few():
    driver = with_a_group_across_nodes(min_workers=4)
    bring_up(driver)
    assert places(driver) == "aabc" and driver.sent(m.Save)[-1][1].halt


def test_a_group_that_cannot_stay_within_a_node_is_left_alone():
    driver = start(2, [3, 3])
    bring_up(driver)
    assert places(driver) == "aabbab" and not killed(driver)


def test_a_partition_keeps_the_side_that_has_a_whole_group():
    driver = Driver(*(node(name, room, room) for name, room in zip("abcdef", [3, 1, 3, 1, 2, 2], strict=True)))
    bring_up(driver, group_size=4, ready=READY.model_copy(update={"plan": None}))
    assert places(driver) == "aaabcccdeeff"
    driver.state.network.cut = {(min(pair), max(pair)) for pair in itertools.product("ac", "bdef")}
    driver.wait(0.1)
    assert places(driver) == "eeff"


def test_with_no_whole_group_left_all_restart():
    driver = start(2, [1] * 4)
    members = driver.members
    for lost in members[1:3]:
        driver(events.AgentGone(lost, "killed"))
    assert killed(driver) == members[::3]
    assert "No whole group is left" in driver.did(actions.Record)[-1].text


def test_a_hang_is_blamed_on_the_last_rank_of_its_group():
    driver = start(2, [1] * 4, step_timeout=5)
    members = driver.members
    driver.wait(1)
    for worker, collectives in zip(members, (9, 9, 4, 3), strict=True):
        driver.hear(m.Stalled(collectives=collectives, seconds=6, idle=6), worker)
    driver.wait(0.1)
    assert [(workers, order.show_stack) for workers, order in driver.sent(m.Kill)] == [
        ((members[3],), True),
        ((members[2],), False),
    ]


def test_a_range_without_a_whole_group_is_refused():
    outcome, reason = start(4, [1] * 3, min_workers=2, max_workers=3).state.outcome
    assert outcome == "failed" and "--workers 4:8" in reason
