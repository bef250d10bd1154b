"""Random schedules against the real state machine. `World.run` checks the invariants, and tells a failure's story.

Every run tries the same few, unless SCHEDULES and SEED ask for others, as `make soak` does.
"""

import gc
import math
import os

import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

from tests.simulation.schedules import DRIVER_KINDS, GENTLE_KINDS, KINDS, Fault, Schedule, schedules
from tests.simulation.world import World

SHARES = {"plain": 0.1, "synced": 0.2, "adapted": 0.2, "elastic": 0.35}
_SOAK, _SEED = int(os.environ.get("SCHEDULES", "0")), os.environ.get("SEED", "0")


@pytest.fixture
def check(request):
    def check(strategy, share):
        sizes = []

        @seed(f"{_SEED} {request.node.name}")
        @settings(
            max_examples=max(3, math.ceil(share * (_SOAK or 100))),
            phases=(Phase.generate, Phase.shrink),
            database=None,
            deadline=None,
            suppress_health_check=list(HealthCheck),
        )
        @given(strategy)
        def run(schedule):
            sizes.append(World(schedule).run().invariants.largest_size)

        print(f"SEED={_SEED}")
        run()
        print(f"{len(sizes)} schedules passed. {sizes.count(max(sizes))} reached a world size of {max(sizes)}.")

    gc.freeze()  # Or each collection would walk all of torch.
    yield check
    gc.unfreeze()


@pytest.mark.parametrize(("script", "share"), SHARES.items())
def test_any_faults(check, script, share):
    check(schedules(script), share)


def test_long_notices_cost_no_step(check):
    check(schedules("elastic", kinds=GENTLE_KINDS), 0.05)


def test_replicas_that_drift_are_repaired_through_losses_and_joins(check):
    check(schedules("elastic", kinds=("drift", "drift", "kill", "kill_script", "silence", "join"), steps=(15,)), 0.08)


def test_a_drifted_replica_is_repaired():
    drift = Fault(kind="drift", after=0, cue="Entered", target=0, seconds=0.2)
    assert World(Schedule("elastic", seed=0, nodes=3, per_node=1, steps=15, faults=(drift,))).run().invariants.repairs


@pytest.mark.parametrize("kinds", [KINDS, GENTLE_KINDS], ids=["any faults", "long notices"])
def test_sharded_scripts(check, kinds):
    check(schedules("elastic", kinds=kinds, sharded=True), 0.06)


@pytest.mark.parametrize(("kinds", "share"), [(KINDS, 0.12), (GENTLE_KINDS, 0.04)], ids=["any faults", "long notices"])
def test_shard_groups(check, kinds, share):
    """Where the script names no size, the driver gives each node a group if it can."""
    shape = {"nodes": (2, 3, 4, 6), "per_node": (1, 2, 2, 3), "steps": (6, 15)}
    check(schedules("elastic", **shape, kinds=kinds, sharded=True, group_size=(2, 2, 3, 1, 0)), share)


@pytest.mark.parametrize(
    ("kinds", "share"), [(KINDS, 0.2), (GENTLE_KINDS, 0.05), (DRIVER_KINDS, 0.03)], ids=["any", "notices", "driver"]
)
def test_frameworks_that_recover_in_place(check, kinds, share):
    check(schedules("framework", kinds=kinds), share)


def test_a_framework_that_is_scaled_during_its_set_up_trains_at_an_allowed_size():
    scale = Fault(kind="scale", after=0.02, cue=None, target=0, seconds=30)
    schedule = Schedule("framework", seed=18, nodes=2, per_node=1, steps=6, faults=(scale,))
    assert World(schedule).run().state.outcome[0] == "succeeded"


def test_acting_only_at_ticks_as_in_a_large_job(check, monkeypatch):
    monkeypatch.setattr("elastic_agent.control.state.LARGE_JOB", 0)
    replicated = st.one_of(schedules("elastic", kinds=kinds) for kinds in (KINDS, GENTLE_KINDS, DRIVER_KINDS))
    check(replicated | schedules("elastic", sharded=True) | schedules("synced"), 0.1)


def test_killing_or_stalling_the_driver_costs_nothing(check):
    scripts = [schedules(script, kinds=DRIVER_KINDS) for script in SHARES]
    check(st.one_of(*scripts, schedules("elastic", kinds=DRIVER_KINDS, sharded=True)), 0.1)


def test_a_sharded_job_takes_in_the_workers_that_a_dying_driver_started_late():
    fault = Fault(kind="kill_driver_twice", after=0, cue=None, target=0, seconds=0.2)
    schedule = Schedule("elastic", seed=9, nodes=6, per_node=1, steps=2, faults=(fault,), sharded=True)
    assert World(schedule).run().invariants.largest_size == 6


def test_a_dropped_worker_wakes_to_find_its_version_pruned():
    scale = Fault(kind="scale", after=0, cue="Launch", target=0, seconds=0.2)
    silence = Fault(kind="silence", after=1, cue="Launch", target=0, seconds=30)
    schedule = Schedule("synced", seed=517830868, nodes=3, per_node=1, steps=6, faults=(scale, silence))
    assert World(schedule).run().state.outcome[0] == "succeeded"


def test_a_job_whose_last_node_is_avoided_ends_on_its_replacement():
    faults = [
        Fault(kind, after=after, cue=cue, target=target, seconds=0.2)
        for kind, after, cue, target in [
            ("kill_script", 0, "Launch", 0),
            ("silence", 0, None, 1),
            ("sigterm", 0, None, 1),
            ("kill_script", 0, "Depart", 0),
            ("kill_script", 3, None, 0),
            ("kill", 0, None, 1),
            ("kill", 0, None, 1),
        ]
    ]
    schedule = Schedule("elastic", seed=336, nodes=4, per_node=1, steps=2, faults=tuple(faults), sharded=True)
    state = World(schedule).run().state
    assert (list(state.excluded_until), state.outcome[0]) == (["node-0"], "succeeded")


@pytest.mark.parametrize(("nodes", "share"), [(3, 0.002), (8, 0.0005), (32, 0.0003)] if _SOAK else [(3, 0)])
def test_many_workers(check, nodes, share):
    """A schedule with 256 takes seconds, so those are left to the soak."""
    check(st.one_of(schedules(script, [nodes], per_node=[8], steps=(2, 4)) for script in SHARES), share)
