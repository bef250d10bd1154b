"""Ranks that live, but do not train or do not stay equal."""

import hashlib

import pytest

from elastic_agent.control import hangs
from tests.jobs.recipe import Recipe
from tests.rig.scripts import write_script
from tests.rig.story import answer, checkpoint


def test_the_rank_that_hangs_is_restarted_with_its_stack_and_its_peers_are_not(stage):
    cues = answer("hang", at="mid-backward", step=3, node="b"), answer("hold the GIL", at="after", step=6, node="c")
    stage.train(Recipe(epochs=1), *cues, min_workers=3, step_timeout=3, max_failures=0)
    stage.assert_matches_plain_pytorch()
    stage.trace.assert_undisturbed("a", 9)
    assert [entry.text.split(" (")[0] for entry in stage.log("loss")] == ["Restarting worker 2", "Restarting worker 3"]
    assert {entry.worker for entry in stage.log("output") if "in point\n" in entry.text} == {2, 3}


def test_the_default_takes_a_stuck_rank_and_leaves_busy_ones_alone(stage, tmp_path, monkeypatch):
    monkeypatch.setattr(hangs, "timeout", lambda state: 1.0)
    script = write_script(
        tmp_path,
        """
        import ctypes
        prepare()
        job.every(4, lambda: job.rank or time.sleep(3))
        for step in steps(total=7):
            train(step)
            if job.rank == 0 and step.index == 1:
                ctypes.PyDLL(None).sleep(3)
            if job.rank == 0 and step.index == 2:
                until = time.monotonic() + 3
                while time.monotonic() < until: model(data.tensors[0])
            if job.rank == 0 and step.index == 5:
                time.sleep(600)
        """,
    )
    assert stage.run(script, nodes="ab", min_workers=2).state == "succeeded"
    (loss,) = stage.log("loss")
    assert "Restarting worker 1 (rank 0, node 127.0.0.1) at step 6" in loss.text


def test_replicas_that_differ_at_every_step_are_still_saved(stage):
    drift = answer("drift", at="after", rank=1, times=float("inf"))
    ordered = answer("await an order to save", at="before optimizer", step=3, times=float("inf"))
    stage.train(Recipe(epochs=1), drift, ordered, checkpoint(4)[-1], nodes="ab", min_workers=2, checkpoint_every=0.01)
    assert stage.result.state == "succeeded"
    assert "at step 4" in stage.said("checkpoint")


# With 97 samples, only rank 0 has a micro-batch in the last step.
@pytest.mark.parametrize(("samples", "step"), [(108, 8), (97, 7)])
def test_a_replica_that_drifts_is_repaired_before_a_checkpoint_holds_it(stage, samples, step):
    stage.train(Recipe(samples, epochs=1), answer("drift", at="after", step=step, rank=0), min_workers=3)
    stage.assert_matches_plain_pytorch()
    assert stage.said("warning").count("(rank 0, node 127.0.0.1): Its parameters or optimizer state differed") == 1
    (weights,) = {row["weights"] for row in stage.trace.rows() if row["step"] == 8}
    kept = b"".join(value.numpy().tobytes() for value in stage.output()["model"].values())
    assert hashlib.sha256(kept).hexdigest() == weights
