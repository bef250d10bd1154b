"""Random schedules against the real state machine. `World.run` checks the invariants, and tells a failure's story.

Every run tries the same few, unless SCHEDULES asks for that many new ones, as `make soak` does.
"""

import math
import os

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.simulation.schedules import schedules
from tests.simulation.world import World

SHARES = {"plain": 0.1, "synced": 0.25, "adapted": 0.2, "elastic": 0.35}
_SOAK = int(os.environ.get("SCHEDULES", "0"))


def check(strategy, share):
    @settings(
        max_examples=max(3, math.ceil(share * (_SOAK or 70))),
        derandomize=not _SOAK,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(strategy)
    def run(schedule):
        World(schedule).run()

    run()


@pytest.mark.parametrize(("script", "share"), SHARES.items())
def test_any_faults(script, share):
    check(schedules(script), share)


def test_long_notices_cost_no_step():
    check(schedules("elastic", gentle=True), 0.1)


def test_many_workers():
    """A schedule with 256 takes seconds, so those are left to the soak."""
    nodes = (3, 8, 32) if _SOAK else (3,)
    check(st.one_of(schedules(script, nodes, per_node=(4, 8), steps=(2, 4)) for script in SHARES), 0.001)
