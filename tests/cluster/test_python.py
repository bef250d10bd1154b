"""`elastic_agent.submit` and Ray Tune, from a program that is connected to the cluster."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys

import boto3
import pytest

from autoscaler.local import node_environment
from elastic_agent.checkpoint import catalog
from elastic_agent.jobstore import runs
from elastic_agent.storage import job_storage
from tests.jobs.recipe import Recipe, plain_pytorch
from tests.rig.story import JOBS, Cue, Director, arguments, checkpoint, kill, wait_for


def test_a_function_and_trials_through_a_loss_a_join_a_total_loss_and_an_early_stop(ray_stage, tmp_path):
    stage, recipe = ray_stage, Recipe()

    def trials():
        listed = boto3.client("s3").list_objects_v2(Bucket=stage.location.split("/")[2])["Contents"]
        names = {entry["Key"].split("/")[2] for entry in listed if "/trial-" in entry["Key"]}
        return [job_storage(stage.location, name) for name in sorted(names)]

    def second_worker(stage, visit):
        return "await the next group" if visit.world_size == 1 else None

    def kill_driver(stage, visit):
        """The next one must still bring the function to new workers."""
        os.kill(wait_for(lambda: runs.read_status(trials()[0]).driver, "the status").pid, signal.SIGKILL)

    def saved(stage, visit):
        wait_for(lambda: 12 in [each.step for each in catalog.committed(trials()[0])], "the checkpoint")

    cues = (
        Cue(second_worker, at="after", step=0, rank=0),
        Cue(kill_driver, step=2, rank=0),
        kill(step=4, rank=0),
        Cue(lambda stage, visit: stage.add("c") or "await the next group", at="after", step=6, rank=0),
        *checkpoint(12, committed=False),
        Cue(saved, at="before", step=12, rank=0),
        Cue(lambda stage, visit: stage.kill_all() or stage.add("d"), step=14, rank=0),
    )
    stage.add("a", "b")
    with contextlib.closing(Director(stage, cues, tmp_path)) as director:
        options = {"name": "trial", "storage": stage.location, "workers": "1:2", "checkpoint_every": 0.01}
        command = [sys.executable, JOBS / "tuning.py", json.dumps(options | {"env": director.env}), *arguments(recipe)]
        env = node_environment(os.environ, stage.cluster.token) | {"RAY_ADDRESS": f"127.0.0.1:{stage.cluster.port}"}
        program = subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True)
    print(program.stdout)
    director.check()

    assert program.returncode == 0
    assert director.trace.world_sizes()[-4:] == [2, 1, 2, 1]
    replicas = {(row["step"], row["world_size"], row["weights"]) for row in director.trace.rows()}
    assert len(replicas) == len({replica[:2] for replica in replicas})
    results = [json.loads(found) for found in re.findall(r"^result (.*)", program.stdout, re.MULTILINE)]
    losses = plain_pytorch(recipe)["losses"]
    expected = [[False, step + 1, pytest.approx(loss, abs=1e-9)] for step, loss in enumerate(losses)]
    assert results == expected + [[True, step, 1e9] for step in (1, 2, 3)]
    statuses = map(runs.read_status, trials())
    assert [(status.state, status.workers) for status in statuses] == [("succeeded", ()), ("cancelled", ())]
