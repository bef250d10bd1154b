"""What chaos and replays do to the local cloud. Sleeping processes stand in for nodes."""

import itertools
import json
import subprocess
import time

import pytest

from autoscaler import subreaper
from autoscaler.local_provider import LocalCloud
from autoscaler.trace import Trace
from elastic_agent.client.chaos import FaultInjector
from elastic_agent.protocol.status import JobStatus
from tests.rig.story import wait_for


@pytest.fixture
def cloud(tmp_path):
    processes = [subprocess.Popen(subreaper.wrapped(["sleep", "600"])) for _ in range(3)]
    for number, process in enumerate(processes):
        (tmp_path / f"n{number}").mkdir()
        (tmp_path / f"n{number}/pid").write_text(str(process.pid))
    yield LocalCloud(tmp_path)
    for process in processes:
        subreaper.kill_tree(process.pid)
        process.wait()


def test_chaos_kills_warns_and_freezes_in_turn(cloud):
    injector, steps = FaultInjector(cloud), itertools.count(1)

    def status():  # Progress ends with the third fault, and so do the faults.
        step = 0 if any(node.frozen for node in cloud.nodes()) else next(steps)
        return JobStatus(name="job", state="running", step=step, total_steps=1000)

    with injector.running([lambda: injector.chaos(0.01, status)]):
        wait_for(lambda: any(node.frozen for node in cloud.nodes()), "the third fault")
    assert sorted((node.warned, node.frozen) for node in cloud.nodes()) == [(False, True), (True, False)]


def test_nodes_beyond_the_trace_are_warned_then_taken_and_not_replaced(cloud, tmp_path):
    injector = FaultInjector(cloud)
    with injector.running([lambda: injector.replay(Trace(gap=300, nodes=(3, *[1] * 1000)), speed=200)]):
        wait_for(lambda: len(cloud.nodes()) == 1, "two nodes to be taken")
        deadlines = [json.loads(notice.read_text())["deadline"] for notice in tmp_path.glob("n*/notice.json")]
        assert len(deadlines) == 2
        assert max(deadlines) <= time.time()
        assert not cloud.has_capacity()
    assert [node.warned for node in cloud.nodes()] == [False]
