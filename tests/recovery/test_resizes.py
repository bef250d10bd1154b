"""Joins, waits below the minimum, and the data position through them."""

import time
from collections import Counter

import pytest
import torch

from tests.jobs.recipe import Recipe
from tests.rig.scripts import run_alone
from tests.rig.story import (
    JOBS,
    Cue,
    arguments,
    assert_same_model,
    checkpoint,
    join,
    kill,
    replace_all,
    wait_for,
)


@pytest.mark.parametrize("samples", [96, 97])
def test_each_sample_is_used_once_an_epoch(stage, samples):
    recipe = Recipe(samples=samples)
    stage.train(recipe, kill(step=3, node="c"), join("d", step=6))
    stage.assert_matches_plain_pytorch()
    assert stage.trace.world_sizes() == [3, 2, 3]
    for epoch in range(3):
        rows = [row for row in stage.trace.rows() if row["step"] // (recipe.steps // 3) == epoch]
        assert Counter(index for row in rows for index in row["ids"]) == Counter(range(samples))


def test_a_newcomer_in_warm_up_has_its_peers_weights_and_learning_rate(stage):
    stage.train(Recipe(), join("b", step=2), nodes="a")
    stage.assert_matches_plain_pytorch()
    stage.trace.assert_replicas_agree()
    assert stage.trace.of("b")[0]["lr"] < 0.01
    assert {row["attempt"] for row in stage.trace.rows()} == {0}


def test_a_batch_is_applied_once_when_a_rank_dies_before_its_optimizer_step(stage):
    stage.train(Recipe(), kill(at="before optimizer", step=4, node="b"), join("c", step=6), nodes="ab")
    stage.assert_matches_plain_pytorch()
    stage.trace.assert_undisturbed("a", Recipe().steps)
    assert stage.trace.of("c")[-1]["step"] == Recipe().steps - 1


def test_five_resizes_in_a_row(stage):
    cues = (
        kill(step=2, node="a"),
        join("d", step=4),
        kill(step=7, node="c"),
        join("a", step=10),
        kill(step=14, node="d"),
    )
    stage.train(Recipe(), *cues)
    stage.assert_matches_plain_pytorch()
    assert stage.trace.world_sizes() == [3, 2, 3, 2, 3, 2]
    stage.trace.assert_undisturbed("b", Recipe().steps)


def test_two_arrivals_close_together_cause_one_resize_while_training_goes_on(stage):
    def arrive(stage, visit):
        stage.add("b")
        time.sleep(1)
        stage.add("c")
        wait_for(lambda: {"ready", "setting up"} <= {w.state for w in stage.status().workers}, "b to be ready")

    slow = Cue(
        lambda stage, visit: wait_for(lambda: len(stage.trace.rows()) >= 8, "training to go on"), "set-up", node="c"
    )
    hold_b = Cue(lambda stage, visit: wait_for(lambda: len(stage.status().workers) == 3, "c"), "set-up", node="b")
    stage.train(Recipe(), Cue(arrive, step=2), hold_b, slow, join(step=9, size=3), nodes="a")
    stage.assert_matches_plain_pytorch()
    assert stage.trace.world_sizes() == [1, 3]


def test_below_the_minimum_it_waits_with_a_reason_and_keeps_the_state(stage):
    def lose_then_replace(stage, visit):
        stage.kill("b")
        status = wait_for(lambda: (status := stage.status()).state == "waiting" and status, "the wait")
        assert "1 of 2 workers" in status.reason
        assert "kept in memory" in status.reason
        time.sleep(1)
        assert len(stage.trace.of("a")) == 5
        stage.add("c")

    stage.train(Recipe(), Cue(lose_then_replace, step=5, node="b"), nodes="ab", min_workers=2)
    stage.assert_matches_plain_pytorch()
    stage.trace.assert_undisturbed("a", Recipe().steps)
    assert stage.trace.world_sizes() == [2]


def test_five_losses_do_not_touch_the_failure_budget(stage):
    def replace(stage, visit):
        stage.kill(visit.node)
        stage.add(f"new {visit.step}")

    cues = [Cue(replace, step=step, rank=0) for step in (2, 5, 10, 14, 19)]
    stage.train(Recipe(evaluate_every=1), *cues, nodes="ab", min_workers=2, max_failures=1)
    stage.assert_matches_plain_pytorch()
    stage.trace.assert_replicas_agree()
    assert (len(stage.log("loss")), stage.result.failures) == (5, 0)


def test_no_more_workers_than_micro_batches(stage):
    stage.train(Recipe(micro_batch=6), min_workers=3)
    stage.assert_matches_plain_pytorch()
    assert stage.trace.world_sizes() == [2]
    assert "2 micro-batches" in stage.said("warning")


def test_a_newcomer_with_other_data_is_refused(stage):
    def offer(stage, visit):
        stage.add("b")
        wait_for(
            lambda: [w.state for w in stage.status().workers] == ["training"] and stage.said("warning"), "a refusal"
        )

    stage.node_env["b"] = {"DATA_SHIFT": "0.01"}
    stage.train(Recipe(), Cue(offer, step=2), nodes="a")
    stage.assert_matches_plain_pytorch()
    assert "its data differs" in stage.said("warning")


@pytest.mark.parametrize("num_workers", [0, 2])
def test_with_shuffling_and_dropout_it_equals_plain_python(stage, tmp_path, num_workers):
    recipe = Recipe(random=True, evaluate_every=5, num_workers=num_workers)
    cues = kill(step=3, rank=0), join("d", step=6), *checkpoint(13), replace_all("e", "f", step=13)
    assert stage.train(recipe, *cues, checkpoint_every=0.01).state == "succeeded"
    code, output = run_alone(tmp_path, JOBS / "train.py", *arguments(Recipe(random=True, evaluate_every=5)))
    assert code == 0, output
    assert_same_model(stage.output(), torch.load(tmp_path / "alone/outputs/result.pt"))
    orders = [sorted(i for row in stage.trace.rows() if row["step"] == step for i in row["ids"]) for step in (0, 9)]
    assert orders[0] != orders[1] != list(range(12))


def test_only_listed_world_sizes_are_used(stage):
    cues = kill(step=3, rank=0), join("d", size=3, step=8)
    stage.train(Recipe(), *cues, world_sizes=(1, 3), max_workers=3)
    stage.assert_matches_plain_pytorch()
    assert stage.trace.world_sizes() == [3, 1, 3]
