"""The driver is gone for good, and the workers commit a last checkpoint."""

import asyncio
import threading

from elastic_agent.agent.last_checkpoint import LastCheckpoint
from elastic_agent.checkpoint import catalog
from elastic_agent.jobstore import runs
from tests.jobs.recipe import Recipe
from tests.rig.scripts import write_script
from tests.rig.story import JOBS, Cue, wait_for


def test_cut_off_workers_save_and_stop_and_the_next_run_redoes_no_step(s3_stage, monkeypatch):
    noticed, both_notice, save = [], threading.Event(), LastCheckpoint.save

    async def one_is_late(*args):
        noticed.append(None)
        if len(noticed) == 2:
            await asyncio.to_thread(both_notice.wait, 100)
        return await save(*args)

    def lose_the_head(stage, visit):
        stage.kill_driver(for_good=True)
        wait_for(lambda: noticed, "a worker to be cut off")

    monkeypatch.setattr(runs, "STATUS_PERIOD", 0.1)
    monkeypatch.setattr(LastCheckpoint, "save", one_is_late)
    late = Cue(lambda stage, visit: both_notice.set() or "await an order to save", at="after", step=6, times=2)
    s3_stage.train(Recipe(epochs=1), Cue(lose_the_head, step=3, rank=0), late, nodes="ab", min_workers=2)
    assert s3_stage.trace.rows()[-1]["step"] == 6
    assert runs.read_status(s3_stage.storage).checkpoint_step == 7
    s3_stage.train(Recipe(epochs=1), nodes="c")
    s3_stage.assert_matches_plain_pytorch()
    assert [row["step"] for row in s3_stage.trace.rows()] == [7, 8]


def test_a_loop_that_ends_without_its_driver_keeps_its_final_checkpoint_and_its_files(stage, tmp_path, monkeypatch):
    monkeypatch.setattr(runs, "STATUS_PERIOD", 0.1)
    script = write_script(
        tmp_path,
        f"""
        sys.path.append({str(JOBS)!r})
        from points import point
        prepare()
        for step in steps():
            train(step)
            if step.index == 5:
                point("last step")
                save()
        """,
    )
    stage.run(script, Cue(lambda stage, visit: stage.kill_driver(for_good=True), at="last step"), nodes="a")
    assert [(each.step, each.final) for each in catalog.committed(stage.storage)] == [(6, True)]
    assert "weight" in stage.output()["model"]
    assert stage.run(script, nodes="b").state == "succeeded"
    assert "weight" in stage.output()["model"]


def test_an_adapter_saves_a_last_checkpoint_in_its_second_training(stage):
    cue = Cue(lambda stage, visit: stage.kill_driver(for_good=True) or "await a request to stop", step=11, rank=0)
    stage.run(JOBS / "two_loops.py", cue, nodes="ab", min_workers=2)
    assert [(each.step, each.final) for each in catalog.committed(stage.storage)] == [(2, False), (4, True)]


def test_a_driver_that_comes_back_restarts_an_adapter_from_the_last_checkpoint(stage):
    cue = Cue(lambda stage, visit: stage.cut_off_driver() or "await a request to stop", step=1, rank=0)
    assert stage.run(JOBS / "two_loops.py", cue, nodes="ab", min_workers=2).state == "succeeded"
    assert "Resumed from the checkpoint at step 2." in stage.said("resume")
    assert [row["step"] for row in stage.trace.rows() if row["rank"] == 0] == [0, 1, 2, 3, 10, 11, 12, 13]
