"""Gives every rank the same random numbers where they must agree, and leaves each its own elsewhere."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Iterable, Iterator, Mapping
from traceback import walk_stack
from typing import Any, TypeVar

import numpy
import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_pre_hook

from elastic_agent.integrations import batches, hooks
from elastic_agent.integrations.patching import Call, Framework
from elastic_agent.training import resumable, seeds, variables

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


def start_reader(own: Call | None, number: int) -> None:
    """A stream's `worker_init_fn`. The Trainer's own seeds by rank."""
    if own:
        own(number)
    info = torch.utils.data.get_worker_info()
    assert info
    seeds.seed_host(info.seed)


def draw_as_a_loader_does() -> None:
    """Each pass over a DataLoader takes one number, and dropout must get those that it would get without us."""
    torch.empty((), dtype=torch.int64, device="cpu").random_()


def random_state(own: Mapping[str, Any], device: torch.device) -> dict[str, Any]:
    """This rank's global generators, and the script's `own`."""
    return {name: variables.generator_state(each) for name, each in _with_global(own, device).items()}


def set_random_state(state: Mapping[str, Any], own: Mapping[str, Any], device: torch.device) -> None:
    for name, generator in _with_global(own, device).items():
        if name in state:
            variables.set_generator_state(generator, state[name])


def _with_global(own: Mapping[str, Any], device: torch.device) -> dict[str, Any]:
    # The modules' own functions are bound to their global generators.
    bound: dict[str, Any] = {"Python": random.random, "NumPy": numpy.random.random}
    found = {name: function.__self__ for name, function in bound.items()} | {"torch": torch.default_generator}
    if device.type == "cuda":
        found["the GPU"] = torch.cuda.default_generators[device.index or 0]
    return {f"<{name}>": each for name, each in found.items()} | dict(own)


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

    def init_process_group(original: Call, *args: Any, **kwargs: Any) -> None:
        if not any(frame.f_globals.get("__name__") == "accelerate.state" for frame, _ in walk_stack(None)):
            end()  # A plain torchrun script.
        original(*args, **kwargs)

    register_optimizer_step_pre_hook(end)
    Framework("torch", "torch>=2.11").install({".distributed:init_process_group": init_process_group})
