"""Gives every rank the same random numbers where they must agree, and leaves each its own elsewhere."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from traceback import walk_stack
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_pre_hook

from elastic_agent.data import generators, seeds
from elastic_agent.integrations import batches, import_hook
from elastic_agent.integrations.patching import Call, Framework
from elastic_agent.recovery import restart_client

_T = TypeVar("_T")
# Under these frameworks all ranks keep equal seeds: the Trainer sets one, and so does the Lightning adapter.
_SEEDED_THROUGHOUT = {"transformers.trainer", "lightning.pytorch", "pytorch_lightning", "lightning_fabric"}


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    with generators.isolated():
        seeds.seed_host(seed)
        yield


def read_seeded(source: Iterable[_T], seed: int) -> Iterator[_T]:
    """Iterates under its own seed, so the source's random numbers and the caller's do not affect each other."""
    with seeded(seed):
        items, shared = iter(source), generators.get_state()
    while True:
        with generators.isolated():
            generators.set_state(shared)
            taken, shared = list(itertools.islice(items, 1)), generators.get_state()
        if not taken:
            return
        yield taken[0]


def start_reader(own: Call | None, number: int) -> None:
    """Serves as a stream's `worker_init_fn`, and seeds all ranks alike. The Trainer's own function seeds by rank."""
    if own:
        own(number)
    info = torch.utils.data.get_worker_info()
    assert info
    seeds.seed_host(info.seed)


def draw_as_a_loader_does() -> None:
    """Draws the one number that a pass over a DataLoader takes, so that dropout gets the same numbers as without us."""
    torch.empty((), dtype=torch.int64, device="cpu").random_()


def seed_set_up() -> None:
    """Seeds a script's set-up, which would otherwise split its data differently on each worker and after each restart.

    The script may also count on different numbers on each rank, so it gets its own back when it starts to train.
    """
    job = restart_client.current()
    if not job or batches.wanted or dist.is_initialized():
        return
    own, seed = generators.get_state(), seeds.derive(job.job_name)
    seeds.seed_unless_seeded(seed)
    given, over = generators.get_state(), False

    def end(*_: object) -> None:
        nonlocal over
        if over or import_hook.adapted & _SEEDED_THROUGHOUT:
            return
        over, now = True, generators.get_state()
        if torch.initial_seed() == seed:
            now["torch"] = own["torch"]
        # Python and NumPy do not reveal their seeds, so the script may have seeded a generator that has changed.
        generators.set_state(now | {name: own[name] for name in ("python", "numpy") if now[name] == given[name]})

    def init_process_group(original: Call, *args: Any, **kwargs: Any) -> None:
        if not any(frame.f_globals.get("__name__") == "accelerate.state" for frame, _ in walk_stack(None)):
            end()  # A plain torchrun script.
        original(*args, **kwargs)

    register_optimizer_step_pre_hook(end)
    Framework("torch", "torch>=2.11").install({".distributed:init_process_group": init_process_group})
