"""Holds a fit's training loaders to the terms of its first generation, and says which world sizes they suit."""

from __future__ import annotations

import copy
import math
from typing import Any

import torch

from elastic_agent import torch_private
from elastic_agent.integrations import batches
from elastic_agent.integrations.lightning import dealing, exact
from elastic_agent.integrations.lightning.dealing import Rounds, Terms
from elastic_agent.protocol.errors import ElasticError


def rounds(trainer: Any, combined: Any, terms: Terms, asked_accumulation: int | None) -> Rounds:
    """Collective. `asked_accumulation` is the script's own value, if this submission is a new one."""
    loaders, world_size = list(combined.flattened), trainer.world_size
    exact_dealer = [exact.ExactDealer(trainer, loaders)] if batches.wanted else []
    dealt = bool(exact_dealer) or all(dealing.can_deal(each, world_size) for each in loaders)
    sizes = [dealing.batch_size(each) for each in loaders]
    lengths = [_length(each.dataset if dealt else each) for each in loaders]
    if not terms.batch_sizes:
        terms.batch_sizes, terms.lengths = sizes, lengths
    # A script that reloads its loaders may mean their data and batch sizes to change.
    if not trainer.reload_dataloaders_every_n_epochs:
        _compare(trainer, loaders, terms, lengths if dealt else None)
        if asked_accumulation and not exact_dealer:
            _compare_batches(terms, sizes, asked_accumulation, world_size)
        held = terms.batch_sizes
    else:
        pairs = zip(terms.batch_sizes, sizes, strict=False)
        held = terms.batch_sizes if all(_follows(*pair, terms.workers, world_size) for pair in pairs) else sizes
    dealers: list[Any] = exact_dealer or (dealing.dealers(trainer, loaders, terms.workers, held) if dealt else [])
    if dealers:
        # A copy needs no knowledge of a subclass's arguments.
        combined.flattened = loaders = [copy.copy(each) for each in loaders]
        for loader, dealer in zip(loaders, dealers, strict=True):
            vars(loader).update(batch_sampler=dealer, _iterator=None)
        slots, counts = dealers[0].slots, [len(each) for each in dealers]
    else:
        slots = 1
        if world_size != terms.workers and not terms.shared:
            ratio = terms.workers * held[0] / (world_size * sizes[0])
            if lengths[0] and terms.lengths[0] and not trainer.reload_dataloaders_every_n_epochs:
                ratio = lengths[0] / terms.lengths[0]
            slots = max(1, round(ratio))
        counts = [math.ceil((each or 0) / slots) for each in lengths]
    limit = trainer.limit_train_batches
    combined.limits = [
        (min(count, limit) if isinstance(limit, int) else max(1, int(count * limit))) if count else before
        for count, before in zip(counts, combined.limits, strict=True)
    ]
    return Rounds(trainer, combined, dealers, slots)


def world_sizes(trainer: Any, rounds: Rounds, terms: Terms) -> tuple[list[int], str] | None:
    """The only world sizes at which the steps stay the same and the reason, or None if any will do."""
    module, first = trainer.lightning_module, terms.workers
    if batches.wanted:
        return None
    if terms.gathers or exact.trains(module, torch.nn.SyncBatchNorm):
        return [first], "its training step reads the other workers' batches"
    if not rounds.dealers and not terms.shared:
        divisors = [size for size in range(1, first + 1) if first % size == 0]
        sizes = divisors if module.automatic_optimization else [first]
        return sizes, f"its training loader splits the data itself, and the global batch stays that of {first}"
    if len(rounds.dealers) > 1 or exact.trains(module, torch_private.BatchNorm):
        cause = "it has several training loaders" if len(rounds.dealers) > 1 else "BatchNorm depends on a batch's size"
        return [*range(1, first + 1)], f"{cause}, so the batches of its first {first} workers cannot be split further"
    return None


def _compare(trainer: Any, loaders: list[Any], terms: Terms, samples: list[int | None] | None) -> None:
    """A loader that is not dealt may hold only this rank's data, which is another part at another world size."""
    if len(loaders) != len(terms.lengths) or samples not in (None, terms.lengths):
        raise ElasticError(
            f"The job was saved with training data of length {terms.lengths}, which is now {samples or 'another'}. "
            "Restore the data, or train on the new data under a new --name."
        )
    if trainer.strategy.fitting.job and (samples or trainer.world_size == terms.workers):
        indexed = [isinstance(each, torch.utils.data.DataLoader) and trainer.is_global_zero for each in loaders]
        own = [batches.data_digest(each) if reads else None for each, reads in zip(loaders, indexed, strict=True)]
        digests = trainer.strategy.broadcast(own)
        for saved, now in zip(terms.digests, digests, strict=False):
            batches.refuse_other_data(saved, now)
        terms.digests = digests


def _compare_batches(terms: Terms, sizes: list[int], accumulation: int, world_size: int) -> None:
    for first, size in zip(terms.batch_sizes, sizes, strict=True):
        then, now = first * terms.accumulation, size * accumulation
        if then != now and not _follows(then, now, terms.workers, world_size):
            raise ElasticError(
                f"The job was saved with {then} samples a step on each of {terms.workers} workers, and the script now "
                f"asks for {now}. Keep the batch size times accumulate_grad_batches as it was, or use a new --name."
            )


def _follows(then: int, now: int, workers: int, world_size: int) -> bool:
    """Whether the script seems to divide one number by the world size, rounding as it likes."""
    return workers != world_size and math.isclose(then * workers, now * world_size, rel_tol=0.15)


def _length(source: Any) -> int | None:
    try:
        return len(source)
    except (TypeError, NotImplementedError):
        return None
