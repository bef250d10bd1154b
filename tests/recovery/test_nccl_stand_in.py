"""What is done around NCCL, with a stand-in for it. tests/gpu has the real one."""

from tests.jobs.recipe import Recipe
from tests.rig.story import JOBS, answer, join, kill
from tests.rig.transports import train_over


def test_junk_from_an_abort_is_never_applied_and_a_broken_gpu_costs_only_its_process(stage):
    cues = [
        kill(at="mid-backward", step=2, node="b"),
        answer("hang", at="aborting", node="c"),
        answer("poison", at="aborting", node="d"),
        kill(at="creating", step=2, node="e"),
    ]
    recipe = Recipe(epochs=1, evaluate_every=4)
    train_over("cpu", stage, recipe, *cues, nodes="abcde", env={"ABORT_DEADLINE": "2"}, heartbeat_timeout=30)
    stage.trace.assert_undisturbed("a", recipe.steps)
    assert "NCCL's abort took over 2 s. Its script restarts." in stage.said()
    assert "Its GPU failed when NCCL was aborted: CUDA error: device-side assert" in stage.said()


def test_a_resize_compiles_nothing_again(stage):
    cues = join("b", step=1), kill(step=7, node="b")
    assert stage.run(JOBS / "gpu_features.py", *cues, nodes="a", args=["eager"]).state == "succeeded"
    assert stage.trace.world_sizes() == [1, 2, 1]
    assert max(row["compilations"] for row in stage.trace.rows()) == 1
