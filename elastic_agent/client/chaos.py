"""Injects faults into the embedded cluster: `--chaos` at random, and `--replay` from a capacity trace."""

from __future__ import annotations

import contextlib
import itertools
import math
import random
import threading
import time
from collections.abc import Callable, Iterator

from autoscaler.local_provider import CloudNode, LocalCloud
from autoscaler.trace import Trace
from elastic_agent.protocol.errors import ElasticError
from elastic_agent.protocol.status import JobStatus

_EC2_NOTICE = 120.0
_LONGEST_CHAOS_NOTICE = 30.0


class FaultInjector:
    """Runs `chaos` and `replay` in background threads, for as long as the `running` block lasts."""

    def __init__(self, cloud: LocalCloud) -> None:
        self._cloud = cloud
        self._over = threading.Event()

    @contextlib.contextmanager
    def running(self, plans: list[Callable[[], None]]) -> Iterator[None]:
        threads = [threading.Thread(target=plan, daemon=True) for plan in plans]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            self._over.set()
            for thread in threads:
                thread.join()

    def chaos(self, period: float, status: Callable[[], JobStatus]) -> None:
        """A kill, a warned loss and a silent loss take turns. The autoscaler replaces each node."""
        step = self._wait_for_step_beyond(0, status)
        for kind in itertools.cycle(["killed", "warned", "silent"]):
            if step is None or self._over.wait(period) or (step := self._wait_for_step_beyond(step, status)) is None:
                return
            if not (nodes := [node for node in self._cloud.nodes() if not node.warned and not node.frozen]):
                continue
            node = random.choice(nodes)
            if kind == "warned":
                self._preempt(node, min(max(period / 2, 5), _LONGEST_CHAOS_NOTICE))
            else:
                (node.kill if kind == "killed" else node.freeze)()

    def replay(self, trace: Trace, speed: float) -> None:
        """Nodes are warned as long before a drop as EC2 would warn them, on the trace's own clock."""
        began = time.monotonic()
        while True:
            at = (time.monotonic() - began) * speed
            self._cloud.set_capacity(capacity := trace.least_between(at, at + _EC2_NOTICE))
            unwarned = [node for node in self._cloud.nodes() if not node.warned]
            for node in random.sample(unwarned, max(0, len(unwarned) - capacity)):
                self._preempt(node, _EC2_NOTICE / speed)
            if self._over.wait(0.2):
                return

    def _preempt(self, node: CloudNode, seconds: float) -> None:
        def take_at_the_deadline() -> None:
            if not self._over.wait(seconds):
                node.kill()

        node.warn(seconds)
        threading.Thread(target=take_at_the_deadline, daemon=True).start()

    def _wait_for_step_beyond(self, step: int, status: Callable[[], JobStatus]) -> int | None:
        """Waits for progress, or the faults could keep a job from ending. With no step count, a save is progress."""
        began = time.monotonic()
        while not self._over.wait(0.2):
            with contextlib.suppress(ElasticError):  # The main thread reports a lost cluster.
                now = status()
                age = math.inf if now.checkpoint_age is None else now.checkpoint_age
                saved = not now.step and age < time.monotonic() - began
                if now.state == "running" and (saved or step < now.step < (now.total_steps or math.inf)):
                    return now.step
        return None
