"""--data, with the real driver, agents and workers, and an S3 server."""

import json
import threading

import boto3
import pytest

from elastic_agent.protocol.spec import DataSource
from tests.jobs.recipe import Recipe
from tests.rig.story import JOBS, Cue, arguments, kill, wait_for

NAMES = ["a.txt", "deep/er/b.txt", "slow.txt"]


@pytest.fixture
def reads(bucket, proxy):
    """The name of each object that is asked for. A test may set `reads.hold(name)` to delay the answer."""

    class Reads(list):
        def hold(self, name):
            pass

    def rule(method, path):
        if path.endswith(".txt"):
            reads.append(name := path.partition("/prefix/")[2])
            return reads.hold(name)

    client = boto3.Session().client("s3")
    for name in NAMES:
        client.put_object(Bucket=bucket.split("/")[2], Key=f"some/prefix/{name}", Body=name.encode())
    reads, proxy.rule = Reads(), rule
    return reads


def run(stage, bucket, folder, *cues, job="train.py", **options):
    env = {"DATA_FILES": json.dumps({folder: NAMES}), "DATA_JOB": job}
    stage.node_env, stage.recipe = dict.fromkeys("ab", env), Recipe()
    data = (DataSource(url=bucket, folder=folder),)
    return stage.run(JOBS / "with_data.py", *cues, args=arguments(stage.recipe), data=data, **options)


def stored(stage, tmp_path):
    return {path.name for path in stage.download(tmp_path / "download").rglob("*") if path.is_file()}


def test_a_node_copies_once_while_the_others_train_and_survives_its_copying_agent(stage, bucket, reads, tmp_path):
    def start_copying(stage, visit):
        assert sorted(reads) == NAMES
        reads.hold = lambda name: (let_go.wait(), None)[1] if name == "slow.txt" else None
        stage.add("b")
        wait_for(lambda: len(reads) == 6 and in_mid_copy(stage), "node b to have all but the slow file")

    def kill_the_copying_agent(stage, visit):
        assert [worker.state for worker in stage.status().workers] == ["training", "copying data", "copying data"]
        wait_for(lambda: f"Copying {bucket} to 1 node" in stage.said("progress"), "progress in the log")
        stage._call(stage._agents[in_mid_copy(stage)].cancel)
        wait_for(lambda: len(reads) == 7, "the other agent to take over")
        let_go.set()
        wait_for(lambda: joined(stage), "node b to join")
        return "await the next group"

    def in_mid_copy(stage):
        agents = stage._call(lambda: list(stage._driver._state.agents.values()))
        return next((a.id for a in agents if a.copying and a.copying.size - a.copying.done == len("slow.txt")), None)

    def joined(stage):
        return any(worker.node == "b" and worker.rank for worker in stage.status().workers)

    let_go, stage.slots = threading.Event(), {"b": 2}
    cues = Cue(start_copying, at="after", step=1), Cue(kill_the_copying_agent, at="after", step=3)
    run(stage, bucket, "sets/mine", *cues, kill(step=7, node="a"), nodes="a", idle_timeout=30)
    stage.assert_matches_plain_pytorch()
    assert {row["node"] for row in stage.trace.rows() if row["step"] == 8} == {"b"}
    assert sorted(reads) == sorted([*NAMES, *NAMES, "slow.txt"])
    assert stage.result.failures == 0
    assert stored(stage, tmp_path) == {"result.pt"}
    assert "Not stored, since it is in a --data folder: sets/mine/model.pt" in stage.said("warning")


@pytest.mark.parametrize("inside", [True, False])
def test_the_data_outlasts_a_restart_of_the_scripts_and_is_not_stored(stage, bucket, reads, tmp_path, inside):
    folder = "mine" if inside else str(tmp_path / "disk/mine")
    crash = Cue(lambda stage, visit: "raise", step=4, rank=0)
    result = run(
        stage, bucket, folder, crash, job="torchrun.py", nodes="ab", min_workers=2, sync_paths=(str(tmp_path / "disk"),)
    )
    assert (result.state, result.failures, stage.trace.world_sizes()) == ("succeeded", 1, [2])
    assert sorted(reads) == sorted(NAMES * (2 if inside else 1))  # The nodes share the absolute folder.
    assert stored(stage, tmp_path) == {"model.pt", "rank0.txt", "rank1.txt", "train.log"}
    assert [path.parent.name for path in (tmp_path / "download").rglob("model.pt")] == ["ckpt"]


@pytest.mark.parametrize("refused", ["list-type", ".txt"])
def test_a_refused_read_fails_the_job_and_names_the_remedy(stage, bucket, reads, proxy, refused):
    proxy.rule = lambda method, path: 403 if refused in path else None
    result = run(stage, bucket, "data", nodes="a")
    assert result.state == "failed"
    assert f"`elastic-train init --read-bucket {bucket.split('/')[2]}`, with `--kms-key ARN`" in result.reason
