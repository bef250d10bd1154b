"""A driver that dies is restarted from its journal. Training does not wait, and nothing is lost or said twice."""

import random
import sqlite3
import threading
import time

from elastic_agent.driver.journal import Journal
from elastic_agent.jobstore import runs
from elastic_agent.jobstore.history import reader
from tests.jobs.recipe import Recipe
from tests.rig.story import Cue, join, kill, wait_for


def kill_driver(**where):
    return Cue(lambda stage, visit: stage.kill_driver(), **{"rank": 0} | where)


def restart_driver(**where):
    return Cue(lambda stage, visit: stage.restart_driver(), **{"rank": 0} | where)


def assert_nothing_is_lost_or_repeated(stage):
    assert [row["step"] for row in stage.rows()] == list(range(1, stage.recipe.steps + 1))
    assert list(reader.read_metrics(stage.storage, print)["loss"].values) == [row["loss"] for row in stage.rows()]
    assert reader.read_timeline(stage.storage, print).events == [entry for entry in stage.log() if entry.is_event]
    stored = list(runs.read_log(stage.storage))
    assert [entry.number for entry in stored] == list(range(1, len(stored) + 1))
    assert stored == stage.log()
    assert stage.said("output").splitlines().count("rank 0 is done") == 1


def test_training_goes_on_without_the_driver_and_the_next_adopts_the_workers(stage):
    def lose_a_node_meanwhile(stage, visit):
        stage.kill_driver()
        stage.kill("c")
        stage.restart_driver()

    recipe = Recipe(evaluate_every=10)
    stage.train(
        recipe,
        kill_driver(step=2),
        restart_driver(step=8),
        Cue(lose_a_node_meanwhile, step=12, rank=0),
        join("d", step=15),
        checkpoint_every=0.01,
        heartbeat_timeout=1.5,
    )
    stage.assert_matches_plain_pytorch()
    assert stage.trace.world_sizes() == [3, 2, 3]
    for node in "ab":
        stage.trace.assert_undisturbed(node, recipe.steps)
    assert stage.said("warning").count("The driver died and has been restarted") == 2
    assert len(stage.log("loss")) == 1
    assert_nothing_is_lost_or_repeated(stage)


def test_the_driver_is_killed_at_arbitrary_moments(stage):
    over, moments, loss = threading.Event(), random.Random(5), kill(step=6, node="c")

    def keep_killing():
        while not over.wait(moments.choice((0.003, 0.02, 0.1, 0.4))) and stage.status().state != "stopping":
            # A node that dies unseen is found only by a driver that lives through the heartbeat timeout.
            if not loss.fired or stage.log("loss"):
                stage.kill_driver()
                stage.restart_driver()

    killer = threading.Thread(target=keep_killing, daemon=True)
    stage.train(
        recipe := Recipe(evaluate_every=3),
        Cue(lambda stage, visit: killer.start(), step=0, rank=0),
        Cue(lambda stage, visit: time.sleep(0.05), at="after", node="a", times=float("inf")),
        loss,
        join("d", step=12),
        Cue(lambda stage, visit: over.set() or killer.join(), at="after the loop", rank=0),
        checkpoint_every=0.01,
    )
    stage.assert_matches_plain_pytorch()
    for node in "ab":
        stage.trace.assert_undisturbed(node, recipe.steps)
    assert stage.said("warning").count("The driver died") > 5
    assert_nothing_is_lost_or_repeated(stage)


def test_a_full_disk_on_the_head_costs_only_the_journal(stage, monkeypatch):
    def fill(stage, visit):
        def full(*_):
            raise sqlite3.OperationalError("database or disk is full")

        (folder,) = stage.folder.glob("journal-*")
        monkeypatch.setattr(Journal, "_write", full)
        wait_for(lambda: "disk is full" in stage.said("warning"), "the warning")
        assert Journal(folder).read() is None

    stage.train(Recipe(epochs=1), Cue(fill, step=2, rank=0), kill(step=4, rank=1))
    stage.assert_matches_plain_pytorch()
    assert stage.said("warning").count("disk is full") == 1
