"""No script holds its nodes for ever."""

import asyncio
import shutil
import time

import pytest

from elastic_agent.agent import activity
from elastic_agent.control import idleness
from elastic_agent.jobstore import runs
from elastic_agent.telemetry import cost
from tests.jobs.recipe import Recipe
from tests.rig.scripts import write_script
from tests.rig.story import JOBS, Cue, wait_for

STUCK = f"""
    import threading
    sys.path.append({str(JOBS)!r})
    from points import point

    def wait_for_ever(place):
        if place in sys.argv and os.environ["STORY_NODE"] != "sound":
            point("stuck")
            threading.Event().wait()

    wait_for_ever("before")
    prepare()
    for step in steps():
        train(step)
        point("stepped")
        if step.index == 3:
            wait_for_ever("inside")
    save()
    wait_for_ever("after")
    threading.Thread(target=wait_for_ever, args=["thread"]).start()
"""


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(activity, "PERIOD", 0.5)
    monkeypatch.setattr(runs, "STATUS_PERIOD", 0.3)
    monkeypatch.setattr(idleness, "_NOTICED_AFTER", 1)


@pytest.mark.parametrize(
    ("place", "state", "reason"),
    [("before", "failed", "before its loop"), ("after", "failed", "after its loop"), ("thread", "succeeded", "")],
)
def test_a_stuck_script_is_ended_with_its_stack_and_its_files(stage, tmp_path, place, state, reason):
    result = stage.run(write_script(tmp_path, STUCK), nodes="ab", min_workers=2, args=(place,), idle_timeout=2)
    assert (result.state, result.failures) == (state, 0)
    assert reason in (result.reason or "")
    assert {entry.worker for entry in stage.log("output") if "in wait_for_ever\n" in entry.text} == {1, 2}
    assert place == "before" or "weight" in stage.output()["model"]


def test_a_plain_script_is_ended_too_but_not_while_any_rank_or_child_works(stage, tmp_path):
    (script := tmp_path / "job.py").write_text(
        "import os, subprocess, sys, time\n"
        "if os.environ['RANK'] == '0':\n"
        "    subprocess.run([sys.executable, '-c', 'import time\\nwhile time.process_time() < 3: 0'])\n"
        "    print('worked')\n"
        "time.sleep(600)\n"
    )
    result = stage.run(script, nodes="ab", min_workers=2, idle_timeout=2)
    assert (result.state, stage.said("output").splitlines()[0]) == ("failed", "worked")
    assert "--idle-timeout" in result.reason


def test_a_newcomer_that_is_stuck_in_its_set_up_does_not_end_the_job(stage, tmp_path):
    def add_a_stuck_node(stage, visit):
        stage.add("b")
        wait_for(lambda: "is given up" in stage.said("warning"), "the newcomer to be given up")

    cue = Cue(add_a_stuck_node, at="stepped")
    result = stage.run(write_script(tmp_path, STUCK), cue, nodes=["sound"], args=("before",), idle_timeout=2)
    assert (result.state, result.failures) == ("succeeded", 0)
    assert "in wait_for_ever" in stage.said("output")


def test_status_and_stacks_show_a_job_that_is_stuck_in_its_loop(stage, tmp_path):
    def look(stage):
        wait_for(lambda: "no sign of work" in (stage.status().reason or ""), "the job to be seen as stuck")
        before = stage.status()
        wait_for(lambda: stage.status().seconds_since_step > before.seconds_since_step, "time to pass")
        wait_for(lambda: stage.status().goodput < before.goodput * 0.9, "its goodput to fall")
        seen.extend(
            [before, stage.status(), asyncio.run_coroutine_threadsafe(stage._driver.stacks(), stage._loop).result()]
        )
        stage.kill_all()
        stage.add("sound")

    seen = []
    cue = Cue(lambda stage, visit: stage.meanwhile(look), at="stuck")
    stage.run(write_script(tmp_path, STUCK), cue, nodes="ab", min_workers=1, args=("inside",), idle_timeout=1)
    before, after, stacks = seen
    assert 1 < before.seconds_since_step < after.seconds_since_step
    assert "in wait_for_ever" in stacks and "_report_progress" not in stacks
    assert "(rank 0, " in stacks and "(rank 1, " in stacks


def test_a_storage_folder_that_is_away_for_a_while_is_waited_for(stage, tmp_path):
    def take_away(stage, visit):
        shutil.move(stage.location, tmp_path / "away")
        stage.meanwhile(bring_back)
        return "await an order to save"

    def bring_back(stage):
        wait_for(lambda: "its disk may be away" in stage.said("warning"), "the folder to be missed")
        time.sleep(1)  # For the lease's renewal to meet it too.
        (tmp_path / "away").rename(stage.location)

    stage.train(Recipe(epochs=1), Cue(take_away, at="after", step=3, rank=0), nodes="ab", checkpoint_every=0.01)
    stage.assert_matches_plain_pytorch()


def test_an_exception_in_the_cost_meter_or_the_progress_log_stops_nothing(stage, monkeypatch):
    monkeypatch.setattr(cost.Meter, "read", lambda *_: 1 / 0)
    monkeypatch.setattr("elastic_agent.telemetry.progress_log.ProgressLog.show_progress", lambda *_: [][0])
    stage.train(Recipe(epochs=1), nodes="a")
    stage.assert_matches_plain_pytorch()
    assert [stage.said("warning").count(name) for name in ("ZeroDivisionError", "IndexError")] == [1, 1]


def test_an_exception_while_the_status_is_made_stops_nothing(stage, monkeypatch):
    monkeypatch.setattr("elastic_agent.telemetry.status.status", lambda *_: {}["step"])
    stage.train(Recipe(epochs=1), nodes="a")
    stage.assert_matches_plain_pytorch()
    assert stage.said("warning").count("KeyError") == 1
