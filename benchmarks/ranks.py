"""Runs functions in processes of their own, which take turns through one barrier."""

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
            for child in multiprocessing.active_children():  # After an error, the others would wait.
                child.kill()


def meet() -> None:
    """Waits for all of the functions to call it."""
    _barrier.wait(_TIMEOUT)


def _adopt(barrier: Barrier) -> None:
    global _barrier
    _barrier = barrier
