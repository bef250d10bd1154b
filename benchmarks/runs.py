"""Which runs a choice of parts and systems needs, and about how long each takes."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from benchmarks import checkpoints, driver_scale, events, spot, step_time
from benchmarks.jobs.workload import Workload
from benchmarks.systems.base import Figures, Setting, System
from benchmarks.systems.ours import Ours, OursUnchanged, OursWithLightning, OursWithShortTimeout, OursWithTrainer
from benchmarks.systems.ray_train import RayTrain, RayTrainWithTorchft
from benchmarks.systems.torchft import Torchft, TorchftByDefault
from benchmarks.systems.torchrun import Torchrun, TorchrunWithLightning, TorchrunWithTrainer
from benchmarks.windows import BOOT, NOTICE, Window

LOSSES = ("killed", "warned", "silent")
# Each has 1 GB of state. Its part's name gives the workload, and the label of its measures.
LARGE = {
    "large": (Workload(width=2900, micro_batches=3, sleep=0.5), ", 1 GB"),
    "frozen": (Workload(width=912, frozen_layers=270, micro_batches=3, sleep=0.5), ", 1 GB frozen"),
}
PARTS = (*LOSSES, *LARGE, "groups", "kills", "trace", "step", "groups-step", "bitwise", "pause", "rates", "driver")
_NEVER = 1e6
Measured = Iterator[tuple[str, str, float]]  # Measure, system and value.


@dataclass(frozen=True)
class Entrant:
    """A system to measure, with about how many seconds it takes on two cores to start, to add a node and to recover."""

    system: type[System]
    starts: float
    joins: float
    recovers: float
    parts: tuple[str, ...] = (*LOSSES, "kills", "trace")


ENTRANTS = {
    "ours": Entrant(Ours, 20, 11, 0.5, PARTS),
    "torchft": Entrant(Torchft, 2, 5, 1.5, PARTS),
    "ray-train-torchft": Entrant(RayTrainWithTorchft, 30, 16, 1.5, ("killed", "silent")),
    "ours-1s": Entrant(OursWithShortTimeout, 20, 11, 1, ("silent",)),
    "torchft-default": Entrant(TorchftByDefault, 2, 5, 60, ("silent",)),
    "ours-unchanged": Entrant(OursUnchanged, 20, 14, 2, ("killed", "kills", "trace")),
    "torchrun": Entrant(Torchrun, 1, 13, 8),
    "ray-train": Entrant(RayTrain, 20, 25, 30),
    "ours-trainer": Entrant(OursWithTrainer, 20, 19, 0.5, ("killed", "kills")),
    "torchrun-trainer": Entrant(TorchrunWithTrainer, 1, 25, 18, ("killed", "kills")),
    "ours-lightning": Entrant(OursWithLightning, 20, 17, 0.5, ("killed", "kills")),
    "torchrun-lightning": Entrant(TorchrunWithLightning, 1, 22, 15, ("killed", "kills")),
}


@dataclass(frozen=True)
class Run:
    name: str
    seconds: float
    measure: Callable[[Setting], Measured]
    needs_peers: bool = False


def choose(
    parts: Sequence[str], systems: Sequence[str], count: int, work: Workload, windows: Sequence[Window]
) -> Iterator[Run]:
    """The systems take each part one after another, so that the machine drifts little between those compared."""

    def taking(*some: str) -> list[str]:
        return [name for name in ENTRANTS if name in systems and {*some} & {*parts} & {*ENTRANTS[name].parts}]

    for name in taking(*LOSSES):
        losses = [loss for loss in LOSSES if name in taking(loss)]
        yield _events(name, "-".join(losses), [kind for loss in losses for kind in (loss, "joins")] * count, work)
    for part, (large, label) in LARGE.items():
        for name in taking(part):
            yield _events(name, part, (["joins", "killed"] * count)[:-1], large, label)
    sharded = dataclasses.replace(work, group_size=2, micro_batches=4)
    for name in taking("groups"):
        yield _events(name, "groups", (["killed", "joins"] * count)[:-1], sharded, ", groups")
    for name in taking("kills"):
        entrant = ENTRANTS[name]
        minute = min(BOOT, entrant.joins + _until_skipped(entrant, work))
        seconds = 1.2 * entrant.joins + entrant.system.calm + count * minute
        yield _run(name, "kills", seconds, functools.partial(spot.kills, count=count), work)
    for window in windows:
        for name in taking("trace"):
            seconds = _replay_seconds(ENTRANTS[name], work, window)
            yield _run(name, window.name, seconds, functools.partial(spot.replay, window=window), work)
    alone = [
        Run("step", 40 + 18 * count, lambda setting: step_time.measure(work, count)),
        Run("groups-step", 30 + 22 * count, lambda setting: step_time.measure_groups(sharded, count)),
        Run("bitwise", 20 + 14 * count, lambda setting: step_time.measure_bitwise(work, count)),
        Run("pause", 60 * count, lambda setting: checkpoints.pauses(work, count, setting.scratch)),
        Run("rates", 25 + 12 * count, lambda setting: checkpoints.rates(work, count, setting.scratch)),
        Run("driver", 30 + 15 * count, lambda _: _drive(count)),
    ]
    yield from (run for run in alone if "ours" in taking(run.name))


def _events(name: str, part: str, kinds: Sequence[str], work: Workload, label: str = "") -> Run:
    entrant = ENTRANTS[name]
    if entrant.system.in_place:
        # An event costs such a job no finished step, so periodic checkpoints would only add noise to its span.
        work = dataclasses.replace(work, checkpoint_every=_NEVER)
    gigabytes = work.state_bytes / 1e9
    step = work.sleep * work.micro_batches / 2 + 1.5 * gigabytes
    settles = max(entrant.system.calm, 2 * step) + max(events.STEADY_SECONDS, 4 * step) + 1.5 * step
    joins = entrant.joins + 8 * gigabytes
    more = {"joins": joins, "killed": entrant.recovers, "warned": NOTICE, "silent": entrant.recovers + 2 + settles}
    seconds = 1.6 * joins + settles + sum(more[kind] + settles for kind in kinds)
    return _run(name, part, seconds, functools.partial(events.measure, kinds=kinds, label=label), work)


def _until_skipped(entrant: Entrant, work: Workload) -> float:
    return entrant.system.calm + spot.STEADY_PERIODS * work.checkpoint_every + 1


def _replay_seconds(entrant: Entrant, work: Workload, window: Window) -> float:
    seconds, nodes = 0.0, 0
    for change, until in zip(window.changes, window.ends, strict=True):
        nodes += {"add": 1, "warn": 0, "kill": -1}[change.verb]
        busy = (entrant.joins if change.verb == "add" else entrant.recovers) + _until_skipped(entrant, work)
        seconds += min(until - change.at, busy if nodes else entrant.system.sees_a_loss)
    return seconds + (0 if nodes else entrant.joins)


def _run(name: str, part: str, seconds: float, scenario: Callable[[System], Figures], work: Workload) -> Run:
    entrant = ENTRANTS[name]

    def measure(setting: Setting) -> Measured:
        with contextlib.closing(entrant.system(work, setting)) as system:
            system.start()
            yield from ((measure, name, value) for measure, value in scenario(system))

    return Run(f"{name}-{part}", entrant.starts + seconds, measure, issubclass(entrant.system, Torchft | RayTrain))


def _drive(losses: int) -> Measured:
    for name, values in driver_scale.measure(losses=losses).items():
        yield from ((f"driver {name.replace('_', ' ')}", "ours", value) for value in values)
