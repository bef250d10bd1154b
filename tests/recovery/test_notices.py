"""Warned losses cost no step."""

import os
import signal
import threading
import time

import pytest

from autoscaler.demand import Grant
from autoscaler.notices import Notice
from tests.jobs.recipe import Recipe
from tests.rig.story import Cue, wait_for


def train_until(stage, over, *cues, **options):
    """The job goes on at a gentle pace until the story is over, however long that takes."""

    def pace(stage, visit):
        time.sleep(0.1)
        return "stop" if over(stage.trace) else None

    pacing = Cue(pace, at="after", rank=0, times=float("inf"))
    stage.train(Recipe(epochs=100, micro_batch=4), pacing, *cues, **options)


def trained_on(node):
    return lambda trace: len(trace.of(node)) >= 2


def went_through(*world_sizes):
    return lambda trace: trace.world_sizes() == list(world_sizes)


def assert_no_step_redone(stage):
    stage.assert_matches_plain_pytorch(stage.result.step)
    stage.trace.assert_replicas_agree()
    rows = stage.trace.rows()
    assert len({(row["step"], row["rank"]) for row in rows}) == len(rows)


def replace_once_waiting(stage, *nodes):
    def wait():
        wait_for(lambda: stage.status().state == "waiting", "the job to wait")
        stage.add(*nodes)

    threading.Thread(target=wait, daemon=True).start()


def test_a_warned_worker_trains_until_its_replacement_takes_over_in_one_regroup(stage):
    def warn(stage, visit):
        stage.warn("b", seconds=120)
        wait_for(lambda: stage.demand.draining == {"b"}, "a replacement to be requested")

    cues = Cue(warn, step=3, node="a"), Cue(lambda stage, visit: stage.add("c"), step=6, node="a")
    train_until(stage, trained_on("c"), *cues, nodes="ab", min_workers=2, max_workers=2)
    assert_no_step_redone(stage)
    assert stage.trace.of("b")[-1]["step"] + 1 == stage.trace.of("c")[0]["step"] > 6
    assert (stage.trace.world_sizes(), stage.result.generation) == ([2], 2)
    assert {row["attempt"] for row in stage.trace.rows()} == {0}


def test_with_no_replacement_it_leaves_at_a_boundary_and_its_node_gets_no_new_worker(stage):
    train_until(
        stage, went_through(3, 2), Cue(lambda stage, visit: stage.warn("b", seconds=6), at="after", step=5, node="b")
    )
    assert_no_step_redone(stage)
    assert stage.trace.world_sizes() == [3, 2]
    assert {row["attempt"] for row in stage.trace.rows()} == {0}
    assert "ahead of its preemption" in stage.said("loss")
    assert len({row["pid"] for row in stage.trace.rows("read")}) == 3


@pytest.mark.parametrize("warned", ["ab", "b"], ids=["all are warned", "too few will be left"])
def test_a_checkpoint_comes_first(s3_stage, warned):
    def warn(stage, visit):
        stage.warn(*warned, seconds=10)
        replace_once_waiting(stage, "c", "d")

    train_until(
        s3_stage,
        lambda trace: trace.of("c") or trace.of("d"),
        Cue(warn, step=4, node="a"),
        nodes="ab",
        min_workers=2,
        max_workers=2,
    )
    assert_no_step_redone(s3_stage)
    assert f"Saved a checkpoint at step {s3_stage.trace.of('b')[-1]['step'] + 1}." in s3_stage.said("checkpoint")


@pytest.mark.parametrize("most", [1, 2])
def test_a_lone_warned_worker_hands_over_to_its_replacement(stage, most):
    def warn(stage, visit):
        stage.warn("a", seconds=120)
        stage.add("b")

    train_until(stage, trained_on("b"), Cue(warn, step=3), nodes="a", max_workers=most)
    assert_no_step_redone(stage)
    assert stage.trace.of("b")
    assert max(stage.trace.world_sizes()) <= most


def test_a_second_node_is_warned_during_a_slow_save(proxy, s3_stage):
    def slow(method, path):
        if ".distcp" in path and "final" not in path:
            if not s3_stage.notices["a"].deadline:
                s3_stage.warn("a", seconds=14)
            time.sleep(4)

    def warn(stage, visit):
        stage.warn("b", seconds=10)
        replace_once_waiting(stage, "c", "d")

    proxy.rule = slow
    train_until(
        s3_stage, trained_on("c"), Cue(warn, at="after", step=4, node="b"), nodes="ab", min_workers=2, max_workers=2
    )
    assert_no_step_redone(s3_stage)


@pytest.mark.parametrize("warned", ["b", "ab"])
def test_a_notice_too_short_for_the_save(proxy, s3_stage, warned):
    def warn(stage, visit):
        stage.warn(*warned, seconds=2)
        replace_once_waiting(stage, "c", "d")

    proxy.rule = lambda method, path: time.sleep(4) if ".distcp" in path and "final" not in path else None
    train_until(
        s3_stage,
        lambda trace: any(row["step"] > trace.of("b")[-1]["step"] for row in trace.of("c") + trace.of("d")),
        Cue(warn, step=4, node="a"),
        nodes="ab",
        min_workers=2,
        max_workers=2,
    )
    s3_stage.assert_matches_plain_pytorch(s3_stage.result.step)
    if warned == "b":
        s3_stage.trace.assert_undisturbed("a", s3_stage.result.step)


@pytest.mark.parametrize(("warned", "fewest"), [("b", 1), ("b", 2), ("ab", 1)])
def test_a_notice_does_not_wait_for_an_evaluation(stage, warned, fewest):
    def warn_and_hang(stage, visit):
        stage.warn(*warned, seconds=6)
        if 2 - len(warned) < fewest:
            replace_once_waiting(stage, "c")
        time.sleep(30)

    stage.train(
        Recipe(evaluate_every=6), Cue(warn_and_hang, at="evaluating", step=11, node="b"), nodes="ab", min_workers=fewest
    )
    assert_no_step_redone(stage)
    assert "Lost" not in stage.said("loss")


def test_a_rebalance_brings_a_checkpoint_and_a_standby_but_no_exit(stage):
    def recommend(stage, visit):
        stage.notices["b"] = Notice(rebalance=True, blind="HTTP 500")
        stage.add("c")
        wait_for(lambda: "ready" in [worker.state for worker in stage.status().workers], "the standby")
        at_risk = [(worker.node, worker.watcher_blind) for worker in stage.status().workers if worker.at_risk]
        assert at_risk == [("b", "HTTP 500")]
        wait_for(lambda: stage.demand.draining == {"b"}, "a replacement to be requested")

    stage.train(Recipe(), Cue(recommend, step=3, node="a"), nodes="ab", max_workers=2)
    stage.trace.assert_undisturbed("b", Recipe().steps)
    assert "Saved a checkpoint" in stage.said("checkpoint")


def test_sigterm_to_a_script_is_a_notice(stage):
    def terminate(stage, visit):
        os.kill(visit.pid, signal.SIGTERM)
        stage.add("c")

    train_until(stage, trained_on("c"), Cue(terminate, step=3, node="b"), nodes="ab", max_workers=2)
    assert_no_step_redone(stage)
    assert "says SIGTERM" in stage.said("notice")
    assert stage.trace.of("c")


def test_scaling_down_and_up_redoes_nothing(stage):
    def grow(stage, visit):
        if stage.trace.world_sizes() == [3, 1] and stage.status().max_workers == 1:
            stage.scale(2, 2)

    train_until(
        stage,
        went_through(3, 1, 2),
        Cue(lambda stage, visit: stage.scale(1, 1), step=3, rank=0),
        Cue(grow, at="before", rank=0, times=float("inf")),
    )
    assert_no_step_redone(stage)
    assert stage.trace.world_sizes() == [3, 1, 2]


def test_an_on_demand_node_holds_only_the_minimum_and_is_given_back(stage):
    stage.grant = Grant(on_demand_nodes=frozenset("ab"), may_use_on_demand=True)
    train_until(stage, went_through(1, 2, 1), Cue(lambda stage, visit: stage.add("spot"), step=3), nodes="ab")
    assert_no_step_redone(stage)
    assert stage.trace.world_sizes() == [1, 2, 1]
    assert (stage.trace.of("b"), stage.trace.rows()[-1]["node"]) == ([], "spot")


def test_a_job_whose_share_is_taken_saves_and_waits(stage):
    def crowd(stage, visit):
        def make_room():
            wait_for(lambda: "Other jobs" in (stage.status().reason or ""), "the job to wait")
            stage.grant = Grant(share=1)

        stage.grant = Grant(share=0)
        threading.Thread(target=make_room, daemon=True).start()

    train_until(stage, went_through(2, 1), Cue(crowd, step=3, rank=0), nodes="ab")
    assert_no_step_redone(stage)
    assert stage.trace.world_sizes() == [2, 1]
