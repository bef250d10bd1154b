"""Tests of workers that can reach the driver but not each other. They use network namespaces, and no Ray."""

import pytest
import torch

from tests.cloud.wired_stage import wired_stage
from tests.jobs import torchrun
from tests.jobs.recipe import Recipe
from tests.rig.story import JOBS, Cue, wait_for

RESET = "reject with tcp reset"


@pytest.fixture
def stage(tmp_path):
    with wired_stage(tmp_path) as stage:
        yield stage


def block(*ways, how="drop", **where):
    return Cue(lambda stage, visit: stage.block(*ways, how=how), **where)


def heal(**where):
    def action(stage, visit):
        assert "cannot reach each other" in stage.status().reason
        stage.heal()
        wait_for(lambda: [worker.rank for worker in stage.status().workers].count(2), "the node to be taken back")
        return "await the next group"

    return Cue(action, **{"at": "after", "rank": 0} | where)


def assert_nothing_was_lost(stage, world_sizes):
    stage.assert_matches_plain_pytorch()
    stage.trace.assert_undisturbed("a", stage.recipe.steps)
    stage.trace.assert_replicas_agree()
    assert stage.trace.world_sizes() == world_sizes


def test_dropped_packets_in_a_collective_and_resets_in_another(stage):
    cues = [
        block("ab", "ba", at="mid-backward", step=1, node="b"),
        heal(step=3),
        block("ca", "cb", how=RESET, at="closing", step=6, node="a"),
    ]
    stage.train(Recipe(epochs=1), *cues, max_failures=0, heartbeat_timeout=1.5)
    assert_nothing_was_lost(stage, [3, 2, 3, 2])


def test_packets_dropped_one_way_while_a_group_forms_and_then_in_the_state_transfer(stage):
    def arrive(stage, visit):
        stage.block("ca")
        stage.add("c")
        wait_for(lambda: "Leaving out node 172.31.9.3" in stage.said("loss"), "the newcomer to be left out")

    def cut_once(stage, visit):
        # The first transfer is the job's start. A join's begins in a thread, in one step or the next.
        if visit.step and not cuts:
            cuts.append(stage.block("ac"))

    cuts, transfer = [], Cue(cut_once, at="transfer", node="a", times=float("inf"))
    cues = Cue(arrive, at="after", step=1, rank=0), heal(step=3), transfer, heal(step=6)
    stage.train(Recipe(epochs=1), *cues, nodes="ab", min_workers=2, max_failures=0, heartbeat_timeout=1.5)
    assert_nothing_was_lost(stage, [2, 3])
    assert stage.said("loss").count("Leaving out node 172.31.9.3") == 2


def test_a_script_that_does_not_call_init_is_restarted_on_a_connected_set(stage):
    cut = block("ac", "bc", step=4, rank=0)
    stage.run(JOBS / "torchrun.py", cut, max_failures=0, heartbeat_timeout=1.5)
    assert stage.result.state == "succeeded"
    assert "World size 3 -> 2" in stage.said("resize")
    torch.testing.assert_close(stage.output("ckpt/model.pt")["model"], torchrun.plain_pytorch(), rtol=0, atol=1e-9)
