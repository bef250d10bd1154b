"""Which runs a choice of parts and systems needs, and about how long each takes."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from benchmarks import checkpoints, driver_scale, scenarios, step_time
from benchmarks.systems.base import Setting, System
from benchmarks.systems.ours import Ours, OursUnchanged, OursWithShortTimeout
from benchmarks.systems.ray_train import RayTrain
from benchmarks.systems.torchft import Torchft, TorchftByDefault
from benchmarks.systems.torchrun import Torchrun
from benchmarks.windows import NOTICE, Window

FAULTS = ("killed", "warned", "silent")
PARTS = (*FAULTS, "trace", "step", "bitwise", "pause", "rates", "driver")
Figures = Iterator[tuple[str, str, float]]  # Measure, system and value.


@dataclass(frozen=True)
class Entrant:
    """A system to measure. `cycle` is about how many seconds it takes, on two cores, to lose and replace a node."""

    system: type[System]
    cycle: float
    parts: tuple[str, ...] = (*FAULTS, "trace")

    @property
    def is_peer(self) -> bool:
        return not issubclass(self.system, Ours)


ENTRANTS = {
    "ours": Entrant(Ours, 30),
    "ours-1s": Entrant(OursWithShortTimeout, 30, ("silent",)),
    "ours-unchanged": Entrant(OursUnchanged, 50, ("killed", "trace")),
    "torchft": Entrant(Torchft, 20),
    "torchft-default": Entrant(TorchftByDefault, 80, ("silent",)),
    "torchrun": Entrant(Torchrun, 45),
    "ray-train": Entrant(RayTrain, 90),
}


@dataclass(frozen=True)
class Run:
    name: str
    seconds: float
    measure: Callable[[Setting], Figures]
    needs_peers: bool = False


def choose(
    parts: Sequence[str], systems: Sequence[str], events: int, kill_every: float, windows: Sequence[Window]
) -> Iterator[Run]:
    entrants = {name: entrant for name, entrant in ENTRANTS.items() if name in systems}
    for name, entrant in entrants.items():
        if kinds := [kind for kind in FAULTS if kind in parts and kind in entrant.parts]:
            cycles = {
                "killed": max(kill_every, entrant.cycle),
                "warned": NOTICE + entrant.cycle,
                "silent": entrant.cycle,
            }
            scenario = functools.partial(scenarios.faults, kinds=kinds, events=events, kill_every=kill_every)
            seconds = 40 + events * sum(cycles[kind] for kind in kinds)
            measure = functools.partial(_put_through, name, scenario)
            yield Run("-".join([name, *kinds]), seconds, measure, entrant.is_peer)
    if "ours" in systems:
        if "step" in parts:
            yield Run("step", 40 + 18 * events, lambda setting: step_time.measure(setting.work, events))
        if "bitwise" in parts:
            yield Run("bitwise", 20 + 14 * events, lambda setting: step_time.measure_bitwise(setting.work, events))
        if "pause" in parts:
            yield Run(
                "pause", 15 + 3 * events, lambda setting: checkpoints.pauses(setting.work, events, setting.scratch)
            )
        if "rates" in parts:
            yield Run(
                "rates", 25 + 12 * events, lambda setting: checkpoints.rates(setting.work, events, setting.scratch)
            )
        if "driver" in parts:
            yield Run("driver", 30 + 15 * events, lambda _: _drive(events))
    for window in windows if "trace" in parts else ():
        for name in [name for name, entrant in entrants.items() if "trace" in entrant.parts]:
            scenario = functools.partial(scenarios.replay, window=window)
            measure = functools.partial(_put_through, name, scenario)
            yield Run(f"{name}-{window.name}", 30 + window.seconds, measure, entrants[name].is_peer)


def _put_through(name: str, scenario: Callable[[System], scenarios.Figures], setting: Setting) -> Figures:
    with contextlib.closing(ENTRANTS[name].system(setting)) as system:
        system.start()
        for measure, value in scenario(system):
            yield measure, name, value


def _drive(losses: int) -> Figures:
    for name, values in driver_scale.measure(losses=losses).items():
        yield from ((f"driver {name.replace('_', ' ')}", "ours", value) for value in values)
