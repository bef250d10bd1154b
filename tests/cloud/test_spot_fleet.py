"""Goes from an empty AWS account to a trained model and back, with the commands that a user types."""

import json
import re
import shutil
import sys
import time
from pathlib import Path

import boto3
import pytest
import torch
import yaml

from tests.cloud.ec2 import REGION, URL
from tests.jobs.recipe import Recipe
from tests.rig.story import JOBS, arguments, assert_matches_plain_pytorch

SOLD_OUT, IN_STOCK = "g5.xlarge", "g6.xlarge"
# Enough steps to outlast the story. With many more, rounding errors would grow past the comparison's tolerance.
RECIPE = Recipe(epochs=50)


@pytest.mark.timeout(1200)
def test_a_job_outlives_its_spot_instances_and_leaves_none_behind(cloud):
    ec2, trace = cloud.ec2, cloud.trace
    set_up(cloud)
    cloud.run("ray", "up", "--yes", "cluster.yaml")
    assert [head.lifecycle for head in ec2.instances()] == [None]

    ec2.sold_out.add(SOLD_OUT)
    cloud.start("elastic-train", "submit", "job.py", "--", *arguments(RECIPE))
    assert_second_type_is_soon_requested(cloud)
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

    # All instances get a notice, and no replacement boots in time.
    with ec2.slow_boots():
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
    cloud.run("elastic-train", "download", name, "--output", "download")
    assert_matches_plain_pytorch(torch.load("download/result.pt"), trace, RECIPE)

    cloud.until(lambda: not ec2.instances("worker"), "no worker instance is left", 300)
    cloud.run("ray", "down", "--yes", "cluster.yaml")
    assert ec2.instances() == []
    launches = len(ec2.launches)
    code, screen = cloud.run("elastic-train", "submit", "job.py", check=False)
    assert code != 0
    assert "is not running" in screen
    assert "ray up" in screen
    assert len(ec2.launches) == launches


def set_up(cloud):
    shutil.copy(JOBS / "train.py", "job.py")
    for module in ("points.py", "recipe.py"):
        shutil.copy(JOBS / module, module)
    choices = ["--region", REGION, "--gpu-types", f"{SOLD_OUT},{IN_STOCK}", "--max-nodes", "2"]
    images = boto3.client("ec2").describe_images()["Images"]  # moto lists no Deep Learning image.
    image = next(each["ImageId"] for each in images if each["Name"].startswith("ubuntu/"))
    # MinIO supports neither a public access block nor a rule for uploads. So `init` makes its bucket in moto, and MinIO
    # gets a plain bucket of the same name.
    cloud.run("env", "-u", "AWS_ENDPOINT_URL_S3", "elastic-train", "init", *choices, "--image", image, "--yes")
    (bucket,) = boto3.client("s3", endpoint_url=URL).list_buckets()["Buckets"]
    boto3.client("s3").create_bucket(Bucket=bucket["Name"])

    # The file needs only these changes: the rig has no package index and no public addresses.
    config = yaml.safe_load(Path("cluster.yaml").read_text())
    config["setup_commands"] = [f"ln -sfn {sys.prefix} ~/venv"]
    config["worker_setup_commands"] = []
    config["provider"]["use_internal_ips"] = True
    Path("cluster.yaml").write_text(yaml.safe_dump(config, sort_keys=False))


def assert_second_type_is_soon_requested(cloud):
    launches = cloud.ec2.launches  # The first launch is the head's.
    granted = cloud.until(lambda: [launch for launch in launches[1:] if not launch.refused], "a worker was launched")[0]
    assert (launches[1].instance_type, granted.instance_type) == (SOLD_OUT, IN_STOCK)
    delay = granted.time - launches[1].time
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
