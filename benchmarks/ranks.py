"""Runs functions as ranks, each in a process of its own, with one barrier that they share."""

import multiprocessing
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from multiprocessing.synchronize import Barrier
from typing import TypeVar

from benchmarks.systems.base import RunFailed

T = TypeVar("T")
_TIMEOUT = 600.0
_barrier: Barrier


def run_together(functions: Sequence[Callable[[], T]]) -> list[T]:
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(len(functions), context, _adopt, (context.Barrier(len(functions)),)) as pool:
        try:
            calls = [pool.submit(function) for function in functions]
            for call in as_completed(calls):
                if error := call.exception():
                    raise RunFailed(f"A rank raised {error!r}.{error.__cause__ or ''}")
            return [call.result() for call in calls]
        finally:
            # After an error, the other ranks would wait at the barrier.
            for child in multiprocessing.active_children():
                child.kill()


def meet() -> None:
    """Waits until all of the ranks have called it."""
    _barrier.wait(_TIMEOUT)


def _adopt(barrier: Barrier) -> None:
    global _barrier
    _barrier = barrier
