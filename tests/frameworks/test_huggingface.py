"""The real Trainer and the real Accelerate, on nodes with no shared disk."""

import functools
import json
import random
import shutil
import threading
import time
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy
import pytest
import torch
from accelerate.data_loader import BatchSamplerShard
from safetensors.torch import load_file
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, Sampler

from autoscaler.notices import Notice
from elastic_agent.checkpoint import catalog
from elastic_agent.cli.commands.export import export
from elastic_agent.data import seeds
from elastic_agent.integrations.accelerate.feed import BatchFeed, BatchTerms
from elastic_agent.jobstore import runs
from elastic_agent.recovery import restart_client
from tests.jobs.frameworks import accelerate_recipe as recipe
from tests.rig.processes import ForkedScript
from tests.rig.stage import Stage
from tests.rig.story import JOBS, Cue, answer, freeze, grow, join, kill, notice, replace_all, wait_for

PRELOAD = ("transformers.trainer", "transformers.models.gpt2.modeling_gpt2", "trl.trainer.grpo_trainer")
SCRIPTS, FIXTURES = JOBS / "frameworks", JOBS.parent / "fixtures"
RARELY = {"checkpoint_every": 3600}


@pytest.fixture(autouse=True)
def preloaded(stage):
    stage.preload = PRELOAD


def alone(folder, *command):
    (folder := folder / "alone").mkdir(exist_ok=True)
    code, output = ForkedScript([str(SCRIPTS / command[0]), *command[1:]], {}, folder, PRELOAD).wait()
    assert code == 0, output
    return json.loads((folder / "results.json").read_text())


def stored(saved, **where):
    def wait(stage, visit):
        wait_for(lambda: stage.status().checkpoint_step == saved, f"the save of step {saved}")

    return Cue(wait, **{"rank": 0} | where)


def assert_close(actual, expected):
    assert actual == pytest.approx(expected, rel=0, abs=1e-9)


def assert_follows(stage, expected, world_sizes, redone=()):
    """Every rank had plain PyTorch's learning rate and weights at every step, and only `redone` were taken twice."""
    assert (stage.result.state, stage.result.failures) == ("succeeded", 0)
    assert "differ" not in stage.said("warning")
    rows = stage.trace.rows("weights")
    for row in rows:
        assert_close([row["lr"], *row["weights"]], [expected[row["step"]]["lr"], *expected[row["step"]]["weights"]])
    assert len({(row["step"], row["world_size"], *row["weights"]) for row in rows}) == len(
        {(row["step"], row["world_size"]) for row in rows}
    )
    first = [row for row in rows if row["rank"] == 0]
    assert sorted(row["step"] for row in first) == sorted([*range(recipe.STEPS), *redone])
    sizes = [row["world_size"] for row in first]
    assert [size for index, size in enumerate(sizes) if sizes[index - 1 : index] != [size]] == world_sizes


def logged(stage, name):
    return {row["step"]: row[name] for row in stage.rows() if name in row}


def assert_trainer_finished(stage, tmp_path, expected, evaluated):
    losses = [step["loss"] for step in expected]
    assert {row["total"] for row in stage.trace.rows("total")} == {recipe.STEPS}
    means = {step: sum(losses[step - 2 : step]) / 2 for step in range(2, recipe.STEPS + 1, 2)}
    assert logged(stage, "loss") == pytest.approx(means, rel=1e-5)  # The Trainer adds them up in float32.
    scores = logged(stage, "eval_loss")
    assert list(scores) == evaluated
    best = max(scores, key=scores.get)
    assert best < recipe.STEPS
    finals = stage.trace.rows("final")
    assert finals
    for row in finals:
        assert_close(row["final"], expected[best - 1]["weights"])
        assert row["counted"] == list(range(1, recipe.STEPS + 1))
    out = stage.download(tmp_path / "download") / "out"
    assert {path.name for path in out.glob("checkpoint-*")} == {f"checkpoint-{best}", "checkpoint-24"}
    assert (out / "model.safetensors").exists()
    assert (out / "starts.log").read_text().count("started") > 2
    patience = sum(step > best for step in evaluated)
    assert torch.load(out / "result.pt") == pytest.approx({"loss": sum(losses) / 24, "patience": patience}, rel=1e-5)


def assert_nothing_ran_twice(stage):
    events = [(row["pid"], *row["event"]) for row in stage.trace.rows("event")]
    assert len(events) == len(set(events))


def processes(stage, node):
    return {row["pid"] for row in stage.trace.rows("weights") if row["node"] == node}


def test_an_unchanged_trainer_recovers_in_place_with_its_first_global_batch(s3_stage, tmp_path):
    stage, s3_stage.preload = s3_stage, PRELOAD
    cues = (
        kill(step=2, rank=0),
        join("d", "e", step=4),
        kill(at="evaluate", step=8, rank=2),
        kill(at="callback", step=11, rank=1),
        join("f", step=11),
        kill(at="save", step=16, rank=0),
    )
    stage.run(SCRIPTS / "trainer_job.py", *cues, args=("unchanged",), nodes="ab", **RARELY)
    expected = recipe.plain_pytorch(recipe.Regressor(), recipe.regression(96), shuffle=True)
    assert_follows(stage, expected, [2, 1, 3, 2, 1, 2, 1])
    assert_trainer_finished(stage, tmp_path, expected, evaluated=[8, 16, 24])
    assert_nothing_ran_twice(stage)
    assert [len(processes(stage, node)) for node in "abdef"] == [1] * 5
    assert (tmp_path / "download/saved.log").read_text().split() == ["8", "16", "24"]


def test_a_lora_trainer_repeats_no_callback_and_a_new_rank_0_makes_up_for_the_lost_one(stage, tmp_path):
    cues = (
        join("c", "d", step=1),
        kill(at="row", step=4),
        kill(at="substep", step=6, rank=1),
        join("e", step=7),
        kill(at="score", step=16),
        join("f", "g", step=17),
        kill(at="evaluate", step=24, rank=2),
        kill(at="second", step=2, rank=0),
    )
    stage.run(SCRIPTS / "trainer_in_place.py", *cues, args=("twice",), nodes="ab", **RARELY)
    first, second = alone(tmp_path, "trainer_in_place.py", "reference")
    assert_follows(stage, first, [2, 4, 3, 2, 3, 2, 4])
    assert_nothing_ran_twice(stage)
    assert all(len(processes(stage, node)) == 1 for node in "abcdefg")
    # The second training began with three workers, and has the global batch of the job's first two.
    finals = stage.trace.rows("final")
    assert len(finals) == 2
    for row in finals:
        assert_close([*row["final"], *row["first"]], [*second[-1]["weights"], *first[0]["weights"]])
        assert row["samples"] == recipe.STEPS * recipe.GLOBAL_BATCH
    own, drawn = torch.Generator().manual_seed(0), stage.trace.rows("drawn")
    assert {(row["step"], row["drawn"][0]) for row in drawn} == {
        (step, torch.rand((), generator=own).item()) for step in range(recipe.STEPS)
    }
    assert len({(row["step"], *row["drawn"]) for row in drawn}) == recipe.STEPS
    predicted = Counter(row["pid"] for row in stage.trace.rows("predicted") if row["predicted"] == 24)
    assert [predicted[row["pid"]] for row in finals] == [4, 4]
    files = stage.download(tmp_path / "download")
    assert (files / "rows.log").read_text().split() == [str(step + 1) for step in range(recipe.STEPS)]
    scores = {step: float((files / f"score-{step}.txt").read_text()) for step in (8, 16, 24)}
    assert int((files / "worst.txt").read_text()) == max(scores, key=scores.get) == 8


def test_a_trainer_gets_past_a_loss_at_an_admission_a_hang_and_collectives_that_cannot_be_redone(stage):
    cues = (
        join("c", step=1),
        answer("miss", at="closing a call", step="admission", rank=1),
        Cue(lambda stage, visit: stage.kill("c"), at="missed"),
        answer("hang", at="substep", step=4, rank=1),
        join(size=2, step=4),
        kill(at="evaluated", step=8, rank=1),
        join("d", step=9),
        kill(at="averaged", step=14, rank=1),
    )
    stage.run(SCRIPTS / "trainer_in_place.py", *cues, args=("waits",), nodes="ab", step_timeout=8, **RARELY)
    assert stage.result.state == "succeeded"
    assert "a collective in a subclass of the Trainer was interrupted" in stage.said("info")
    assert "made no progress" in stage.said("loss")
    assert "may have changed Average.sum" in stage.said("info")
    steps = [row["step"] for row in stage.trace.rows("weights") if row["node"] == "a"]
    assert steps == [*range(8), *range(14), *range(recipe.STEPS)]
    assert [row["averaged"] for row in stage.trace.rows("final")] == [recipe.STEPS]


def test_a_trainer_that_adds_up_its_micro_batches_keeps_the_first_generations_scale(stage):
    def leave(stage, visit):
        stage.notices[visit.node] = Notice(deadline=time.time() + 8, source="the test")
        return "await the next group"

    cues = Cue(leave, at="after", step=2, rank=0), join("c", step=5)
    stage.run(SCRIPTS / "trainer_job.py", *cues, args=("summed",), nodes="ab", **RARELY)
    # Under torchrun, the Trainer would add up two micro-batches on each of two workers.
    expected = recipe.plain_pytorch(recipe.Regressor(), recipe.regression(96), shuffle=True, scale=4)
    assert_follows(stage, expected, [2, 1, 2])
    assert "ahead of its preemption" in stage.said("loss")
    assert len(processes(stage, "b")) == 1


def test_a_trainer_that_cannot_set_up_alone_is_joined_by_a_restart_that_costs_no_step(stage):
    cue = Cue(lambda stage, visit: stage.add("c") or "await an order to halt", step=2, rank=0)
    stage.run(SCRIPTS / "trainer_job.py", cue, args=("together",), nodes="ab", **RARELY)
    assert_follows(stage, recipe.plain_pytorch(recipe.Regressor(), recipe.regression(96), shuffle=True), [2, 3])
    assert "could not set up alone: AssertionError: This needs peers" in stage.said("warning")


def test_an_exact_trainer_counts_tokens_as_one_process_does(stage, tmp_path):
    def warn_all(stage, visit):
        stage.notices.update(dict.fromkeys("ef", Notice(deadline=time.time() + 6, source="the test")))
        stage.meanwhile(lambda _: wait_for(lambda: stage.status().state == "waiting", "a halt") and stage.add("g"))
        return "await an order to halt"

    cues = (
        freeze(step=2, rank=1),
        join("d", step=5),
        kill(at="transfer", node="a"),
        notice(step=10, rank=0),
        stored(11, step=13),
        replace_all("e", "f", step=13),
        Cue(warn_all, at="evaluate", step=20, rank=0),
    )
    stage.run(SCRIPTS / "trainer_job.py", *cues, args=("exact",), nodes="abc", **RARELY)
    expected = alone(tmp_path, "trainer_job.py", "reference")
    assert_follows(stage, expected, [3, 2, 1], redone=[11, 12])
    assert_trainer_finished(stage, tmp_path, expected, evaluated=[5, 10, 15, 20, 24])
    assert_nothing_ran_twice(stage)
    assert [len(processes(stage, node)) for node in "cd"] == [1, 1]
    # The notice cut the evaluation short, and the next generation did it.
    assert [row["node"] for row in stage.trace.rows("event") if row["event"] == ["evaluate", 20]] == ["g"]


def assert_loop_finished(stage, tmp_path, expected):
    assert_close(logged(stage, "lr"), {step + 1: facts["lr"] for step, facts in enumerate(expected)})
    assert list(logged(stage, "epoch_loss")) == [8, 16, 24]
    out = stage.download(tmp_path / "download") / "out"
    result = torch.load(out / "result.pt")
    assert_close(result["weights"], expected[-1]["weights"])
    assert result["step"] == recipe.STEPS
    counts = [torch.load(out / f"epoch-{epoch}/custom_checkpoint_0.pkl")["step"] for epoch in range(3)]
    assert counts == [8, 16, 24]


@pytest.mark.parametrize(("kind", "batch_sizes"), [("accumulate", {3}), ("plain", {6, 12})])
def test_an_accelerate_loop_keeps_its_first_global_batch(stage, tmp_path, kind, batch_sizes):
    cues = notice(step=7, rank=0), grow("c", step=17), stored(18, step=20), replace_all("d", "e", step=20)
    stage.run(SCRIPTS / "accelerate_loop.py", *cues, args=(kind,), nodes="ab", **RARELY)
    expected = recipe.plain_pytorch(recipe.Regressor(), recipe.regression(96), shuffle=True)
    assert_follows(stage, expected, [2, 1, 2], redone=[18, 19])
    assert_loop_finished(stage, tmp_path, expected)
    assert {row["batch"] for row in stage.trace.rows("batch")} == batch_sizes
    assert ("a larger batch" in stage.said("warning")) == (kind == "plain")


@pytest.mark.parametrize("kind", ["accumulate", "plain"])
def test_a_loop_that_starts_again_from_step_0_keeps_its_global_batch_and_schedule(stage, tmp_path, kind):
    stage.run(SCRIPTS / "accelerate_loop.py", kill(step=9, rank=1), args=(kind, "unchanged"), nodes="ab")
    expected = recipe.plain_pytorch(recipe.Regressor(), recipe.regression(96), shuffle=True)
    assert_follows(stage, expected, [2, 1], redone=range(9))
    assert_loop_finished(stage, tmp_path, expected)


def test_an_exact_accelerate_loop_and_a_loss_after_it(stage, tmp_path):
    cues = (
        notice(step=2, rank=1),
        grow("c", "d", step=10),
        stored(11, step=13),
        replace_all("e", "f", step=13),
        stored(24, at="end"),
        kill(at="end", rank=0),
    )
    stage.run(SCRIPTS / "accelerate_loop.py", *cues, args=("exact",), nodes="ab", **RARELY)
    expected = recipe.plain_pytorch(recipe.Regressor(), recipe.regression(91))
    assert_follows(stage, expected, [2, 1, 3, 2], redone=[11, 12])
    assert_loop_finished(stage, tmp_path, expected)


def test_a_trainer_on_a_stream_with_a_loss_between_two_trainings(stage, tmp_path):
    def lose(stage, visit):
        stage.kill(visit.node)
        stage.add("c")

    cues = kill(step=10, rank=0), stored(24, at="between"), Cue(lose, at="between")
    stage.run(SCRIPTS / "trainer_stream.py", *cues, args=(str(tmp_path / "out"),), nodes="ab", **RARELY)
    assert_follows(stage, recipe.plain_pytorch(recipe.Regressor(), recipe.regression(96)), [2, 1])
    assert [row["second"] for row in stage.trace.rows("second")] == [2]


def story(stage, script, *cues, args, **spec):
    """One worker at a time, with nodes to spare."""
    spec = {"nodes": "abcde", "max_workers": 1, "revision": " ".join(args)} | RARELY | spec
    return stage.run(SCRIPTS / script, *cues, args=args, **spec)


def results(stage, tmp_path):
    assert stage.result.state == "succeeded"
    return json.loads((stage.download(tmp_path / f"download-{random.random()}") / "results.json").read_text())


def steps_taken(stage):
    return [row["step"] for row in stage.trace.rows("weights") if row["rank"] == 0]


def cancel(**where):
    return Cue(lambda stage, visit: stage.cancel() or "await a request to stop", **where)


@pytest.mark.parametrize(("form", "steps"), [("declared", 20), ("endless", 17)])
def test_a_loop_with_epochs_and_state_ends_as_under_python(stage, tmp_path, form, steps):
    # The second notice comes in an epoch's last step.
    cues = notice(step=6), notice(step=9), stored(10, step=13), kill(step=13)
    story(stage, "accelerate_habits.py", *cues, args=(form,))
    assert results(stage, tmp_path) == alone(tmp_path, "accelerate_habits.py", form)
    assert steps_taken(stage) == [*range(13), *range(10, steps)]
    assert "saved" not in stage.said("warning")


def test_an_unchanged_loop_starts_again_in_the_folder_as_submitted(stage, tmp_path):
    def lose_once_stored(stage, visit):
        wait_for(lambda: stage.said("checkpoint"), "the script's files to be stored")
        stage.kill(visit.node)

    story(stage, "accelerate_habits.py", Cue(lose_once_stored, step=12), args=("unchanged",))
    assert results(stage, tmp_path) == alone(tmp_path, "accelerate_habits.py", "unchanged")
    assert steps_taken(stage) == [*range(12), *range(20)]
    assert "for epoch in elastic_agent.epochs(n)" in stage.said("warning")


@pytest.mark.parametrize(("form", "cause"), [("forgetful", "changes forgotten"), ("late", "scheduler inside the loop")])
def test_a_loop_that_a_save_would_not_hold_is_redone_and_told_why(stage, tmp_path, form, cause):
    story(stage, "accelerate_habits.py", kill(step=12), args=(form,), checkpoint_every=0.01)
    assert results(stage, tmp_path) == alone(tmp_path, "accelerate_habits.py", form)
    assert cause in stage.said("warning")


def test_a_loop_that_goes_by_the_index_of_its_batch_is_saved_between_epochs(stage, tmp_path):
    story(stage, "accelerate_habits.py", notice(step=5), args=("capped",))
    assert results(stage, tmp_path) == alone(tmp_path, "accelerate_habits.py", "capped")
    assert steps_taken(stage) == list(range(16))


def ends_as_under_python(stage, tmp_path, form, *cues, **spec):
    story(stage, "accelerate_variables.py", *cues, args=(form,), **spec)
    assert results(stage, tmp_path) == alone(tmp_path, "accelerate_variables.py", form)


def test_a_best_score_that_is_not_in_state_is_never_reset(stage, tmp_path):
    ends_as_under_python(stage, tmp_path, "best", notice(step=2), kill(step=12), checkpoint_every=0.01)
    assert "changes lowest" in stage.said("warning")


@pytest.mark.parametrize("form", ["logs", "generator", "two loops"])
def test_what_the_top_of_a_resumed_epoch_writes_is_there_once(stage, tmp_path, form):
    ends_as_under_python(stage, tmp_path, form, notice(step=1), stored(2, step=3), notice(step=11), stored(12, step=13))
    assert "saved" not in stage.said("warning")


@pytest.mark.parametrize(
    ("form", "cause"), [("index", "since at would"), ("sum", "since total would"), ("evaluates", "runs a model")]
)
def test_an_epoch_whose_rest_could_not_run_alone_is_saved_at_its_end(stage, tmp_path, form, cause):
    ends_as_under_python(stage, tmp_path, form, notice(step=1), stored(5, step=6))
    assert steps_taken(stage) == list(range(15))
    assert cause in stage.said("warning")


def test_code_after_the_loop_finds_the_loops_variables_after_a_restart(stage, tmp_path):
    ends_as_under_python(stage, tmp_path, "after", notice(step=11), kill(at="end"))
    assert steps_taken(stage) == [*range(15), *range(12, 15)]


def test_a_usual_script_on_two_workers_ends_as_a_calm_one(stage, tmp_path):
    (folder := tmp_path / "calm").mkdir()
    calm = Stage(folder)
    calm.preload = PRELOAD
    story(calm, "accelerate_usual.py", args=(), min_workers=2, max_workers=2)
    cues = notice(step=1, rank=0), stored(2, step=3), notice(step=13, rank=1), stored(14, step=15)
    story(stage, "accelerate_usual.py", *cues, args=(), min_workers=2, max_workers=2)
    assert results(stage, tmp_path) == results(calm, tmp_path)
    assert "saved" not in stage.said("warning")


def test_a_trainers_count_in_a_variable_is_never_reset(stage, tmp_path):
    story(stage, "trainer_habits.py", notice(step=2), kill(step=12), args=("counted",), checkpoint_every=0.01)
    assert results(stage, tmp_path) == alone(tmp_path, "trainer_habits.py", "counted")
    assert "changes ended" in stage.said("warning")


@pytest.mark.parametrize(("name", "form"), [("trainer", "trainer"), ("accelerate", "two-lines")])
def test_a_job_that_the_last_release_saved_resumes(stage, name, form):
    shutil.copytree(FIXTURES / "format2" / name, Path(stage.location, "job"))
    if name == "accelerate":
        files = {path: path.read_bytes() for path in Path(stage.location, "job/synced").rglob("*") if path.is_file()}
        assert "elastic_agent.epochs(n)" in story(stage, FIXTURES / "hugging_face.py", args=("loop",)).reason
        assert steps_taken(stage) == []
        assert files
        assert {path: path.read_bytes() for path in files} == files
    assert story(stage, FIXTURES / "hugging_face.py", args=(form,)).state == "succeeded"
    expected = recipe.plain_pytorch(recipe.Regressor(), recipe.regression(96), shuffle=True)
    assert steps_taken(stage) == list(range(11, recipe.STEPS))
    for row in stage.trace.rows("weights"):
        assert_close([row["lr"], *row["weights"]], [expected[row["step"]]["lr"], *expected[row["step"]]["weights"]])


@pytest.mark.parametrize(("name", "form"), [("trainer", "trainer"), ("accelerate", "two-lines")])
def test_the_last_releases_save_becomes_a_checkpoint_at_once_and_is_resumed_from(stage, name, form):
    shutil.copytree(FIXTURES / "format2" / name, Path(stage.location, "job"))

    def lose_once_migrated(stage, visit):
        wait_for(lambda: catalog.committed(stage.storage) and not stage.is_committing(), "the migrated save")
        assert [each.step for each in catalog.committed(stage.storage)] == [11]
        stage.kill(visit.node)

    assert story(stage, FIXTURES / "hugging_face.py", Cue(lose_once_migrated, step=12), args=(form,)).failures == 0
    assert steps_taken(stage) == [11, *range(11, recipe.STEPS)]
    expected = recipe.plain_pytorch(recipe.Regressor(), recipe.regression(96), shuffle=True)
    assert_close(stage.trace.rows("weights")[-1]["weights"], expected[-1]["weights"])


def test_a_loop_resumes_from_its_own_save_state_at_another_world_size(stage):
    def lose_once_stored(stage, visit):
        wait_for(lambda: stage.said("checkpoint"), "the script's save to be stored")
        stage.kill(visit.node)

    cue, flag = Cue(lose_once_stored, step=13, rank=1), ("--resume", "{latest}")
    stage.run(SCRIPTS / "accelerate_own_saves.py", cue, nodes="ab", resume_args=flag)
    expected = recipe.plain_pytorch(recipe.Regressor(), recipe.regression(96), shuffle=True)
    assert_follows(stage, expected, [2, 1], redone=[11, 12])
    assert "step 0" not in stage.said("warning")


def test_a_loop_that_is_submitted_again_does_what_it_is_now_asked(stage):
    def submit(*args, cues=()):
        return story(stage, "accelerate_habits.py", *cues, args=args)

    assert submit("declared", cues=[cancel(step=6)]).state == "cancelled"
    assert "The saves are as they were" in submit("unchanged").reason
    assert "data differs" in submit("declared", "--shift=1").reason
    assert submit("declared", "--decay=0.5").state == "succeeded"
    assert [(row["step"], row["decay"]) for row in stage.trace.rows("decay")] == [(at, 0.5) for at in range(7, 20)]
    assert "new --name" in submit("declared", "--decay=0.25").reason
    assert "the arguments are" in submit("declared", "--decay=0.5", "--drift").reason
    assert submit("declared", "--decay=0.5", "--epochs=5").state == "succeeded"
    assert steps_taken(stage) == list(range(20, 25))


@pytest.mark.parametrize("form", ["declared", "unchanged"])
def test_replicas_that_differ_stop_a_loop(stage, form):
    result = stage.run(SCRIPTS / "accelerate_habits.py", args=(form, "--drift"), nodes="ab", min_workers=2)
    assert "At step 2 the model on rank 1 differs" in result.reason


@pytest.mark.parametrize(("script", "form"), [("accelerate_habits.py", "declared"), ("trainer_habits.py", "plain")])
def test_a_model_that_is_not_finite_fails_the_job_and_replaces_no_save(stage, tmp_path, script, form):
    result = story(stage, script, notice(step=6), args=(form, "--nan-at=9"))
    assert (result.state, result.failures, steps_taken(stage)) == ("failed", 0, list(range(10)))
    assert "not finite after step 10" in result.reason
    assert "last good checkpoint is at step 7" in result.reason
    story(stage, script, args=(form,))
    assert results(stage, tmp_path) == alone(tmp_path, script, form)


def test_a_model_that_is_not_finite_fails_a_loop_that_is_not_saved(stage):
    assert "not finite after step 4" in story(stage, "accelerate_habits.py", args=("unchanged", "--nan-at=3")).reason


@pytest.mark.parametrize("form", ["plain", "adalora"])
def test_a_trainer_with_dropout_and_other_models_ends_as_under_python(stage, tmp_path, form):
    cues = notice(step=2), notice(at="evaluate", step=5), notice(step=7), stored(8, step=12), kill(step=12)
    story(stage, "trainer_habits.py", *cues, args=(form,))
    assert results(stage, tmp_path) == alone(tmp_path, "trainer_habits.py", form)
    assert steps_taken(stage) == [*range(12), *range(8, 14)]


@pytest.mark.parametrize(("script", "form"), [("trainer_job.py", "unchanged"), ("accelerate_loop.py", "plain")])
def test_a_head_loss_costs_no_step_and_export_gives_the_trained_model(stage, tmp_path, monkeypatch, script, form):
    monkeypatch.setattr(runs, "STATUS_PERIOD", 0.1)
    lose_the_head = Cue(
        lambda stage, visit: stage.kill_driver(for_good=True) or "await a request to stop", step=10, rank=0
    )
    stage.run(SCRIPTS / script, lose_the_head, args=(form,), nodes="ab", min_workers=2, **RARELY)
    [checkpoint] = catalog.committed(stage.storage)
    assert checkpoint.step == 11
    assert all(shard.size for shard in catalog.read_manifest(stage.storage, checkpoint).shards)

    assert stage.run(SCRIPTS / script, args=(form,), nodes="cd", min_workers=2, **RARELY).state == "succeeded"
    assert steps_taken(stage) == list(range(11, recipe.STEPS))
    assert (stage.download(tmp_path / "download") / "out/result.pt").exists()
    export("job", stage.location, file := tmp_path / "model.safetensors", None, [], False)
    (model := recipe.Regressor()).load_state_dict(load_file(file))
    expected = recipe.plain_pytorch(recipe.Regressor(), recipe.regression(96), shuffle=True)
    assert_close(recipe.weights(model), expected[-1]["weights"])


def test_training_goes_on_during_an_upload_and_a_loss_then_goes_back_to_the_checkpoint_before(stage, tmp_path):
    killed, committed = threading.Event(), []

    def lose(stage, visit):
        committed.append(stage.status().checkpoint_step)
        stage.kill(visit.node)
        killed.set()

    requests = [answer("await a request to stop", step=step) for step in (1, 5)]
    cues = *requests, Cue(lambda *_: killed.wait(100), at="upload 6"), Cue(lose, step=12)
    story(stage, "trainer_habits.py", *cues, args=("plain",), checkpoint_every=0.01)
    assert 2 <= committed[0] <= 5
    assert steps_taken(stage) == [*range(12), *range(committed[0], 14)]
    assert results(stage, tmp_path) == alone(tmp_path, "trainer_habits.py", "plain")


@pytest.mark.parametrize("file", ["__0_0.distcp", "files.json"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before_with_its_files(stage, tmp_path, file):
    def damage_and_lose(stage, visit):
        stage.storage.put(catalog.key_of(catalog.committed(stage.storage)[0], file), b"damaged")
        stage.kill(visit.node)

    cues = notice(step=2), notice(step=7), Cue(damage_and_lose, step=12)
    story(stage, "trainer_habits.py", *cues, args=("plain",))
    assert "Skipped the checkpoint at step 8" in stage.said("warning")
    assert steps_taken(stage) == [*range(12), *range(3, 14)]
    assert results(stage, tmp_path) == alone(tmp_path, "trainer_habits.py", "plain")


@pytest.mark.parametrize(("form", "workers"), [("masked", 1), ("own loader", 2)])
def test_a_trainer_with_a_random_collator_or_its_own_loader_ends_as_a_calm_one(stage, tmp_path, form, workers):
    (folder := tmp_path / "calm").mkdir()
    calm = Stage(folder)
    calm.preload = PRELOAD
    story(calm, "trainer_habits.py", args=(form,), min_workers=workers, max_workers=workers)
    story(stage, "trainer_habits.py", notice(step=6, rank=0), args=(form,), min_workers=workers, max_workers=workers)
    assert results(stage, tmp_path) == results(calm, tmp_path)


def test_a_trainers_own_loss_that_ignores_the_count_of_items_has_the_scale_of_plain_python(stage, tmp_path):
    story(stage, "trainer_habits.py", notice(step=3), args=("own loss",))
    assert results(stage, tmp_path) == alone(tmp_path, "trainer_habits.py", "own loss")


def test_a_model_that_a_restart_could_not_put_back_stops_a_trainer(stage):
    assert "Training gives last a new value" in story(stage, "trainer_habits.py", args=("rebound",)).reason
    assert steps_taken(stage) == [0, 1]


def test_a_trainer_that_is_submitted_again_does_what_it_is_now_asked(stage):
    def submit(*args, cues=()):
        return story(stage, "trainer_habits.py", *cues, args=("plain", *args))

    def rates():
        return {row["step"]: row["lr"] for row in stage.trace.rows("lr")}

    assert submit(cues=[cancel(step=6)]).state == "cancelled"
    assert "data differs" in submit("--shift=1").reason
    assert "batch size * accumulation=2, and now has 5" in submit("--batch=5").reason
    assert submit("--lr=0.001", "--steps=12").state == "succeeded"
    assert rates() == pytest.approx({step: 0.001 * (12 - step) / 12 for step in range(7, 12)})
    assert "new --name" in submit("--lr=0.5", "--steps=12").reason
    assert submit("--lr=0.001", "--steps=20").state == "succeeded"
    assert rates() == pytest.approx({step: 0.001 * (20 - step) / 20 for step in range(12, 20)})


def test_grpo_keeps_each_prompt_together_and_runs_only_at_sizes_that_can(stage):
    # Both saves wait until the completions at hand are used up. Of the three nodes at the end, two can train.
    cues = notice(step=0, rank=1), grow("c", "d", step=4)
    stage.run(SCRIPTS / "trl_job.py", *cues, args=("grpo",), nodes="ab", **RARELY)
    assert (stage.result.state, stage.result.failures) == ("succeeded", 0)
    rows = sorted(stage.trace.rows("prompts"), key=lambda row: (row["step"], row["rank"]))
    assert [prompt for row in rows for prompt in row["prompts"]] == [f"p{at // 4}" for at in range(32)]
    assert {row["step"]: row["world_size"] for row in rows} == {0: 2, 2: 1, 4: 1, 6: 2}
    assert "-> 3" not in stage.said()


def test_dpo_computes_its_reference_on_nodes_with_no_shared_disk(stage, tmp_path):
    stage.run(SCRIPTS / "trl_job.py", kill(step=3, rank=0), join("c", step=4), args=("dpo",), nodes="ab", **RARELY)
    (folder := tmp_path / "calm").mkdir()
    calm = Stage(folder)
    calm.preload = PRELOAD
    calm.run(SCRIPTS / "trl_job.py", args=("dpo",), nodes="ab", **RARELY)
    assert results(stage, tmp_path) == pytest.approx(results(calm, tmp_path), abs=1e-3)


def test_exact_cases_in_one_process(tmp_path):
    results = alone(tmp_path, "trainer_cases.py")
    expected = recipe.plain_pytorch(recipe.Regressor(), recipe.regression(91))[-1]["weights"]
    for name in ("mean", "own count"):
        assert_close(results.pop(name), expected)
    for name in ("torn", "torn by name"):
        result = results.pop(name)
        assert result["from"] == 3
        assert_close(result["weights"], expected)
    assert {name: refusal for name, refusal in results.items() if name not in str(refusal)} == {}


def test_a_set_up_with_no_seed_is_the_same_in_every_process(tmp_path):
    results = alone(tmp_path, "seeded_set_up.py")
    for kind in ("datasets", "transformers", "accelerate"):
        (first, then), (second, later) = results[kind]
        assert first == second
        assert then[0] != later[0]  # Dropout differs again.
    for kind in ("own datasets", "torchrun"):
        (first, _), (second, _) = results[kind]
        assert all(a != b for a, b in zip(first, second, strict=True))


class Shuffled(IterableDataset):
    def __iter__(self):
        left = list(range(12))
        while left:
            yield left.pop((random.randrange(99) + numpy.random.randint(99) + int(torch.randint(99, ()))) % len(left))


@pytest.mark.parametrize("readers", [0, 1])
def test_a_stream_that_shuffles_is_dealt_once_whatever_each_rank_draws(readers):
    def seed(rank, _=None):
        seeds.seed_host(rank)

    def take(rank, world_size, epoch=0, done=0):
        loader = DataLoader(Shuffled(), 2, num_workers=readers, worker_init_fn=functools.partial(seed, rank))
        terms = BatchTerms(workers=2, accumulation=1, batch_size=2, seed=0, samples=None, global_batch=None)
        seed(rank + 10 * done)
        own, taken = random.Random(rank + 10 * done), []
        for batch, _ in BatchFeed(loader, terms, rank, world_size).epoch(epoch, done):
            assert random.random() == own.random()
            taken += batch.tolist()
        return taken

    first, second = take(0, 2), take(1, 2)
    assert sorted(first + second) == list(range(12))
    assert sorted(take(0, 1, done=1)) == sorted(first[2:] + second[2:])
    assert take(0, 2, epoch=1) != first


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(29))


def test_the_replay_of_a_stream_is_reported(monkeypatch):
    monkeypatch.setattr(restart_client, "_current", job := mock.Mock())
    terms = BatchTerms(workers=1, accumulation=1, batch_size=2, seed=0, samples=None, global_batch=None)
    batch, _ = next(BatchFeed(DataLoader(Stream(), 2), terms, 0, 1).epoch(0, done=5))
    assert batch.tolist() == [10, 11]
    job.replaying.assert_called_with(5, 5)


def test_the_batches_of_a_sampler_of_the_scripts_own_stay_whole():
    class Pairs(Sampler):
        def __len__(self):
            return 16

        def __iter__(self):
            return (index // 2 for index in range(16))

    loader = DataLoader(range(8), 4, sampler=Pairs(), collate_fn=list)
    terms = BatchTerms(workers=4, accumulation=1, batch_size=4, seed=0, samples=8, global_batch=None)
    dealt = [each for rank in range(3) for each in BatchFeed(loader, terms, rank, 3).epoch(0, 0)]
    assert sorted(batch for batch, part in dealt if part.weight) == list(loader)
    assert sum(part.weight for _, part in dealt) == 1


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("dataset", [range(29), Stream()], ids=["map", "stream"])
def test_any_world_size_takes_the_steps_that_accelerate_gave_the_first(dataset, drop_last):
    loader = DataLoader(dataset, 2, drop_last=drop_last, collate_fn=list)
    terms = BatchTerms(workers=3, accumulation=2, batch_size=2, seed=0, samples=None, global_batch=None)
    native = [list(BatchSamplerShard(BatchSampler(range(29), 2, drop_last), 3, rank)) for rank in range(3)]
    starts = range(0, len(native[0]), 2)
    steps = [{sample for rank in native for batch in rank[at : at + 2] for sample in batch} for at in starts]
    assert [[batch for batch, _ in BatchFeed(loader, terms, rank, 3).epoch(0, 0)] for rank in range(3)] == native
    for world_size in (1, 2, 5, 16):
        feeds = [BatchFeed(loader, terms, rank, world_size) for rank in range(world_size)]
        slots = list(zip(*(feed.epoch(0, done=2) for feed in feeds), strict=True))
        assert all(len({len(batch) for batch, _ in slot}) == 1 and len(slot[0][0]) <= 2 for slot in slots)
        if not isinstance(dataset, Stream):
            assert len(feeds[0]) == feeds[0].per_step + len(slots)
        taken, step = [], []
        for slot in slots:
            step += slot
            if slot[0][1].last:
                assert sum(part.weight for _, part in step) == pytest.approx(1)
                taken.append({sample for batch, part in step if part.weight for sample in batch})
                step = []
        assert taken == steps[1:]


def test_a_second_training_goes_on_in_the_same_processes(stage, tmp_path):
    stage.run(SCRIPTS / "trainer_stream.py", args=(str(tmp_path / "out"),), nodes="ab", **RARELY)
    assert_follows(stage, recipe.plain_pytorch(recipe.Regressor(), recipe.regression(96)), [2])
    second = {row["pid"]: row["second"] for row in stage.trace.rows("second")}
    assert second == dict.fromkeys(processes(stage, "a") | processes(stage, "b"), 2)
