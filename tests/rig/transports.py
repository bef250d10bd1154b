"""Runs jobs through tests/jobs/transports.py, which sends their collectives over NCCL or a stand-in for it."""

import os
from dataclasses import replace

from tests.jobs.recipe import Recipe
from tests.rig.story import JOBS, Cue, answer, arguments, join, wait_for


def sharing_one_gpu(node):
    """Returns a node's variables. NCCL refuses two ranks on one GPU unless it takes them for different hosts."""
    debug = os.environ.get("NCCL_DEBUG", "WARN")
    return {"NCCL_HOSTID": node, "NCCL_SOCKET_IFNAME": "lo", "NCCL_NET": "Socket", "NCCL_DEBUG": debug}


def run_over(transport, stage, script, *cues, args=(), env=None, **spec):
    """Runs a script that must succeed with --max-failures 0, so that no restart can hide a failure."""
    stage.gpu = None if transport == "cpu" else "0"
    stage.node_env = {node: sharing_one_gpu(node) | {"TRANSPORT": transport} | (env or {}) for node in "abcdef"}
    result = stage.run(JOBS / "transports.py", *cues, args=[script, *args], max_failures=0, **spec)
    assert result.state == "succeeded"
    assert "trains on the CPU" not in stage.said()
    assert stage.trace.rows("communicator"), "Nothing went through a communicator."


def train_over(transport, stage, recipe, *cues, **options):
    stage.recipe = recipe
    run_over(transport, stage, "train.py", *cues, args=arguments(recipe), **options)
    stage.assert_matches_plain_pytorch()


def train_past_bad_nodes(transport, stage):
    """Node c has no GPU that works, d fails NCCL's check, and e passes it but fails among peers. Then b wedges."""

    def add_and_wait(stage, visit):
        stage.add("c", "d")
        wait_for(lambda: {"c", "d"} <= stage.demand.draining, "the bad nodes to be excluded")

    host = stage._host
    stage._host = lambda node, *rest: replace(host(node, *rest), **({"device": "99"} if node == "c" else {}))
    cues = (
        Cue(add_and_wait, at="after", step=1, rank=0),
        answer("fail", at="checking", node="d"),
        join("e", step=2),
        answer("fail", at="creating", node="e", times=float("inf")),
        answer("wedge", at="launching", step=6, node="b"),
    )
    train_over(transport, stage, Recipe(epochs=1), *cues, nodes="ab", min_workers=2)
    stage.trace.assert_undisturbed("a", 9)
    assert stage.trace.world_sizes() == [2]
    assert {row["node"] for row in stage.trace.rows("checked")} == {"a", "b", "e"}
    assert "NCCL does not work with torch" in stage.said("warning")
    assert "NCCL failed before its first step: NCCL error: unhandled system error" in stage.said("warning")
    (restart,) = (entry.text for entry in stage.log("loss") if entry.text.startswith("Restarting"))
    assert restart.startswith("Restarting worker 2 ")
    assert "its GPU made no progress" in restart
