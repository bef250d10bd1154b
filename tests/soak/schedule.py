"""Chooses the soak test's faults and their order from a seed. The machine's timing decides the rest."""

import random
from collections.abc import Callable
from dataclasses import dataclass

from tests.soak import disasters, faults

# Cheap faults are drawn more often. Starting a node costs about 15 s of processor time, and a script about 5.
_WEIGHTS = {
    faults.node_killed: 4,
    faults.node_silent: 4,
    faults.node_warned: 4,
    faults.node_joins: 2,
    faults.script_killed: 8,
    faults.worker_killed: 5,
    faults.driver_killed: 16,
    faults.driver_killed_twice: 4,
    faults.driver_killed_in_a_fault: 5,
    faults.fleet_killed: 12,
    faults.relay_killed: 4,
    faults.driver_stalled: 16,
    faults.machine_stalled: 5,
    faults.storage_503: 20,
    faults.storage_hangs: 16,
    faults.credentials_expired: 16,
    faults.storage_outage: 14,
    faults.disk_full: 14,
    faults.rank_hung: 2,
    faults.replica_diverged: 2,
    faults.partition: 3,
    faults.partition_one_way: 3,
    faults.partition_from_head: 4,
}
DISASTERS = [
    disasters.all_nodes_lost,
    disasters.checkpoint_corrupt,
    disasters.checkpoint_torn,
    disasters.head_lost,
    disasters.takeover,
]
KINDS = {action.__name__.replace("_", "-"): action for action in [*_WEIGHTS, *DISASTERS]}


@dataclass(frozen=True)
class Fault:
    kind: str
    action: Callable
    alone: bool  # The job settles before this fault, and the fault's own guarantees are checked.
    hasty: bool  # This fault does not wait for the job to recover from the one before.
    seed: int


def schedule(seed, count, kinds):
    """Returns `count` faults. If `count` allows, each kind comes at least once, and once alone."""
    rng = random.Random(seed)
    chosen = rng.sample(kinds, min(count, len(kinds)))
    common = [kind for kind in kinds if KINDS[kind] in _WEIGHTS] or kinds
    others = rng.choices(common, [_WEIGHTS.get(KINDS[kind], 1) for kind in common], k=count - len(chosen))
    drawn = [(kind, True) for kind in chosen] + [(kind, False) for kind in others]
    drawn.sort(key=lambda each: _place(each[0], rng))
    return [
        Fault(kind, KINDS[kind], _is_alone(KINDS[kind], first), rng.random() < 0.3, rng.getrandbits(32))
        for kind, first in drawn
    ]


def _place(kind, rng):
    """Places a fault in the run, from 0 to 1. Restarts cluster at the ends, so long-lived processes can show leaks."""
    if KINDS[kind] in DISASTERS:
        return rng.uniform(0.8, 1.1) % 1
    if kind.startswith("driver-killed"):
        return rng.uniform(0.8, 1.45) % 1
    return rng.random()


def _is_alone(action, first):
    if action is faults.driver_killed_in_a_fault:
        return False
    # With a peer lost just then, the diverged replica might win the tie.
    return first or action in DISASTERS or action is faults.replica_diverged
