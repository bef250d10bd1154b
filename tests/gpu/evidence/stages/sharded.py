"""Measures what a kill and a join cost two shard groups of two. The part's name is the size of the job's state."""

from tests.gpu.evidence.part import record
from tests.gpu.evidence.resizes import tell
from tests.gpu.evidence.stages.events import EventCosts, size_of


def run(part, folder):
    tell(_story, folder, size_of(part)[1], nodes="abcd", group_size=2)


def _story(stage):
    costs = EventCosts(stage, steady=5)
    yield from costs.reach(4)
    record(event="start", ranks=4, step_s=costs.usual[4])
    groups = {row["node"]: row["rank"] // 2 for row in stage.trace.rows() if row["world_size"] == 4}
    other = next(node for node, group in groups.items() if group != groups["a"])
    yield from costs.measure("kill", lambda: stage.kill(other), 2)
    yield from costs.measure("join", lambda: stage.add("e"), 4)
    record(**stage.trace.of("a")[-1]["usage"])
