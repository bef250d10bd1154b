"""A replay's effect on the local cloud. Sleeping processes stand in for nodes."""

import json
import subprocess
import time

from autoscaler import keeper
from autoscaler.local_provider import LocalCloud
from autoscaler.trace import Trace
from elastic_agent.cluster.chaos import Weather
from tests.rig.story import wait_for


def test_nodes_beyond_the_trace_are_warned_then_taken_and_not_replaced(tmp_path):
    processes = [subprocess.Popen(keeper.kept(["sleep", "600"])) for _ in range(3)]
    for number, process in enumerate(processes):
        (tmp_path / f"n{number}").mkdir()
        (tmp_path / f"n{number}/pid").write_text(str(process.pid))
    weather = Weather(cloud := LocalCloud(tmp_path))

    with weather.running([lambda: weather.replay(Trace(gap=300, nodes=(3, *[1] * 1000)), speed=200)]):
        wait_for(lambda: len(cloud.nodes()) == 1, "two nodes to be taken")
        deadlines = [json.loads(notice.read_text())["deadline"] for notice in tmp_path.glob("n*/notice.json")]
        assert len(deadlines) == 2
        assert max(deadlines) <= time.time()
        assert not cloud.has_capacity()

    for node in cloud.nodes():
        assert not node.warned
        node.kill()
    assert [process.wait() for process in processes] == [-9] * 3
