"""Goes from an empty AWS account to a trained model and back, with the commands that a user types."""

import json
import re
import time

import pytest
import torch

from tests.cloud.cloud import ZONES
from tests.jobs.recipe import Recipe
from tests.rig.story import arguments, assert_matches_plain_pytorch

SOLD_OUT, IN_STOCK = "g5.xlarge", "g6.xlarge"
# Enough steps to outlast the story. With many more, rounding errors would grow past the comparison's tolerance.
RECIPE = Recipe(epochs=50)


@pytest.mark.timeout(1200)
def test_a_job_outlives_its_spot_instances_and_leaves_none_behind(cloud):
    ec2, trace = cloud.ec2, cloud.trace
    cloud.start_cluster([SOLD_OUT, IN_STOCK], nodes=2)

    # EC2 grants one of the two nodes at first, and refuses to tag it.
    stock = {(IN_STOCK, ZONES[0]): 1}
    ec2.stock, ec2.tags_to_refuse = lambda *pool: stock.get(pool, 0), 5
    cloud.start(
        "elastic-train", "submit", "job.py", "--workers", "1:2", "--gpu", "A10G,g6", "--down", "--", *arguments(RECIPE)
    )
    assert_second_type_is_soon_requested(cloud)
    cloud.until(lambda: "(InsufficientInstanceCapacity)" in cloud.screen and not ec2.tags_to_refuse, "both refusals")
    stock[IN_STOCK, ZONES[0]] = 4
    first, second = two_train(cloud)
    assert {(worker.instance_type, worker.lifecycle) for worker in ec2.instances("worker")} == {(IN_STOCK, "spot")}
    name = re.search(r"Job (\S+) runs", cloud.screen)[1]
    assert json.loads(cloud.run("elastic-train", "status", name, "--json")[1])["world_size"] == 2

    # One instance gets a notice. Its worker leaves before the deadline, so no step is redone.
    deadline = ec2.hosts[first].metadata.interrupt(60)
    cloud.until(lambda: has_left(trace, first), "the warned worker left", deadline - time.time())
    ec2.terminate(first)
    (third,) = set(two_train(cloud, without=[first])) - {second}
    assert {row["attempt"] for row in trace.rows()} == {0}

    # One instance is terminated with no notice.
    ec2.terminate(second)
    (fourth,) = set(two_train(cloud, without=[second])) - {third}

    # The zone empties. All instances get a notice, and no replacement in the other zone boots in time.
    with ec2.slow_boots():
        stock = {(IN_STOCK, ZONES[1]): 4}
        deadline = max(ec2.hosts[node].metadata.interrupt(15) for node in (third, fourth))
        cloud.until(lambda: time.time() > deadline, "the deadline of all workers")
        ec2.terminate(third, fourth)
        rows = trace.rows()
    resumed = cloud.until(lambda: trace.rows()[len(rows) :], "the job resumed")[0]
    assert resumed["step"] == rows[-1]["step"] + 1

    cloud.hurry()
    cloud.until(lambda: cloud.exit_code() is not None, "the job ended")
    assert cloud.exit_code() == 0
    assert f"Resumed from the checkpoint at step {resumed['step']}" in cloud.screen
    assert_no_step_was_taken_twice(trace)
    zones = sorted({(row["step"], ec2.zone_of(row["node"])) for row in trace.rows()})
    assert zones == [(step, ZONES[step >= resumed["step"]]) for step in range(RECIPE.steps)]

    cloud.until(lambda: not ec2.instances(), "--down has left no instance")
    assert re.search(rf"{name} +succeeded", cloud.run("elastic-train", "list")[1])
    assert '"state": "succeeded"' in cloud.run("elastic-train", "status", name, "--json")[1]
    assert f"The job moves from {ZONES[0]} to {ZONES[1]}" in cloud.run("elastic-train", "logs", name)[1]
    cloud.run("elastic-train", "download", name, "--output", "download")
    assert_matches_plain_pytorch(torch.load("download/result.pt"), trace, RECIPE)
    launches = len(ec2.launches)
    code, screen = cloud.run("elastic-train", "submit", "job.py", check=False)
    assert code != 0
    assert "is not running" in screen
    assert "ray up" in screen
    assert len(ec2.launches) == launches


def assert_second_type_is_soon_requested(cloud):
    launches = cloud.ec2.launches
    granted = cloud.until(lambda: [launch for launch in launches if launch.granted], "a worker was launched")[0]
    assert (launches[0].instance_type, granted.instance_type) == (SOLD_OUT, IN_STOCK)
    delay = granted.time - launches[0].time
    cloud.note(f"{IN_STOCK} was requested {delay:.1f} s after {SOLD_OUT} was refused")
    assert delay < 30


def two_train(cloud, without=()):
    """Waits until two instances have taken a step together, and returns their ids by rank."""

    def pair():
        rows = sorted(cloud.trace.rows()[-2:], key=lambda row: row["rank"])
        nodes = [row["node"] for row in rows if row["step"] == rows[0]["step"] and row["node"] not in without]
        return nodes if len(nodes) == 2 else None

    return cloud.until(pair, "two workers train")


def has_left(trace, node):
    """Whether the job is two steps past the node's last row. One is not enough, since a row may be written late."""
    return trace.rows()[-1]["step"] >= trace.of(node)[-1]["step"] + 2


def assert_no_step_was_taken_twice(trace):
    rows = trace.rows()
    assert {row["step"] for row in rows} == set(range(RECIPE.steps))
    assert len({(row["step"], row["rank"]) for row in rows}) == len(rows)
    trace.assert_replicas_agree()
    for node in {row["node"] for row in rows}:
        assert len({row["pid"] for row in trace.of(node)}) == 1, f"The script on {node} was restarted."
