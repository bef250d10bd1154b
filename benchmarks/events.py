"""Puts a job through one event at a time, with steady steps between, and yields what each event cost."""

import random
import time
from collections.abc import Sequence
from typing import NamedTuple

from benchmarks import history
from benchmarks.history import Life, Steady
from benchmarks.systems.base import Figures, System
from benchmarks.windows import NOTICE

STEADY_SECONDS = 6.0
# Steps this much slower than the last steady ones are still the event's, until they have lasted this many seconds.
_STILL_SLOW, _PATIENCE = 1.1, 10.0


class _Event(NamedTuple):
    kind: str
    began: float
    ended: float
    survivor: Life
    newcomer: Life | None


def measure(system: System, kinds: Sequence[str], label: str = "") -> Figures:
    """`kinds` has a loss of one of the workload's nodes and "joins" in turns. `label` ends each measure's name."""
    chance = random.Random(0)
    for _ in range(system.work.nodes - (kinds[0] == "joins")):
        system.add()
    steadies = [settle(system)]
    waiting: _Event | None = None
    for kind in kinds:
        time.sleep(chance.random() * steadies[-1].step)  # An event may come at any point of a step.
        began, newcomer = time.time(), None
        if kind == "joins":
            newcomer = system.lives[node := system.add()]
        else:
            _lose(system, node := chance.choice(system.present), kind)
        steadies.append(settle(system, steadies))
        # The previous event can be judged only now, with steady steps after it at both of its world sizes.
        if waiting:
            yield from _judge(system, waiting, steadies, label)
        waiting = _Event(kind, began, steadies[-1].began, system.lives[system.present[0]], newcomer)
        if kind == "silent":
            system.kill(node)
            steadies.append(settle(system, steadies))
    if waiting:
        yield from _judge(system, waiting, steadies, label)


def settle(system: System, earlier: Sequence[Steady] = (), seconds: float = STEADY_SECONDS) -> Steady:
    """Waits until all present nodes have trained steadily for `seconds`, and returns those steps."""
    since, size, survivor = time.time(), len(system.present), system.lives[system.present[0]]
    usual = [steady.step for steady in earlier if steady.world_size == size]

    def look() -> Steady | None:
        steady = history.find_steady(survivor, size, since, system.calm, seconds)
        if steady and usual and steady.step > _STILL_SLOW * usual[-1]:
            return history.find_steady(survivor, size, since, system.calm + _PATIENCE, seconds)
        return steady

    return system.wait_for(look, f"steps on {size} nodes")


def _lose(system: System, node: int, kind: str) -> None:
    if kind == "warned":
        system.warn(node, NOTICE)
        time.sleep(NOTICE)
    (system.freeze if kind == "silent" else system.kill)(node)


def _judge(system: System, event: _Event, steadies: Sequence[Steady], label: str) -> Figures:
    cost, name = history.cost(event.survivor, event.began, event.ended, steadies), event.kind + label
    yield f"cost, {name}", cost.seconds
    yield f"noise, {name}", cost.noise
    yield f"redone, {name}", cost.redone
    after = next(steady for steady in steadies if steady.began == event.ended)
    yield f"steady step, {after.world_size} nodes{label}", after.step
    yield f"median step, {after.world_size} nodes{label}", history.median_step(event.survivor, after)
    if newcomer := event.newcomer:
        yield f"first step{label}", newcomer.steps[0].ended - newcomer.started
        if system.in_place:  # Elsewhere a newcomer builds its model only after the others have stopped for it.
            once_ready = history.cost(event.survivor, newcomer.ready, event.ended, steadies)
            yield f"cost, {name}, once ready", once_ready.seconds
            yield f"noise, {name}, once ready", once_ready.noise
            yield f"newcomer's memory{label}", newcomer.passing_memory
