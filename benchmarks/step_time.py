"""Measures a step with no faults against plain DDP or HSDP, and `bitwise=True` against the usual step.

The two take short turns, so that drift affects both alike. Both run as under torchrun. So the all-reduces that end
each step are measured, and an agent's heartbeats are not.
"""

import dataclasses
import functools
import os
import statistics
import time
from collections.abc import Iterator

import torch.distributed as dist

from benchmarks.jobs import ddp, elastic, hsdp
from benchmarks.jobs.workload import NODES, Workload
from benchmarks.ranks import meet, run_together
from benchmarks.systems.base import free_port

_TURNS_AN_EVENT, _STEPS_A_TURN = 4, 5


def measure(work: Workload, events: int) -> Iterator[tuple[str, str, float]]:
    # On a few cores, the full model's all-reduce alone takes more than 50 ms.
    short = dataclasses.replace(work, width=100, sleep=0.045 * NODES / work.micro_batches)
    for name, each in (("50 ms", short), ("300 ms", work)):
        for system, seconds, _ in _compare(each, events, ("ours", "ddp")):
            yield f"step, {name}", system, seconds


def measure_groups(work: Workload, events: int) -> Iterator[tuple[str, str, float]]:
    for system, seconds, _ in _compare(work, events, ("ours", "hsdp")):
        yield "step, groups", system, seconds


def measure_bitwise(work: Workload, events: int) -> Iterator[tuple[str, str, float]]:
    for system, seconds, processor_seconds in _compare(work, events, ("ours", "ours-bitwise")):
        yield "step, bitwise", system, seconds
        yield "processor time, bitwise", system, processor_seconds


def _compare(work: Workload, events: int, systems: tuple[str, str]) -> Iterator[tuple[str, float, float]]:
    """Yields each event's mean step time, and the processor time that a step took on all ranks together."""
    ports, size = {system: free_port() for system in systems}, work.nodes * work.workers_a_node
    ranks = [(system, rank) for system in systems for rank in range(size)]
    found = run_together([functools.partial(_rank, work, events, systems, *rank, ports[rank[0]]) for rank in ranks])
    for system, by_rank in zip(systems, (found[:size], found[size:]), strict=True):
        for event in zip(*by_rank, strict=True):
            yield system, event[0][0], sum(processor_seconds for _, processor_seconds in event)


def _rank(
    work: Workload, events: int, systems: tuple[str, str], system: str, rank: int, port: int
) -> list[tuple[float, float]]:
    """Returns the mean times of each event. Unlike a median, a mean includes work that is done only now and then."""
    size = work.nodes * work.workers_a_node
    os.environ.update(RANK=str(rank), LOCAL_RANK="0", WORLD_SIZE=str(size), TORCHELASTIC_RUN_ID="bench")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    steps: Iterator[object]
    if system.startswith("ours"):
        steps = elastic.steps(work, bitwise=system == "ours-bitwise")
    else:
        dist.init_process_group("gloo")
        steps = ddp.steps(work, *work.build()) if system == "ddp" else hsdp.steps(work)
    _take_turn(steps)  # The first steps make the optimizer's state and DDP's buckets.
    means = []
    for _ in range(events):
        turns = []
        for turn in systems * _TURNS_AN_EVENT:
            meet()
            if turn == system:
                turns.append(_take_turn(steps))
        means.append((statistics.mean(each[0] for each in turns), statistics.mean(each[1] for each in turns)))
    meet()
    return means


def _take_turn(steps: Iterator[object]) -> tuple[float, float]:
    """Returns the mean time and the mean processor time of a few steps."""
    next(steps)  # An untimed step synchronizes the ranks.
    began, used = time.perf_counter(), time.process_time()
    for _ in range(_STEPS_A_TURN):
        next(steps)
    return (time.perf_counter() - began) / _STEPS_A_TURN, (time.process_time() - used) / _STEPS_A_TURN
