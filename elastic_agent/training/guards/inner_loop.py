"""Refuses a script's own collectives and DataLoaders in the inner loop, under plain `python` too.

How often a worker runs the inner loop depends on the world size, and so would whatever these give it.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
import traceback
from collections.abc import Iterator

from elastic_agent import torch_private
from elastic_agent.comm.process_group import Group
from elastic_agent.protocol.errors import UsageError

_OURS = "elastic_agent.parallel."
# These run the collectives of a sharded model, whose ranks all take equally many micro-batches.
_SHARDING = ("torch.distributed.fsdp.", "torch.distributed.tensor.")

_threads: set[int] = set()  # The threads that are in an inner loop's body.


@contextlib.contextmanager
def body() -> Iterator[None]:
    """Marks the time in which the script works on a micro-batch."""
    _install()
    _threads.add(thread := threading.get_ident())
    try:
        yield
    finally:
        _threads.discard(thread)


@functools.cache
def _install() -> None:
    Group.before_collective = _check_collective
    torch_private.before_each_draw(_check_draw)


def _check_collective(method: str) -> None:
    if threading.get_ident() not in _threads:
        return
    calls = []
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if (module := frame.f_globals.get("__name__", "")).startswith(_SHARDING):
            return
        calls.append((module, frame.f_code.co_name))
    # Our gradient sums call a group's methods directly. A script's hook that they run goes through torch.distributed.
    caller = next((module for module, _ in calls if module.startswith((_OURS, "torch.distributed."))), "")
    if caller.startswith(_OURS):
        return
    names = [name for module, name in calls if module.startswith("torch.distributed.") and name != "wrapper"]
    raise UsageError(
        f"The inner loop calls the collective {names[-1] if names else method}(). Workers take different numbers of "
        "micro-batches, so it would hang, or give a result that depends on the world size. For a loss or a statistic "
        "over the whole global batch, use step.gather(fn) in place of the inner loop. Put other collectives in a "
        "job.every() function."
    )


def _check_draw(iterator: object) -> None:
    if threading.get_ident() in _threads:
        raise UsageError(
            "The inner loop draws from a DataLoader of the script's own, so its samples would depend on the world "
            "size and on lost workers. Pass the loader to job.steps(loader), and take the batches from the step. "
            "To train on two datasets at once, give job.steps() one whose samples are pairs."
        )
