"""Scripts that know nothing of this product, on nodes with no shared disk."""

import json
import re
import signal
import subprocess
import sys
import textwrap

import pytest
import torch

from elastic_agent.control.restart import stopping
from elastic_agent.filesync import catalog
from elastic_agent.jobstore.history import reader
from tests.jobs import torchrun
from tests.rig.story import JOBS, Cue, freeze, kill, notice, replace_all, wait_for

SCRIPT = JOBS / "torchrun.py"


def stored_steps(stage):
    versions, _ = catalog.read(stage.storage)
    return [sorted(path[5:] for path in version.files if path.startswith("ckpt/step")) for version in versions]


def stored(saved, **where):
    def wait(stage, visit):
        wanted = [f"step-{saved}/rank{rank}.txt" for rank in range(visit.world_size)]
        wait_for(lambda: stored_steps(stage)[:1] == [wanted], f"the save of step {saved}")

    return Cue(wait, **{"step": saved, "rank": 0} | where)


def resumed(stage):
    return [row["resumed"] for row in stage.trace.rows("resumed") if row["rank"] == 0]


def assert_matches_plain_pytorch(stage):
    assert (stage.result.state, stage.result.failures) == ("succeeded", 0)
    torch.testing.assert_close(stage.output("ckpt/model.pt")["model"], torchrun.plain_pytorch(), rtol=0, atol=1e-9)


def script(folder, text):
    (path := folder / "job.py").write_text(textwrap.dedent(text))
    return path


def test_a_notice_a_join_and_a_total_loss(s3_stage):
    def join(stage, visit):
        stage.add("c")
        wait_for(lambda: "next save" in (stage.status().reason or ""), "the new worker to be warm")

    s3_stage.run(
        SCRIPT,
        notice(step=1, rank=0),
        Cue(join, step=4, rank=0),
        Cue(lambda stage, visit: "await a request to stop", step=6, rank=0),
        stored(9),
        replace_all("d", step=9),
        nodes="ab",
    )
    assert_matches_plain_pytorch(s3_stage)
    assert resumed(s3_stage) == [0, 2, 7, 9]
    assert s3_stage.trace.world_sizes() == [2, 1, 2, 1]
    assert len(s3_stage.trace.rows("finished")) == 1
    assert stored_steps(s3_stage)[0] == ["step-12/rank0.txt"]
    used = {file.key for version in catalog.read(s3_stage.storage)[0] for file in version.files.values()}
    assert set(s3_stage.storage.keys("synced/files")) == used


def test_a_save_that_dies_half_written_is_rolled_back_on_the_survivors_too(stage):
    def stall_then_kill_the_script(stage, visit):
        worker = stage._driver._state.mode.members[0]
        wait_for(lambda: worker.activity == "writing", "the open file to be seen")
        stage.scripts["a"].signal(signal.SIGKILL)

    cues = stored(3), Cue(stall_then_kill_the_script, at="writing", step=5), stored(9), freeze(step=10, rank=1)
    stage.run(SCRIPT, *cues, nodes="ab", heartbeat_timeout=1)
    assert_matches_plain_pytorch(stage)
    assert resumed(stage) == [0, 3, 9]


def test_a_slow_ranks_file_belongs_to_the_same_version(stage):
    def once_rank_0_has_uploaded(stage, visit):
        wait_for(lambda: stage._driver._state.mode.held, "rank 0's part")

    slow = Cue(once_rank_0_has_uploaded, at="between files", step=5, rank=1)
    stage.run(SCRIPT, stored(3), slow, kill(at="between files", step=5, rank=1), nodes="ab")
    assert_matches_plain_pytorch(stage)
    assert resumed(stage) == [0, 3]


def test_a_damaged_version_is_skipped_and_none_at_all_stops_the_job(stage):
    def damage(version):
        stage.storage.put(version.files["ckpt/model.pt"].key, b"junk")

    cancel = Cue(lambda stage, visit: stage.cancel() or "await a request to stop", step=4)
    assert stage.run(SCRIPT, stored(3), cancel, nodes="a").state == "cancelled"
    assert stored_steps(stage)[0] == ["step-5/rank0.txt"]
    damage(catalog.read(stage.storage)[0][0])
    stage.run(SCRIPT, nodes="c")
    assert_matches_plain_pytorch(stage)
    assert resumed(stage) == [3]
    assert "fails its checksum" in stage.said("warning")
    for version in catalog.read(stage.storage)[0]:
        damage(version)
    assert "Every stored version" in stage.run(SCRIPT, nodes="d").reason


def test_the_environment_is_torchruns_and_no_other_launchers(stage, tmp_path, monkeypatch):
    for name in ("SLURM_NTASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"):
        monkeypatch.setenv(name, "7")
    (package := tmp_path / "nodes/a/package").mkdir(parents=True)
    (tmp_path / "nodes/b").symlink_to("a")
    script(package, "import json, os, sys; print(json.dumps({**os.environ, 'args': sys.argv[1:], 'name': __name__}))")
    stage.slots, stage.node_env = {"a": 2, "b": 3}, {"a": {"SLURM_MINE": "kept"}}
    assert stage.run("package.job", module=True, args=("-x",), nodes="ab", world_sizes=(1, 3, 8)).state == "succeeded"
    seen = sorted((json.loads(entry.text) for entry in stage.log("output")), key=lambda env: env["RANK"])
    names = "RANK", "ROLE_RANK", "LOCAL_RANK", "GROUP_RANK", "NODE_RANK", "LOCAL_WORLD_SIZE", "WORLD_SIZE"
    assert ["".join(env[name] for name in names) for env in seen] == ["0000023", "1110023", "2201113"]
    assert [name for name in seen[0] if re.match("SLURM|OMPI|PMI", name)] == ["SLURM_MINE"]
    assert (seen[0]["args"], seen[0]["name"], seen[0]["TORCHELASTIC_RUN_ID"]) == (["-x"], "__main__", "job")


def test_the_failing_ranks_traceback_is_shown_and_not_its_peers(stage, tmp_path):
    text = """
        import time, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        time.sleep(0.2)
        try:
            if dist.get_rank() == 1:
                raise KeyError("the real bug")
            dist.all_reduce(torch.zeros(1))
        finally:
            dist.destroy_process_group()
            time.sleep(0.5 * (__import__("os").environ["RANK"] == "1"))
    """
    result = stage.run(script(tmp_path, text), nodes="ab", max_failures=0)
    assert result.reason.endswith("KeyError: 'the real bug'")


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("raise ModuleNotFoundError(name='lightning')", "pip install 'elastic-train[lightning]'"),
        ("import horovod.torch", "import elastic_agent.horovod as hvd"),
        (
            "import torch; __name__ = 'lightning.loop'; torch.optim.SGD(torch.nn.Linear(1, 1).parameters()).step()",
            "would train a separate copy",
        ),
    ],
)
def test_refusals(stage, tmp_path, text, reason):
    result = stage.run(script(tmp_path, text), nodes="ab", min_workers=2)
    assert (result.state, result.failures) == ("failed", 0)
    assert reason in result.reason


def test_with_no_save_to_wait_for_a_join_comes_at_the_limit_and_metrics_come_once(stage, tmp_path, monkeypatch):
    monkeypatch.setattr(stopping, "NEXT_SAVE", 0.5)
    text = """
        import os, time, elastic_agent
        from tests.jobs.points import point
        print(os.environ["ELASTIC_TRAIN_RUN_ID"])
        for step in range(1, 2 + int(os.environ["WORLD_SIZE"])):
            elastic_agent.log(step, square=step**2)
        if os.environ["WORLD_SIZE"] == "1":
            point("alone")
            time.sleep(600)
    """
    result = stage.run(script(tmp_path, text), Cue(lambda stage, visit: stage.add("b"), at="alone"), nodes="a")
    assert (result.state, result.failures, result.step) == ("succeeded", 0, 3)
    assert stage.rows() == [{"step": step, "square": step**2} for step in (1, 2, 3)]
    assert list(reader.read_metrics(stage.storage, print)["square"].values) == [1, 4, 9]
    assert stage.said("output").splitlines() == 3 * [result.run_id]


def test_a_spare_has_not_asked_cuda_anything(tmp_path):
    """In a process of its own, since the rig's have imported everything already."""
    text = """
        import sys, torch
        torch.cuda._is_compiled = lambda: True
        torch._C._cuda_getCurrentRawStream = None
        torch._C._cuda_getDeviceCount = torch._C._cuda_init = lambda: sys.exit("CUDA was touched")
        torch.cuda._raw_device_count_nvml = lambda: 1
        from elastic_agent.runner import spare
        spare._warm_up()
        assert "torch._dynamo" in sys.modules
    """
    subprocess.run([sys.executable, script(tmp_path, text)], check=True)


def test_every_node_keeps_a_resumed_trainings_state_when_another_training_saves_first(stage):
    stage.run(JOBS / "two_trainings.py", replace_all("c", "d", at="saved"), nodes="ab", min_workers=2)
    assert [row["loaded"] for row in stage.trace.rows("loaded") if row["name"] == "first"] == ["second"] * 2


def test_only_rank_0_copies_an_earlier_trainings_state_and_before_the_next_one_takes_a_step(stage):
    cues = replace_all("c", "d", at="after the first"), notice(step=11, rank=1)
    assert stage.run(JOBS / "two_loops.py", *cues, nodes="ab").state == "succeeded"
    rows = stage.trace.rows()
    assert [row["step"] for row in rows if row["rank"] == 0] == [0, 1, 2, 3, 10, 11, 12, 13]
    assert {row["rank"]: row["on_disk"] for row in rows if row["step"] == 10} == {0: ["first"], 1: []}
