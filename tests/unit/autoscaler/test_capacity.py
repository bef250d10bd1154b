"""The fleet's decisions, with no cluster."""

import json

import pytest

from autoscaler.capacity import Planner
from autoscaler.demand import Demand
from autoscaler.node_types import CONFIG_VARIABLE, NodeType, NodeTypes, read_node_types
from autoscaler.observation import SLOW_BOOT, SLOW_LAUNCH, LiveNode, Observation
from autoscaler.refusals import COOL_DOWN
from autoscaler.trace import BadTrace, read_trace
from elastic_agent.control import checkpointing
from elastic_agent.control.machine import new_state
from elastic_agent.protocol.spec import JobSpec

TYPES = NodeTypes(
    (NodeType("A", 4, 1, 8, False, "A"), NodeType("B", 16, 2, 8, False, "B"), NodeType("D", 4, 1, 8, True, "D")), 8, 4
)


def nodes(types):
    return tuple(LiveNode(f"{name}{at}", name, *{"B": (16, 2)}.get(name, (4, 1))) for at, name in enumerate(types))


@pytest.fixture
def plan():
    planner = Planner(TYPES)

    def plan(*demands, at=0, live="", **seen):
        made = planner.plan(Observation(nodes(live), **seen), demands, at)
        return "".join(sorted(kind.name for kind in made.wanted.elements())), *made.grants.values()

    return plan


def test_a_refused_type_gives_way_to_the_next_and_is_tried_again_later(plan):
    job = Demand("job", 1, 3)
    assert plan(job)[0] == "AAA"
    wanted, grant = plan(job, at=5, refused={"A": 4})
    assert (wanted, grant.news) == ("BB", "Asking for B. There is no capacity for A.")
    wanted, grant = plan(job, at=10, refused={"B": 9})
    assert (wanted, grant.news) == ("AAA", "There is no capacity for A, B. Still asking.")
    assert plan(job, at=15, refused={"A": 14})[0] == "BB"
    assert plan(job, at=15 + COOL_DOWN, booting={"i": "B"})[0] == "AB"
    assert plan(job, at=300, live="AB")[0] == plan(at=301, live="AB")[0] == ""


def test_slow_launches_and_boots_give_way_too(plan):
    job = Demand("job", 1, 1)
    assert plan(job, at=SLOW_LAUNCH + 1, asked={"A": 0})[0] == "B"
    assert plan(job, at=1000, booting={"i": "A"})[0] == "A"
    assert plan(job, at=1001 + SLOW_BOOT, booting={"i": "A"})[0] == "B"


def test_a_boot_that_ends_with_no_node_counts_as_a_refusal(plan):
    job = Demand("job", 1, 2)
    plan(job, booting={"i": "A", "j": "A"})
    plan(job, live="A", booting={"i": "A", "j": "A"})
    assert plan(job, live="A", booting={"j": "A"})[1].news == "Booting A."
    assert plan(job, live="A")[0] == "B"


def test_nodes_beyond_the_working_limit_are_given_up(plan):
    assert plan(Demand("job", 1, 99), live="AAAAAA")[1].share == 4


def test_a_doomed_node_is_replaced_at_once_within_the_clusters_limits(plan):
    assert plan(Demand("job", 1, 99), live="AAAA")[0] == ""
    assert plan(Demand("job", 1, 99, draining=frozenset({"A0"})), live="AAAA")[0] == "B"  # A is being reclaimed.
    assert plan(Demand("job", 1, 99, draining=frozenset(f"A{at}" for at in range(7))), live="A" * 7)[0] == "B"


def test_on_demand_nodes_need_consent_and_time_and_hold_only_the_minimum(plan):
    assert plan(Demand("job", 2, 4), at=10_000, live="A")[0] == "AAA"
    job = Demand("other", 2, 4, on_demand_after=600)
    assert plan(job, at=0, live="A")[0] == plan(job, at=599, live="A")[0] == "AAA"
    wanted, grant = plan(job, at=600, live="A")
    assert (wanted, grant.may_use_on_demand) == ("AAAD", True)
    assert plan(job, at=700, live="AD")[0] == "AAA"
    wanted, grant = plan(job, at=800, live="ADA")
    assert (wanted, grant.may_use_on_demand, grant.on_demand_nodes) == ("AA", False, {"D1"})


@pytest.mark.parametrize(
    ("jobs", "live", "shares"),
    [
        ([(1, 8), (1, 8)], "AAB", [2, 2]),
        ([(3, 8), (1, 8)], "AAB", [3, 1]),
        ([(1, 1), (1, 8)], "AAB", [1, 3]),
        ([(2, 2), (2, 2)], "AAA", [2, 1]),
        ([(4, 4), (1, 8)], "AAA", [0, 3]),
    ],
)
def test_jobs_share_nodes_minimums_first(plan, jobs, live, shares):
    _, *grants = plan(*(Demand(str(at), *job) for at, job in enumerate(jobs)), live=live)
    assert [grant.share for grant in grants] == shares


@pytest.mark.parametrize(
    ("demand", "message"),
    [(Demand("job", 1, 1, cpus=64), "No node type fits"), (Demand("job", 9, 9), "this cluster can have 8")],
)
def test_a_request_that_no_node_type_can_meet_launches_nothing(plan, demand, message):
    wanted, grant = plan(demand)
    assert wanted == ""
    assert message in grant.impossible


def test_the_shipped_cluster_file_gives_the_fleet_its_node_types(monkeypatch, request):
    monkeypatch.setenv(CONFIG_VARIABLE, str(request.config.rootpath / "cluster.yaml"))
    found = read_node_types()
    assert [kind.on_demand for kind in found.types].count(True) * 2 == len(found.types) > 2
    assert all(kind.label == kind.name and kind.gpus for kind in found.types)


def test_the_automatic_checkpoint_interval_follows_cost_and_risk():
    state = new_state(JobSpec(name="job", script="job.py"))
    assert checkpointing.interval(state) == 30
    state.checkpoints.pause, state.checkpoints.duration = 1, 10
    assert checkpointing.interval(state) == 240
    state.total_losses = 3
    assert checkpointing.interval(state) == 120
    state.checkpoints.pause = 1000
    assert checkpointing.interval(state) == 900


def test_a_trace_saved_on_windows(tmp_path):
    text = json.dumps({"metadata": {"gap_seconds": 300}, "data": [2, 0, 1.0]}, indent=1).replace("\n", "\r\n")
    (tmp_path / "trace").write_text(text, "utf-8-sig")
    trace = read_trace(tmp_path / "trace")
    assert [trace.least_between(at, at + 120) for at in (0, 200, 600, 900)] == [2, 0, 1, 2]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is not JSON"),
        ("[1]", "lacks metadata.gap_seconds"),
        ('{"metadata": {"gap_seconds": 0}, "data": [1]}', "above 0"),
        ('{"metadata": {"gap_seconds": 1}, "data": []}', "must list"),
        ('{"metadata": {"gap_seconds": 1}, "data": [1, NaN]}', "tick 1 has nan"),
    ],
)
def test_a_malformed_trace(tmp_path, text, message):
    (tmp_path / "trace").write_text(text)
    with pytest.raises(BadTrace, match=message):
        read_trace(tmp_path / "trace")


def test_the_older_job_keeps_its_workers_when_its_driver_is_heard_last(plan):
    _, *grants = plan(Demand("young", 2, 2, since=9), Demand("old", 2, 2, since=1), live="AA")
    assert [grant.share for grant in grants] == [2, 0]
