"""Trains on nodes that come and go by a schedule, and yields the samples for each paid node-second.

A node is paid for from its request, and starts after its boot. Time in which nothing changes is skipped.
"""

import random
import time

from benchmarks import events, history
from benchmarks.history import Stretch
from benchmarks.jobs.workload import NODES
from benchmarks.systems.base import Figures, System
from benchmarks.windows import BOOT, Window

# Once the job has been steady for this many periods of its checkpoints, it is taken to go on at that rate.
STEADY_PERIODS = 2


def kills(system: System, count: int) -> Figures:
    """Pays for three nodes. One is killed each minute, just as the previous one's replacement has booted."""
    chance = random.Random(0)
    for _ in range(NODES - 1):
        system.add()
    events.settle(system, seconds=0)
    for _ in range(count):
        began = time.time()
        system.kill(chance.choice(system.present))
        system.add()
        trained = _count(system, [minute := _let_pass(system, began, BOOT)])
        yield "samples a paid second, kills", trained.samples / (NODES * BOOT)
        yield "goodput, kills", trained.goodput
        yield "skipped, kills", minute.skipped / BOOT


def replay(system: System, window: Window) -> Figures:
    stretches = [Stretch(now := time.time(), now)]
    for change, until in zip(window.changes, window.ends, strict=True):
        if change.verb == "add":
            system.add()
        elif change.verb == "warn":
            system.warn(change.node, change.notice)
        else:
            system.kill(change.node)
        # The schedule's own clock makes up for a stretch that ran over.
        passed = window.changes[0].at + sum(each.ended - each.began + each.skipped for each in stretches)
        stretches.append(_let_pass(system, stretches[-1].ended, until - passed))
    trained = _count(system, stretches)
    # One replay is one figure, so its range is what the machine's changes of speed would make of it.
    for speed in sorted([1.0, *history.speed_quartiles(system.lives)]):
        yield f"samples a paid second, {window.name}", speed * trained.samples / window.paid
    yield f"goodput, {window.name}", trained.goodput
    yield f"skipped, {window.name}", sum(each.skipped for each in stretches if each.like) / window.seconds


def _let_pass(system: System, began: float, seconds: float) -> Stretch:
    """Lets `seconds` of the schedule pass from `began`, or skips the rest once it is known how they would go."""
    steady_for, size = STEADY_PERIODS * system.work.checkpoint_every, len(system.present)
    while (left := began + seconds - (now := time.time())) > 0:
        system.read_notes()
        if not size and now > began + system.sees_a_loss:
            return Stretch(began, now, left)
        if size and (
            like := history.find_steady(system.lives[system.present[0]], size, began, system.calm, steady_for)
        ):
            return Stretch(began, now, left, like)
        time.sleep(min(left, 0.5))
    return Stretch(began, now)


def _count(system: System, stretches: list[Stretch]) -> history.Trained:
    if not system.present:
        system.add()
    system.wait_for(
        lambda: any(life.steps and life.steps[-1].ended > stretches[-1].ended for life in system.lives),
        "a step to show what was kept",
    )
    return history.trained(system.lives, stretches)
