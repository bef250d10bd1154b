"""What the fleet does when EC2 refuses, against a cloud that answers at once and a clock that the test moves."""

import itertools
from collections import Counter
from dataclasses import replace

import pytest

from autoscaler.capacity import Planner
from autoscaler.demand import Demand
from autoscaler.node_types import NodeType, NodeTypes
from autoscaler.observation import LiveNode, Observation
from autoscaler.refusals import MOST_FAILED_BOOTS, FailedBoot, Reason

MODELS, BOOT = {"g6.xlarge": "L4", "g5.xlarge": "A10G", "g4dn.xlarge": "T4"}, 120
QUOTA, CAPACITY = "MaxSpotInstanceCountExceeded", "InsufficientInstanceCapacity"


class Cloud:
    """`refusal(kind)` gives EC2's code, or None for a launch. The set-up fails on the `broken` instance types."""

    def __init__(self, *demands, refusal=lambda kind: None, broken=(), nodes=4, reports_boots=True, on_demand=False):
        pools = [
            NodeType(f"{name}.{zone}", 4, 1, 2 * nodes, False, "label", zone, f"spot-{name}", name, model)
            for name, model in MODELS.items()
            for zone in "abc"
        ]
        pools += [NodeType(f"dear.{zone}", 4, 1, 2 * nodes, True, "label", zone, "dear") for zone in "abc" * on_demand]
        self.planner = Planner(NodeTypes(tuple(pools), 2 * nodes, nodes, True, reports_boots=reports_boots))
        self.demands, self.refusal, self.broken, self.reports_boots = list(demands), refusal, broken, reports_boots
        self.live, self.booting, self.launched, self.calls = {}, {}, [], []
        self.refused, self.reasons, self.failed, self.now, self.ids = {}, {}, [], 0, itertools.count()
        self.proven = False

    def run(self, seconds):
        """Stops early if the first job is given up, and returns its grant."""
        for self.now in range(self.now, self.now + seconds, 5):  # noqa: B020
            for name, (kind, _) in [each for each in self.booting.items() if self.now >= each[1][1] + BOOT]:
                del self.booting[name]
                if kind.instance_type not in self.broken:
                    self.live[name] = kind
                elif self.reports_boots:
                    self.failed.append(FailedBoot(name, kind.name, self.now, "failed. Its log ends:\n    No such file"))
            seen = Observation(
                tuple(LiveNode(name, kind.name, 4, 1) for name, kind in self.live.items()),
                booting={name: kind.name for name, (kind, _) in self.booting.items()},
                refused=self.refused,
                reasons=self.reasons,
                failed_boots=tuple(self.failed),
                proven=self.proven or bool(self.live),
            )
            plan = self.planner.plan(seen, self.demands, self.now)
            self.grants = list(plan.grants.values())
            if self.grants[0].hopeless:
                break
            for kind in (plan.wanted - Counter(kind for kind, _ in self.booting.values())).elements():
                self.launch(kind)
        return self.grants[0]

    def launch(self, kind):
        self.calls.append(self.now)
        if code := self.refusal(kind):
            self.refused[kind.name], self.reasons[kind.name] = self.now, Reason(code, "AWS's own words.")
        else:
            self.booting[f"i-{next(self.ids)}"] = kind, self.now
            self.launched.append(kind)

    def holding(self, capacity):
        """Limits each pool to so many nodes, and any other to none."""
        self.refusal = lambda kind: CAPACITY if self.launched.count(kind) >= capacity.get(kind.name, 0) else None
        return self

    @property
    def instances(self):
        return len(self.live) + len(self.booting)


@pytest.mark.parametrize(
    ("code", "move"),
    [
        (QUOTA, "Service Quotas"),
        ("VcpuLimitExceeded", "Service Quotas"),
        ("UnauthorizedOperation", "head's role"),
        ("AuthFailure.ServiceLinkedRoleCreationNotPermitted", "head's role"),
        ("InvalidAMIID.NotFound", "--image latest"),
        ("InvalidParameterValue", "Correct cluster.yaml"),
    ],
)
def test_a_refusal_that_waiting_cannot_fix_fails_a_job_that_has_no_other_type(code, move):
    cloud = Cloud(Demand("job", 2, 4), refusal=lambda kind: code)
    verdict = cloud.run(3600).hopeless
    assert f"({code}): AWS's own words." in verdict and move in verdict
    assert cloud.now < 120

    cloud = Cloud(Demand("job", 2, 4), refusal=lambda kind: code if kind.gpu_model != "T4" else None)
    assert not cloud.run(3600).hopeless
    assert [kind.gpu_model for kind in cloud.live.values()] == ["T4"] * 4


@pytest.mark.parametrize("code", [CAPACITY, "Unsupported", "RequestLimitExceeded", "PendingVerification"])
def test_a_refusal_that_may_pass_is_named_and_backs_off(code):
    cloud = Cloud(Demand("job", 2, 4), refusal=lambda kind: code)
    grant = cloud.run(3600)
    assert code in grant.news and not grant.hopeless
    assert len([at for at in cloud.calls if at > 600]) <= 3000 / 10
    cloud.refusal = lambda kind: None if kind.name == "g5.xlarge.b" else code
    cloud.run(120 + BOOT)
    assert len(cloud.live) == 4


def test_a_job_that_meets_its_quota_while_growing_trains_on_and_replaces_a_lost_node():
    cloud = Cloud(Demand("job", 2, 4), refusal=lambda kind: QUOTA if cloud.instances + lingering >= 2 else None)
    lingering = 0
    grant = cloud.run(3600)
    assert (len(cloud.live), grant.hopeless) == (2, None) and QUOTA in grant.news
    assert len(cloud.calls) < 80
    cloud.live.popitem()
    lingering = 1  # EC2 counts the lost instance for a little longer.
    assert not cloud.run(100).hopeless
    lingering = 0
    assert not cloud.run(100 + BOOT).hopeless
    assert len(cloud.live) == 2


def test_a_quota_that_another_job_fills_is_waited_for():
    cloud = Cloud(Demand("first", 2, 2), refusal=lambda kind: QUOTA if cloud.instances >= 2 else None)
    cloud.run(2 * BOOT)
    cloud.demands.append(Demand("second", 2, 2, since=1))
    cloud.run(3600)
    assert [grant.hopeless for grant in cloud.grants] == [None, None]


@pytest.mark.parametrize(("most", "reports_boots"), [(1, True), (4, True), (32, True), (32, False)])
def test_a_failing_set_up_launches_few_nodes_and_shows_the_log(most, reports_boots):
    cloud = Cloud(Demand("job", 1, most), broken=MODELS, nodes=32, reports_boots=reports_boots)
    assert ("\n    No such file\n" if reports_boots else "ray monitor") in cloud.run(3600).hopeless
    assert len(cloud.launched) == MOST_FAILED_BOOTS


@pytest.mark.parametrize("reports_boots", [True, False])
def test_a_slow_set_up_is_no_failure_and_launches_no_more_nodes(monkeypatch, reports_boots):
    monkeypatch.setitem(globals(), "BOOT", 1200)
    cloud = Cloud(Demand("job", 4, 4), reports_boots=reports_boots)
    assert not cloud.run(1220).hopeless
    assert len(cloud.launched) == len(cloud.live) == 4


def test_a_set_up_that_fails_on_one_type_gives_way_to_the_next():
    cloud = Cloud(Demand("job", 4, 4), broken=["g6.xlarge"])
    assert not cloud.run(3600).hopeless
    assert [kind.gpu_model for kind in cloud.launched] == ["L4"] * 4 + ["A10G"] * 4


def test_a_set_up_that_failed_while_the_job_trained_is_tried_again_when_it_is_needed():
    cloud = Cloud(Demand("job", 1, 1))
    cloud.run(2 * BOOT)
    cloud.broken, cloud.demands = MODELS, [Demand("job", 1, 4)]
    assert not cloud.run(1800).hopeless
    assert len(cloud.launched) == 1 + MOST_FAILED_BOOTS
    cloud.broken = ()
    cloud.live.clear()
    assert not cloud.run(10 + BOOT).hopeless and cloud.live


def test_a_replacement_comes_from_another_pool_in_the_same_zone():
    cloud = Cloud(job := Demand("job", 2, 2))
    cloud.run(2 * BOOT)
    cloud.demands = [replace(job, draining=frozenset({"i-0"}))]
    cloud.run(15)
    assert [kind.name for kind in cloud.launched] == ["g6.xlarge.a", "g6.xlarge.a", "g5.xlarge.a"]


@pytest.mark.parametrize("name", ["a10g", "g5", "g5.xlarge", "spot-g5.xlarge"])
def test_a_job_gets_only_the_gpu_types_that_it_names(name):
    cloud = Cloud(Demand("other", 1, 1), Demand("job", 2, 2, gpu_types=frozenset({name}), since=1))
    cloud.run(2 * BOOT)
    assert [kind.gpu_model for kind in cloud.live.values()] == ["L4", "A10G", "A10G"]
    assert [grant.unsuitable for grant in cloud.grants] == [{"i-1", "i-2"}, {"i-0"}]


def test_a_gpu_type_that_the_cluster_lacks_launches_nothing():
    cloud = Cloud(Demand("job", 1, 1, gpu_types=frozenset({"a10g", "h100"})))
    assert "--gpu h100 is none of this cluster's GPU types: g6.xlarge (L4), g5" in cloud.run(10).impossible
    assert not cloud.calls


def test_a_restarted_fleet_leaves_each_job_in_its_zone():
    assert Cloud(Demand("job", 1, 1, zone="c")).run(10).zone == "c"


def test_a_new_job_waits_for_the_quota_that_the_last_jobs_instances_still_fill():
    cloud = Cloud(Demand("job", 2, 2), refusal=lambda kind: QUOTA if cloud.now < 200 else None)
    cloud.proven = True
    assert not cloud.run(900).hopeless
    assert len(cloud.live) == 2


def test_nodes_that_are_only_at_risk_are_not_left_for_a_zone_with_fewer():
    cloud = Cloud(job := Demand("job", 1, 4)).holding({"g6.xlarge.a": 4, "g6.xlarge.b": 1})
    cloud.run(2 * BOOT)
    cloud.demands = [replace(job, draining=frozenset(cloud.live), at_risk=frozenset(cloud.live))]
    assert cloud.run(600).zone == "a"
    cloud.demands = [replace(job, draining=frozenset(cloud.live))]
    assert cloud.run(300).zone == "b"


def test_a_job_below_its_minimum_moves_to_the_zone_that_has_on_demand_nodes():
    cloud = Cloud(Demand("job", 3, 3, on_demand_after=60), on_demand=True).holding({"g6.xlarge.a": 1, "dear.c": 9})
    assert cloud.run(900).zone == "c"
    assert [kind.name for kind in cloud.launched] == ["g6.xlarge.a", *["dear.c"] * 3]


def test_a_job_that_needs_another_type_gets_its_minimum_in_a_full_cluster():
    cloud = Cloud(Demand("first", 1, 4))
    cloud.run(2 * BOOT)
    cloud.demands.append(Demand("second", 2, 4, gpu_types=frozenset({"t4"}), since=1))
    cloud.run(2 * BOOT)
    assert [grant.share for grant in cloud.grants] == [2, 2]
    assert len(cloud.launched) == 6

    cloud = Cloud(Demand("first", 3, 4))
    cloud.run(2 * BOOT)
    cloud.demands.append(Demand("second", 2, 4, gpu_types=frozenset({"t4"}), since=1))
    cloud.run(2 * BOOT)
    assert len(cloud.launched) == 4


def test_a_node_that_ray_drains_still_counts_as_in_its_zone():
    seen = Observation((LiveNode("new", "g6.xlarge.b", 4, 1),), leaving=(LiveNode("old", "g6.xlarge.a", 4, 1),))
    assert Cloud().planner.plan(seen, [Demand("job", 1, 1, zone="b")], 0).grants["job"].unsuitable == {"old"}


def test_a_job_that_can_use_any_type_leaves_the_only_node_that_another_can_use():
    cloud = Cloud(Demand("first", 1, 4)).holding({"g6.xlarge.a": 1, "g5.xlarge.a": 1})
    cloud.run(2 * BOOT)
    cloud.demands.append(Demand("second", 1, 1, gpu_types=frozenset({"l4"}), since=1))
    cloud.run(10)
    assert [(grant.share, grant.unsuitable) for grant in cloud.grants] == [(1, {"i-0"}), (1, {"i-1"})]


@pytest.mark.parametrize("capacity", [{"g6.xlarge.a": 1, "dear.a": 1}, {"dear.a": 1, "dear.b": 1}])
def test_a_job_that_no_zone_can_serve_does_not_wander_with_its_nodes(capacity):
    older = Demand("older", 1, 1, gpu_types=frozenset({"dear"}), on_demand_after=1e9)
    cloud = Cloud(older, Demand("job", 3, 3, on_demand_after=60, since=1), on_demand=True).holding(capacity)
    cloud.run(300)
    zones = [cloud.run(10) and cloud.grants[1].zone for _ in range(60)]
    assert len(set(zones)) == 1


def test_a_subnet_that_has_gone_rules_out_only_its_zone():
    cloud = Cloud(Demand("job", 1, 1), refusal=lambda kind: "InvalidSubnetID.NotFound" if kind.zone == "a" else None)
    assert (cloud.run(200).zone, len(cloud.live)) == ("b", 1)
    assert Cloud(Demand("job", 1, 1), refusal=lambda kind: "InvalidSubnetID.NotFound").run(900).hopeless
