"""Measures a step with no faults against plain DDP. The two take short turns, so that drift affects both alike.

Both run as under torchrun. So the all-reduces that end each step are measured, and an agent's heartbeats are not.
"""

import dataclasses
import functools
import os
import statistics
import time
from collections.abc import Iterator

import torch.distributed as dist

from benchmarks.jobs import ddp, elastic
from benchmarks.jobs.workload import Workload
from benchmarks.ranks import meet, run_together
from benchmarks.scenarios import NODES
from benchmarks.systems.base import free_port

SYSTEMS = ("ours", "ddp")
_TURNS_AN_EVENT, _STEPS_A_TURN = 4, 5


def measure(work: Workload, events: int) -> Iterator[tuple[str, str, float]]:
    # On a few cores, the full model's all-reduce alone takes more than 50 ms.
    short = dataclasses.replace(work, width=100, sleep=0.045 * NODES / work.micro_batches)
    for name, each in (("50 ms", short), ("300 ms", work)):
        ports = {system: free_port() for system in SYSTEMS}
        ranks = [(system, rank) for rank in range(NODES) for system in SYSTEMS]
        found = run_together([functools.partial(_rank, each, events, *rank, ports[rank[0]]) for rank in ranks])
        for system, means in zip(SYSTEMS, found, strict=False):
            yield from ((f"step, {name}", system, mean) for mean in means)


def _rank(work: Workload, events: int, system: str, rank: int, port: int) -> list[float]:
    """Returns the mean step time of each event. Unlike a median, it includes work that is done only now and then."""
    os.environ.update(RANK=str(rank), LOCAL_RANK="0", WORLD_SIZE=str(NODES), TORCHELASTIC_RUN_ID="bench")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    if system == "ddp":
        dist.init_process_group("gloo")
    steps = elastic.steps(work) if system == "ours" else ddp.steps(work, *work.build())
    _take_turn(steps)  # The first steps make the optimizer's state and DDP's buckets.
    means = []
    for _ in range(events):
        times = []
        for turn in SYSTEMS * _TURNS_AN_EVENT:
            meet()
            if turn == system:
                times += _take_turn(steps)
        means.append(statistics.mean(times))
    meet()
    return means


def _take_turn(steps: Iterator[object]) -> list[float]:
    next(steps)  # An untimed step synchronizes the ranks.
    times = []
    for _ in range(_STEPS_A_TURN):
        began = time.perf_counter()
        next(steps)
        times.append(time.perf_counter() - began)
    return times
