"""Needs one CUDA device, and no Ray: `make test-gpu`."""

import pytest
import torch

from tests.jobs.recipe import Recipe
from tests.rig.bitwise import assert_equal_to_plain_python
from tests.rig.scripts import write_script
from tests.rig.stage import Stage
from tests.rig.story import Cue, answer, checkpoint, freeze, join, kill, replace_all, wait_for
from tests.rig.transports import run_over, train_over

pytestmark = pytest.mark.gpu

RECIPE = Recipe(epochs=2, evaluate_every=5)


def test_a_kill_in_the_reduction_a_join_and_a_total_loss(stage, either_transport):
    cues = kill(at="mid-backward", step=3, node="b"), join("d", step=6), *checkpoint(12), replace_all("e", step=12)
    train_over(either_transport, stage, RECIPE, *cues, checkpoint_every=0.01, heartbeat_timeout=30)
    assert stage.trace.world_sizes() == [3, 2, 3, 1]
    stage.trace.assert_undisturbed("a", 12)


def test_a_freeze_in_the_reduction_and_one_in_the_scripts_own_collective(stage, either_transport):
    cues = freeze(step=3, node="b"), freeze(at="evaluating", step=9, node="c")
    train_over(either_transport, stage, RECIPE, *cues)
    assert stage.trace.world_sizes() == [3, 2, 1]
    stage.trace.assert_undisturbed("a", RECIPE.steps)


@pytest.mark.parametrize(("fault", "rank"), [(kill, 0), (freeze, 2)])
def test_a_loss_while_the_communicator_is_created(stage, transport, fault, rank):
    """Rank 0's peers wait in the store for its address. Any other's wait inside NCCL."""
    train_over(transport, stage, RECIPE, fault(at="creating", step=0, rank=rank))
    assert stage.trace.world_sizes() == [2]
    assert len({row["pid"] for row in stage.trace.rows()}) == 2
    assert "restarts" not in stage.said()


@pytest.mark.parametrize(("trouble", "report"), [("hang", "abort took over"), ("poison", "device-side assert")])
def test_a_survivor_whose_gpu_is_broken_restarts_and_the_others_go_on(stage, transport, trouble, report):
    cues = kill(step=3, node="b"), answer(trouble, at="aborting", node="c")
    train_over(transport, stage, RECIPE, *cues, env={"ABORT_DEADLINE": "8"}, heartbeat_timeout=30)
    stage.trace.assert_undisturbed("a", RECIPE.steps)
    assert report in stage.said()
    assert "did not regroup" not in stage.said()


def test_the_scripts_own_collectives_through_an_error_of_nccls_and_a_memory_fault(stage, transport, tmp_path):
    script = """
        from points import point, trace, where
        from torch.distributed import _functional_collectives as functional

        def exchange():
            rank, size = job.rank, job.world_size
            mine = torch.full((2,), rank + 1.0, device=job.device)
            work = dist.all_reduce(total := mine.clone(), async_op=True)
            gathered = functional.all_gather_tensor(mine, 0, dist.group.WORLD)
            work.wait()
            assert total.tolist() == [size * (size + 1) / 2] * 2
            assert gathered.tolist() == [each + 1 for each in range(size) for _ in range(2)]
            if size > 1:
                dist.send(mine, 1) if rank == 0 else dist.recv(mine, 0)
                assert mine.tolist() == [1, 1]
                trace(exchanged=rank)

        prepare(nn.Linear(4, 1).to(job.device))
        job.every(1, exchange)
        for step in steps():
            where.update(step=step.index)
            if point("before") == "fault":
                raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
            train(step)
    """
    cues = (
        Cue(lambda *_: wait_for(lambda: cues[1].fired, "the error"), at="before", step=2, node="a"),
        answer("COMM_ERROR", at="polling", step=2, node="a"),
        answer("fault", at="before", step=4, node="b"),
    )
    run_over(transport, stage, str(write_script(tmp_path, script)), *cues, nodes="ab")
    assert {row["exchanged"] for row in stage.trace.rows("exchanged")} == {0, 1}
    assert "NCCL reports COMM_ERROR. No worker was lost" in stage.said()
    assert "Its GPU is faulty: CUDA error: uncorrectable ECC" in stage.said()


def test_dropout_a_grad_scaler_and_compiled_code_through_a_loss_and_a_join(stage, transport, tmp_path):
    options = {
        "args": ["eager" if transport == "cpu" else "inductor"],
        "env": {"TORCHINDUCTOR_COMPILE_THREADS": "1"},
        "heartbeat_timeout": 30,
        "nodes": "ab",
    }
    (tmp_path / "calm").mkdir()
    calm = Stage(tmp_path / "calm")
    run_over(transport, calm, "gpu_features.py", **options)
    run_over(transport, stage, "gpu_features.py", kill(step=2, node="b"), join("c", step=3), **options)
    assert stage.trace.world_sizes() == [2, 1, 2]
    torch.testing.assert_close(stage.output(), calm.output(), rtol=0, atol=1e-9)
    scales = [1024, 1024, 2048, 2048, 2048, 1024, 1024, 1024, 2048, 2048, 2048, 4096]
    assert all(row["scale"] == scales[row["step"]] for row in stage.trace.rows())
    assert max(row["compilations"] for row in stage.trace.rows()) == 1


def test_a_bitwise_job_has_the_bits_of_plain_python(stage, either_transport, tmp_path):
    cues = kill(step=3, node="b"), join("d", step=5), *checkpoint(10), replace_all("e", "f", step=10)
    options = {"args": ["13"], "checkpoint_every": 0.01, "heartbeat_timeout": 30}
    run_over(either_transport, stage, "transformer.py", *cues, **options)
    assert stage.trace.world_sizes()[:3] == [3, 2, 3]
    assert_equal_to_plain_python(stage, tmp_path, "13")


def test_a_newcomer_needs_the_state_once_and_a_survivor_keeps_nothing_of_an_old_group(stage, transport):
    cues = join("c", step=2), kill(step=7, node="b")
    run_over(transport, stage, "gpu_memory.py", *cues, nodes="ab", heartbeat_timeout=30)
    assert stage.trace.of("c")[0]["peak"] < 1.3
    held = [row["held"] for row in stage.trace.of("a")]
    assert held[-1] < held[2] + 0.2  # One more set of gradients would be a third.
