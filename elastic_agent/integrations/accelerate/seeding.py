"""Gives every rank the same random numbers where they must agree, and leaves each its own elsewhere."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Iterable, Iterator
from traceback import walk_stack
from typing import Any, TypeVar

import numpy
import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_pre_hook

from elastic_agent.integrations import batches, hooks
from elastic_agent.integrations.accelerate.wrapping import Method, around
from elastic_agent.training import resumable, seeds

_T = TypeVar("_T")
# With these, equal seeds on all ranks are the rule: the Trainer sets one, and so does the Lightning adapter.
_SEEDED_THROUGHOUT = {"transformers.trainer", "lightning.pytorch", "pytorch_lightning", "lightning_fabric"}


class _Generators:
    """The state of the host's global generators."""

    def __init__(self) -> None:
        self.python, self.numpy, self.torch = random.getstate(), numpy.random.get_state(), torch.get_rng_state()

    def put_back(self) -> None:
        random.setstate(self.python)
        numpy.random.set_state(self.numpy)
        torch.set_rng_state(self.torch)


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    own = _Generators()
    seeds.seed_host(seed)
    try:
        yield
    finally:
        own.put_back()


def read_seeded(source: Iterable[_T], seed: int) -> Iterator[_T]:
    """What the source draws and what the caller draws between two items do not affect each other."""
    with seeded(seed):
        items, shared = iter(source), _Generators()
    while True:
        own = _Generators()
        shared.put_back()
        try:
            item = next(items)
        except StopIteration:
            return
        finally:
            shared = _Generators()
            own.put_back()
        yield item


def start_reader(own: Method | None, number: int) -> None:
    """A stream's `worker_init_fn`. The Trainer's own seeds by rank."""
    if own:
        own(number)
    info = torch.utils.data.get_worker_info()
    assert info
    seeds.seed_host(info.seed)


def seed_set_up() -> None:
    """Or a script with no seed would split its data differently on each worker, and again after each restart.

    It may also count on different numbers on each rank, so it gets its own back when it starts to train.
    """
    job = resumable.current()
    if not job or batches.wanted or dist.is_initialized():
        return
    own, seed = _Generators(), seeds.derive(job.job_name)
    seeds.seed_unless_seeded(seed)
    given, over = _Generators(), False

    def end(*_: object) -> None:
        nonlocal over
        if over or hooks.adapted & _SEEDED_THROUGHOUT:
            return
        over, now = True, _Generators()
        if torch.initial_seed() == seed:
            now.torch = own.torch
        # These two do not tell their seeds, so one that has changed may have the script's.
        if now.python == given.python:
            now.python = own.python
        if all(map(numpy.array_equal, now.numpy, given.numpy)):
            now.numpy = own.numpy
        now.put_back()

    def init_process_group(original: Method, *args: Any, **kwargs: Any) -> None:
        if not any(frame.f_globals.get("__name__") == "accelerate.state" for frame, _ in walk_stack(None)):
            end()  # A plain torchrun script.
        original(*args, **kwargs)

    register_optimizer_step_pre_hook(end)
    around(dist, "init_process_group", init_process_group)
