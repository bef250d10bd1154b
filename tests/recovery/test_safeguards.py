"""Untracked state, models that are not finite, and resumes with other settings or other results."""

import math
import re
from pathlib import Path

import pytest

from elastic_agent.checkpoint import catalog, restore
from tests.rig.processes import ForkedScript
from tests.rig.story import JOBS, Cue, Trace, answer, checkpoint, join, kill, replace_all, wait_for

SCRIPT = JOBS / "forgetful.py"
HABITS = JOBS / "habits.py"
ONE = {"nodes": "a", "checkpoint_every": 0.01}


def lose_everything_after(step):
    """The checkpoint has `step` steps, and the one step that followed it must run again."""

    def lose(stage, visit):
        wait_for(lambda: list(Path(stage.location).rglob(f"step-{step:09d}*/next-step.json")), "the step's record")
        stage.kill_all()
        wait_for(lambda: stage.status().state == "waiting" and not stage.status().world_size, "the job to wait")
        wait_for(lambda: not stage.is_committing(), "the last checkpoint")
        for later in catalog.committed(stage.storage):
            if later.step > step:
                stage.storage.delete([catalog.key_of(later, catalog.MANIFEST)])
        stage.add("z")

    return [*checkpoint(step), Cue(lose, at="before", step=step + 1, rank=0)]


def assert_as_under_python(stage, tmp_path, *args, script=SCRIPT):
    assert stage.result.state == "succeeded"
    (folder := tmp_path / "alone").mkdir()
    alone = Trace(folder / "trace.jsonl")
    assert ForkedScript([str(script), *args], {"STORY_TRACE": str(alone.path)}, folder).wait()[0] == 0
    for row in stage.trace.rows("final"):
        assert row["final"] == pytest.approx(alone.rows("final")[0]["final"], abs=1e-9)


@pytest.mark.parametrize("kind", ["group", "sharded"])
def test_untracked_state_goes_through_a_resume_and_a_join(stage, tmp_path, kind):
    cues = [join("b", step=8), kill(step=10, rank=0)] if kind == "group" else []
    stage.run(SCRIPT, *lose_everything_after(5), *cues, args=[kind], **ONE)
    assert_as_under_python(stage, tmp_path, kind)
    assert stage.trace.of("z")[0]["step"] == 5
    names = [
        entry.name for entry in catalog.read_manifest(stage.storage, catalog.committed(stage.storage)[0]).layout.tensors
    ]
    assert not [name for name in names if "teacher" in name or name.endswith("data.values")]


def edited(script, folder, *replacements):
    text = script.read_text()
    for old, new in replacements:
        assert old in text
        text = text.replace(old, new)
    (path := folder / "edited.py").write_text(f"import sys; sys.path.append({str(JOBS)!r})\n{text}")
    return path


def test_numbers_in_objects_and_histories_go_through_a_resume_and_a_join(stage, tmp_path):
    stage.run(HABITS, *lose_everything_after(5), join("b", step=7), kill(step=10, rank=0), **ONE)
    assert_as_under_python(stage, tmp_path, script=HABITS)
    assert "cannot be restored" not in stage.said("warning")


def test_a_buffer_that_is_first_trained_in_a_later_step_is_combined(stage, tmp_path):
    stage.run(HABITS, kill(step=3, rank=2), min_workers=2)
    assert_as_under_python(stage, tmp_path, script=HABITS)


def test_the_only_worker_keeps_a_dataset_s_own_generator(stage, tmp_path):
    stage.run(HABITS, *lose_everything_after(5), args=["--jitter"], max_workers=1, **ONE)
    assert_as_under_python(stage, tmp_path, "--jitter", script=HABITS)


def test_a_newcomer_that_would_count_from_zero_stops_the_job(stage, tmp_path):
    script = edited(HABITS, tmp_path, ("weight_of(),", "seen / 9,"))
    result = stage.run(script, join("b", step=3), nodes="a")
    assert (result.state, result.failures) == ("failed", 0) and not stage.trace.of("b")
    assert re.search(
        r"`seen` goes into the loss at edited.py:\d+. It was 1\d at step 4.*--ignore seen",
        result.reason,
    )
    assert "will stop at its first join or resume" in stage.said("warning")


def test_a_resume_that_would_enumerate_from_zero_stops_the_job(stage, tmp_path):
    loop = ("step in self.job.steps(", "at, step in enumerate(self.job.steps("), ("args.total):", "args.total)):")
    result = stage.run(edited(HABITS, tmp_path, *loop, ("(), CLIP", "(), 1 + at")), *lose_everything_after(2), **ONE)
    assert result.state == "failed" and re.search("`at` changes weights or gradients.* was 2 at step 2", result.reason)


def test_a_generator_in_the_loading_processes_stops_the_job_early(stage, tmp_path):
    script = edited(HABITS, tmp_path, ("micro_batch=4", "micro_batch=4, num_workers=1"))
    assert "`the dataset.noise` is a random generator" in stage.run(script, args=["--jitter"], nodes="a").reason
    assert not stage.trace.rows()


def test_ranks_on_different_devices_agree_not_to_compare_a_resumed_loss(stage, tmp_path):
    other = "import os, platform\nplatform.machine = lambda: 'other' * (os.environ['STORY_NODE'] == 'y')\ndef main():"
    *cues, lose = lose_everything_after(5)

    def lose_and_add(stage, visit):
        stage.scale(2, 2)
        lose.action(stage, visit)
        stage.add("y")

    cue = Cue(lose_and_add, at="before", step=6, rank=0)
    result = stage.run(edited(SCRIPT, tmp_path, ("def main():", other)), *cues, cue, args=["fresh noise"], **ONE)
    assert (result.state, result.failures, stage.trace.of("y")[0]["step"]) == ("succeeded", 0, 5)


def test_a_finished_job_refuses_other_terms_and_takes_a_mended_ending(stage, tmp_path):
    def submit(revision, *replacements, args=("--total", "3", "--dropout", "0.1")):
        return stage.run(edited(HABITS, tmp_path, *replacements), args=args, nodes="a", revision=revision)

    assert submit("first").state == "succeeded"
    assert re.search("layers.1.p is 0.2, not 0.1.*new --name", submit("a", args=["--total=3", "--dropout=0.2"]).reason)
    assert "CLIP is 0.6, not 0.5" in submit("b", ("CLIP = 0.5", "CLIP = 0.6")).reason
    assert "the code that a step runs" in submit("c", ("weight * loss", "loss")).reason
    assert submit("d", ("final=", "ending="), args=["--dropout=0.1", "--total=3"]).state == "succeeded"
    assert "the data differs" in submit("e", args=["--total=9", "--relabel=17"]).reason


@pytest.mark.parametrize(
    ("does", "reason"),
    [
        ("best", "`best` is made during training.*job.track\\(best=best\\).*--ignore best"),
        ("own noise", "`noise` is a random"),
    ],
)
def test_what_cannot_be_tracked_for_the_script_stops_it_early(stage, does, reason):
    result = stage.run(SCRIPT, args=[does], nodes="a")
    assert (result.state, result.failures) == ("failed", 0) and re.search(reason, result.reason)
    assert len(stage.trace.rows()) <= 2
    assert stage.run(SCRIPT, args=[does], nodes="a", ignore=("best", "noise")).state == "succeeded"


@pytest.mark.parametrize(
    ("does", "reason"),
    [
        ("rate by count", "the learning rate of `optimizer` is 0.05, not 0.00833333 as before"),
        ("loss by count", "Step 5 ran again after a resume, and its loss is"),
        ("fresh noise", None),
    ],
)
def test_a_resume_checks_its_first_step(stage, does, reason):
    result = stage.run(SCRIPT, *lose_everything_after(5), args=[does], **ONE)
    assert result.state == ("failed" if reason else "succeeded")
    assert reason is None or reason in result.reason


def test_an_ignored_variable_may_start_again(stage):
    result = stage.run(SCRIPT, *lose_everything_after(5), ignore=("schedule", "counter"), **ONE)
    assert result.state == "succeeded" and "the cause may be --ignore counter" in stage.said("warning")


def test_ignoring_a_running_loss_leaves_the_checks_on(stage):
    result = stage.run(SCRIPT, *lose_everything_after(5), args=["rate by count"], ignore=("running",), **ONE)
    assert result.state == "failed" and "the learning rate of `optimizer`" in result.reason


def test_a_newcomer_with_other_rates_stops_the_job(stage):
    result = stage.run(SCRIPT, join("b", step=3), args=["rate by count"], nodes="a")
    assert result.state == "failed" and "at different learning rates" in result.reason


@pytest.mark.parametrize("kind", ["replicated", "sharded"])
def test_a_model_that_is_not_finite_is_never_saved(stage, kind):
    result = stage.run(SCRIPT, *checkpoint(4), args=["nan=4", kind], nodes="ab", min_workers=2, checkpoint_every=0.01)
    assert (result.state, result.failures) == ("failed", 0)
    assert re.search("not finite after step 4: .* holds NaN. The last good checkpoint is at step 4", result.reason)
    state = restore.read_state(stage.storage, catalog.committed(stage.storage)[0])
    assert not any(tensor.isnan().any() for tensor in state.tensors)


def test_a_finite_replica_repairs_rank_0(stage, tmp_path):
    stage.run(SCRIPT, answer("spoil", at="after", step=0, rank=0), nodes="ab", min_workers=2)
    assert_as_under_python(stage, tmp_path)


def test_an_elastic_horovod_function_has_the_same_safeguards(stage):
    script = JOBS / "horovod_forgetful.py"

    def until_saved(stage, visit):
        return None if (stage.status().checkpoint_step or 0) > 7 else "once more"

    cues = replace_all("z", step=9), Cue(until_saved, at="after", step=7, times=math.inf)
    result = stage.run(script, *cues, args=["0.1", "9"], **ONE)
    assert re.search("not finite after step .*: model.weight holds NaN. The last good checkpoint is at", result.reason)
    for row in stage.trace.rows():
        assert (row["lr"], row["count"]) == (pytest.approx(0.1 * 0.9 ** row["step"]), row["step"])
    assert stage.run(script, args=["0.01", "-1"], nodes="a").state == "succeeded"
    assert stage.trace.rows()[0]["step"] > 0
    for row in stage.trace.rows():
        assert (row["lr"], row["count"]) == (pytest.approx(0.01 * 0.9 ** row["step"]), row["step"])
    assert "new --name." in stage.run(script, args=["0.5", "-1"], nodes="a").reason


def test_a_resume_does_what_the_user_now_asks(stage):
    assert stage.run(SCRIPT, args=["total=6"], nodes="a").state == "succeeded"
    assert re.search(
        "optimizer.lr is 0.5, not 0.05.*new --name", stage.run(SCRIPT, args=["total=6", "lr=0.5"], nodes="a").reason
    )
    assert "the data differs" in stage.run(SCRIPT, args=["total=12", "data=2"], nodes="a").reason
    assert stage.run(SCRIPT, args=["total=12", "lr=0.001"], nodes="ab", min_workers=2).state == "succeeded"
    cosine = [0.0005 * (1 + math.cos(math.pi * step / 12)) for step in range(6, 12)]
    for node in "ab":
        assert [row["lr"] for row in stage.trace.of(node) if "lr" in row] == pytest.approx(cosine)
    assert stage.said("warning").count("schedule.T_max is 12, not 6; optimizer.lr is 0.001, not 0.05") == 1
