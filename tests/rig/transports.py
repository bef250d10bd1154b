"""Runs jobs through tests/jobs/transports.py, which sends their collectives over NCCL or a stand-in for it."""

import os

from tests.rig.story import JOBS, arguments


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
