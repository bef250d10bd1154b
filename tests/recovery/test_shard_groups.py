"""job.shard(group_size=N): the other groups go on in place, and a new group gets its shards from them."""

from dataclasses import replace

import pytest
import torch

from tests.jobs.recipe import Data, Recipe, build, mean_loss, plain_pytorch, score
from tests.recovery.test_sharded import cancel_once_training, halting_after, run_ranks
from tests.rig.story import (
    JOBS,
    Cue,
    answer,
    arguments,
    assert_same_model,
    checkpoint,
    freeze,
    join,
    kill,
    replace_all,
)

# Five micro-batches, and one in an epoch's last step, which is every seventh.
RECIPE = Recipe(samples=92, global_batch=15, micro_batch=3, epochs=3, evaluate_every=4)
ALWAYS = float("inf")


def train(stage, *cues, group_size=2, device="cpu", recipe=RECIPE, **options):
    stage.recipe = recipe
    args = [*arguments(recipe), device, str(group_size)]
    return stage.run(JOBS / "sharded.py", *cues, args=args, **{"nodes": "abcd"} | options)


def new_group(*nodes, step, size=4):
    """Cues that add nodes, which make a group with those that stand by. It takes part from the next step on."""
    return join(*nodes, size=size, step=step), answer("await the next group", at="after", step=step, times=ALWAYS)


def assert_a_group_was_undisturbed(stage):
    last = [row for row in stage.trace.rows() if row["step"] == stage.recipe.steps - 1 and row["rank"] < 2]
    for row in last:
        stage.trace.assert_undisturbed(row["node"], stage.recipe.steps)
    assert (len(last), stage.result.failures) == (2, 0)
    assert "Resumed" not in stage.said()
    for step in range(stage.recipe.steps):
        assert len({round(row["norm"], 9) for row in stage.trace.rows() if row["step"] == step}) == 1
    return stage.trace.of(last[0]["node"])


def test_a_group_outlives_losses_in_forward_backward_clipping_and_a_call_and_a_notice(stage):
    def warn(stage, visit):
        stage.warn(visit.node, seconds=8)

    train(
        stage,
        kill(at="in forward", step=1, rank=0),
        *new_group("e", step=2),
        freeze(at="in backward", step=4, rank=3),
        *new_group("f", step=5),
        kill(at="before optimizer", step=8, rank=2),
        *new_group("g", step=9),
        kill(at="in evaluation", step=11, rank=3),
        *new_group("h", step=12),
        Cue(warn, at="before", step=15, rank=2),
        answer("await the next group", at="after", step=15, times=ALWAYS),
        *new_group("i", step=17),
        heartbeat_timeout=2,
        min_workers=2,
    )
    stage.assert_matches_plain_pytorch()
    rows = assert_a_group_was_undisturbed(stage)
    assert [row["step"] for row in rows if row["attempt"]] == [1, 4]
    assert [row["step"] for row in rows if row["world_size"] == 2] == [2, 5, 9, 12, 16, 17]
    assert {row["rows"] for row in stage.trace.rows()} == {8}  # Of 16.
    assert "ahead of its preemption" in stage.said("loss")


def test_leftovers_make_a_group_after_a_loss_in_a_transfer_and_drift_is_repaired(stage):
    """Rank 1 misses the end of step 2, which rank 0 has left for its clipping. Below MIN, the group then waits."""

    def lose_rank_2(stage, visit):
        lost = next(row["node"] for row in stage.trace.rows() if row["rank"] == 2)
        stage.kill(lost)
        stage.add("e")

    def lose_a_receiver(stage, visit):
        stage.kill(visit.node)
        stage.add("f")

    train(
        stage,
        answer("miss", at="closing", step=2, rank=1),
        Cue(lose_rank_2, at="missed"),
        Cue(lose_a_receiver, at="transfer", node="e"),
        answer("drift", at="after", step=6, rank=3),
        recipe=replace(RECIPE, epochs=1),
        min_workers=4,
    )
    stage.assert_matches_plain_pytorch()
    assert not any(row["attempt"] for row in assert_a_group_was_undisturbed(stage)[:3])
    assert stage.trace.of("f") and not stage.trace.of("e")
    assert stage.said("warning").count("were replaced with theirs") == 2


def test_a_loss_in_clipping_that_finds_a_group_on_both_sides_of_a_commit_point(stage):
    """Rank 0 has its norm and takes the optimizer's step, while rank 1 still waits to hear that all have theirs."""

    def lose_rank_2(stage, visit):
        stage.kill(next(row["node"] for row in stage.trace.rows() if row["rank"] == 2))

    train(
        stage,
        answer("overflow", at="after", step=0, rank=1),
        answer("miss", at="closing a call", step=2, rank=1),
        Cue(lose_rank_2, at="missed"),
        recipe=replace(RECIPE, epochs=1),
        min_workers=2,
    )
    stage.assert_matches_plain_pytorch()
    assert not any(row["attempt"] for row in assert_a_group_was_undisturbed(stage))
    assert stage.said("warning").count("were replaced with theirs") == 2


def test_a_sender_is_lost_and_losses_come_while_a_step_evaluates(stage):
    recipe = replace(RECIPE, samples=60, micro_batch=2, epochs=2, evaluate_every=100)
    train(
        stage,
        answer("score", at="after", step=1, times=ALWAYS),
        kill(at="in evaluation", step=1, rank=0),
        *new_group("g", size=6, step=2),
        kill(at="transfer", step=2, rank=3),
        *new_group(step=3),
        answer("evaluate", at="after", step=4, times=ALWAYS),
        kill(at="in evaluation", step=4, rank=3),
        recipe=recipe,
        nodes="abcdef",
        min_workers=2,
    )
    stage.assert_matches_plain_pytorch()
    assert_a_group_was_undisturbed(stage)
    (model, *_), data, found = build(recipe), Data(recipe), stage.trace.rows("evaluated")
    model.load_state_dict(plain_pytorch(recipe, 2)["model"])
    total = score(model, data).item()
    assert [row["value"] for row in found if row["evaluated"] == 1] == [pytest.approx(total, abs=1e-9)] * 4
    model.load_state_dict(plain_pytorch(recipe, 5)["model"])
    mean = sum(mean_loss(model, *batch).item() for batch in torch.utils.data.DataLoader(data, 20)) / 3
    assert [row["value"] for row in found if row["evaluated"] == 4] == [pytest.approx(mean, abs=1e-9)] * 2


def test_a_total_loss_and_checkpoints_at_other_group_sizes(stage):
    recipe = replace(RECIPE, epochs=1)
    cues = *checkpoint(2), replace_all("e", "f", step=2), *halting_after(3, cancel_once_training)
    assert train(stage, *cues, recipe=recipe, min_workers=2, checkpoint_every=0.01).state == "cancelled"
    assert "Resumed from the checkpoint at step 2." in stage.said()
    cancel = halting_after(4, cancel_once_training)
    result = train(stage, *cancel, recipe=recipe, group_size=1, device="meta", nodes="ab", min_workers=2)
    assert result.state == "cancelled"
    assert [(row["step"], row["rows"]) for row in stage.trace.rows()] == [(4, 16)] * 2
    stage.train(recipe, nodes="a")
    stage.assert_matches_plain_pytorch()
    assert stage.trace.rows()[0]["step"] == 5


def test_torchrun(tmp_path):
    recipe = replace(RECIPE, samples=32, epochs=1, evaluate_every=2)
    outputs = run_ranks(tmp_path, 4, JOBS / "sharded.py", *arguments(recipe), "cpu", "2")
    assert_same_model(torch.load(outputs / "result.pt"), plain_pytorch(recipe))
