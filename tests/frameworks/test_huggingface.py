"""The real Trainer and the real Accelerate, on nodes with no shared disk."""

import json
import textwrap
from collections import Counter

import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from elastic_agent.integrations.accelerate.feed import Feed, Terms
from tests.jobs import accelerate_recipe as recipe
from tests.rig.processes import ForkedScript
from tests.rig.story import JOBS, Cue, grow, kill, notice, replace_all, wait_for

PRELOAD = ("transformers.trainer", "transformers.models.gpt2.modeling_gpt2")
RARELY = {"checkpoint_every": 3600}


@pytest.fixture(autouse=True)
def preloaded(stage):
    stage.preload = PRELOAD


def alone(folder, *command):
    (folder := folder / "alone").mkdir()
    code, output = ForkedScript([str(JOBS / command[0]), *command[1:]], {}, folder, PRELOAD).wait()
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
    assert len(finals) > 1
    for row in finals:
        assert_close(row["final"], expected[best - 1]["weights"])
    out = stage.download(tmp_path / "download") / "out"
    assert {path.name for path in out.glob("checkpoint-*")} == {f"checkpoint-{best}", "checkpoint-24"}
    assert (out / "model.safetensors").exists()
    assert (out / "starts.log").read_text().count("started") > 2
    patience = sum(step > best for step in evaluated)
    assert torch.load(out / "result.pt") == pytest.approx({"loss": sum(losses) / 24, "patience": patience}, rel=1e-5)


def test_an_unchanged_trainer_keeps_its_first_global_batch(stage, tmp_path):
    # The second restart falls between an epoch's last step and its evaluation.
    cues = notice(step=2, rank=0), grow("c", step=7), stored(8, step=10), replace_all("d", "e", step=10)
    stage.run(JOBS / "trainer_job.py", *cues, args=("unchanged",), nodes="ab", **RARELY)
    expected = recipe.plain_pytorch(recipe.Regressor(), recipe.regression(96), shuffle=True)
    assert_follows(stage, expected, [2, 1, 2], redone=[8, 9])
    assert_trainer_finished(stage, tmp_path, expected, evaluated=[8, 16, 24])


def test_an_exact_trainer_counts_tokens_as_one_process_does(stage, tmp_path):
    cues = (
        notice(at="evaluate", step=5, rank=1),
        grow("c", "d", step=10),
        stored(11, step=17),
        replace_all("e", "f", step=17),
    )
    stage.run(JOBS / "trainer_job.py", *cues, args=("exact",), nodes="ab", **RARELY)
    expected = alone(tmp_path, "trainer_job.py", "reference")
    assert_follows(stage, expected, [2, 1, 3, 2], redone=range(11, 17))
    assert_trainer_finished(stage, tmp_path, expected, evaluated=[5, 10, 15, 20, 24])
    # The notice cut the evaluation short, and the next generation did it.
    assert [row["node"] for row in stage.trace.rows("evaluated") if row["evaluated"] == 5] == ["a"]


def assert_loop_finished(stage, tmp_path, expected):
    assert_close(logged(stage, "lr"), {step + 1: facts["lr"] for step, facts in enumerate(expected)})
    assert list(logged(stage, "epoch_loss")) == [8, 16, 24]
    out = stage.download(tmp_path / "download") / "out"
    result = torch.load(out / "result.pt")
    assert_close(result["weights"], expected[-1]["weights"])
    assert result["step"] == recipe.STEPS
    # The epochs that were passed over left their checkpoints alone.
    counts = [torch.load(out / f"epoch-{epoch}/custom_checkpoint_0.pkl")["step"] for epoch in range(3)]
    assert counts == [8, 16, 24]


@pytest.mark.parametrize(("kind", "batch_sizes"), [("accumulate", {3}), ("plain", {6, 12})])
def test_an_unchanged_accelerate_loop_keeps_its_first_global_batch(stage, tmp_path, kind, batch_sizes):
    cues = notice(step=7, rank=0), grow("c", step=17), stored(18, step=20), replace_all("d", "e", step=20)
    stage.run(JOBS / "accelerate_loop.py", *cues, args=(kind,), nodes="ab", **RARELY)
    expected = recipe.plain_pytorch(recipe.Regressor(), recipe.regression(96), shuffle=True)
    assert_follows(stage, expected, [2, 1, 2], redone=[18, 19])
    assert_loop_finished(stage, tmp_path, expected)
    assert {row["batch"] for row in stage.trace.rows("batch")} == batch_sizes
    assert ("a larger batch" in stage.said("warning")) == (kind == "plain")


def test_an_exact_accelerate_loop_and_a_loss_after_it(stage, tmp_path):
    cues = (
        notice(step=2, rank=1),
        grow("c", "d", step=10),
        stored(11, step=13),
        replace_all("e", "f", step=13),
        stored(24, at="end"),
        kill(at="end", rank=0),
    )
    stage.run(JOBS / "accelerate_loop.py", *cues, args=("exact",), nodes="ab", **RARELY)
    expected = recipe.plain_pytorch(recipe.Regressor(), recipe.regression(91))
    assert_follows(stage, expected, [2, 1, 3, 2], redone=[11, 12])
    assert_loop_finished(stage, tmp_path, expected)
