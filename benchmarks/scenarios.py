"""The scenarios that add, warn and kill a system's nodes. Each yields its figures as they are measured."""

import random
import time
from collections.abc import Iterator, Sequence

from benchmarks import history
from benchmarks.systems.base import System
from benchmarks.windows import NOTICE, Window

NODES = 3
Figures = Iterator[tuple[str, float]]


def faults(system: System, kinds: Sequence[str], events: int, kill_every: float) -> Figures:
    """Repeatedly loses one of three nodes, and replaces it once the others have settled. Kills also give a goodput."""
    chance = random.Random(0)
    for _ in range(NODES):
        system.add()
    _settle(system)
    for kind in kinds:
        began, period = time.time(), kill_every if kind == "killed" else 0
        for _ in range(events):
            cycle = time.time()
            # A rest lets start-up work end, and the random part puts the loss at any point of a step.
            time.sleep(period / 3 + chance.random())
            yield from _lose_and_replace(system, chance.choice(system.present), kind)
            _sleep_until(cycle + period)
        if kind == "killed":
            yield "seconds between kills", (time.time() - began) / events
            yield from _goodput(system, "kills", began, time.time())


def replay(system: System, window: Window) -> Figures:
    began = time.time()
    for change in window.changes:
        _sleep_until(began + change.at)
        if change.verb == "add":
            system.add()
        elif change.verb == "warn":
            system.warn(change.node, change.notice)
        else:
            system.kill(change.node)
    _sleep_until(began + window.seconds)
    yield from _goodput(system, window.name, began, began + window.seconds)


def _lose_and_replace(system: System, node: int, kind: str) -> Figures:
    event = time.time()
    if kind == "warned":
        system.warn(node, NOTICE)
        time.sleep(NOTICE)
    (system.freeze if kind == "silent" else system.kill)(node)
    _settle(system)
    survivor = system.lives[system.present[0]]
    yield from _stall(survivor, kind, event)
    system.kill(node)

    newcomer = system.lives[system.add()]
    _settle(system)
    yield from _stall(survivor, "joins", newcomer.started)
    yield "first step", history.time_to_first_step(newcomer)


def _stall(survivor: history.Life, kind: str, event: float) -> Figures:
    stall = history.stall(survivor, event)
    yield f"stall, {kind}", stall.seconds
    yield f"longest gap, {kind}", stall.until_settled
    yield f"redone, {kind}", stall.redone
    yield "normal step", stall.normal_step


def _goodput(system: System, name: str, start: float, end: float) -> Figures:
    if not system.present:
        system.add()
    system.wait_for(
        lambda: any(life.steps and life.steps[-1].ended > end for life in system.lives), "a step to show what was kept"
    )
    goodput = history.goodput(system.lives, start, end)
    yield f"goodput, {name}", goodput.of_ready_time
    yield f"paid share, {name}", goodput.of_paid_time
    yield f"samples a second, {name}", goodput.samples_a_second


def _settle(system: System) -> None:
    since, lives = time.time(), [system.lives[node] for node in system.present]
    system.wait_for(
        lambda: all(history.has_settled(life, len(lives), since) for life in lives), f"steps on {len(lives)} nodes"
    )


def _sleep_until(moment: float) -> None:
    time.sleep(max(0.0, moment - time.time()))
