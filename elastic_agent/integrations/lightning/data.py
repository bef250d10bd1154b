"""Holds a fit's training loaders to the terms of its first generation, and says which world sizes they suit."""

from __future__ import annotations

import contextlib
import inspect
import math
import re
from typing import Any

import torch

from elastic_agent import torch_private
from elastic_agent.integrations import batches
from elastic_agent.integrations.lightning import dealing, exact, metric_states
from elastic_agent.integrations.lightning.dealing import Rounds, Terms
from elastic_agent.protocol.errors import ElasticError
from elastic_agent.recovery.restart_client import RestartClient


def go_on_from(earlier: Terms, trainer: Any, combined: Any, terms: Terms, job: RestartClient) -> None:
    """Gives a later fit the global batch that it would have had if the job had not been resized before it."""
    loaders, first, now = list(combined.flattened), earlier.workers, trainer.world_size
    allowed = job.spec.min_workers <= first <= (job.spec.max_workers or first)
    if batches.wanted or first == now or not (allowed and all(dealing.can_deal(each, now) for each in loaders)):
        return
    then, asked = earlier.batch_sizes[0] * earlier.accumulation, dealing.batch_size(loaders[0]) * terms.accumulation
    if then != asked and _follows(then, asked, first, now):
        return
    with contextlib.suppress(OSError, TypeError):  # The method may have no source.
        if re.search("world_size|num_devices", inspect.getsource(trainer.lightning_module.configure_optimizers)):
            return job.warn(
                f"This fit() has the global batch of {now} workers, and not of the job's first {first}, because its "
                "configure_optimizers() reads the world size. Use trainer.estimated_stepping_batches there."
            )
    terms.workers = first


def rounds(trainer: Any, combined: Any, terms: Terms, asked_accumulation: int | None) -> Rounds:
    """Collective. Gives the loaders their dealers. `asked_accumulation` is the script's value in a new submission."""
    loaders, world_size = list(combined.flattened), trainer.world_size
    exact_dealer = [exact.ExactDealer(trainer, loaders)] if batches.wanted else []
    dealt = bool(exact_dealer) or all(dealing.can_deal(each, world_size) for each in loaders)
    sizes = [dealing.batch_size(each) for each in loaders]
    lengths = [len(each.dataset) if dealt else None for each in loaders]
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
    if not dealt:
        if sizes != held and world_size == terms.workers:
            raise ElasticError(
                f"The job was saved with batches of {held}, and they are now of {sizes}. Its training loader splits "
                "the data itself, so they cannot be cut anew. Restore the batch size, or use a new --name."
            )
        terms.shared &= sizes == terms.batch_sizes
        return Rounds(trainer, combined, [], terms.workers, terms.workers)
    dealers: list[Any] = exact_dealer or dealing.dealers(loaders, terms.workers, held)
    combined.flattened = list(map(dealing.with_batches, loaders, dealers))
    ratio = max(1, *(then / now for then, now in zip(held, sizes, strict=True)))
    least = exact_dealer[0].plan.most_micro_batches if exact_dealer else terms.workers * ratio
    limit = trainer.limit_train_batches
    combined.limits = [
        min(count, limit) if isinstance(limit, int) else max(min(count, 1), int(count * limit))
        for count in map(len, dealers)
    ]
    return Rounds(trainer, combined, dealers, terms.workers, least)


def world_sizes(trainer: Any, rounds: Rounds, terms: Terms) -> tuple[list[int], str] | None:
    """Returns the only world sizes at which the steps stay the same and the reason, or None if any will do."""
    module, first = trainer.lightning_module, terms.workers
    if metric_states.unmergeable(module):
        return [first], "it trains with a torchmetrics object whose states cannot be added up"
    if terms.gathers or exact.trains(module, torch.nn.SyncBatchNorm):
        return [first], "its training step reads the other workers' batches"
    if terms.updates:
        return [first], "its training_step changes parameters, and fewer workers would each call it several times"
    if batches.wanted:
        return None
    if not rounds.dealers:
        return None if terms.shared else ([first], "its training loader splits the data itself")
    # Under manual optimization, fewer workers get larger batches.
    sizes = [*range(1, first + 1)] if module.automatic_optimization else [first]
    for cause, applies in (
        ("it has several training loaders", len(rounds.dealers) > 1),
        ("BatchNorm depends on a batch's size", exact.trains(module, torch_private.BatchNorm)),
        ("its loss is not plainly a mean over samples", not terms.mean),
    ):
        if applies:
            return sizes, f"{cause}, so the batches of its first world size cannot be cut anew"
    return None


def _compare(trainer: Any, loaders: list[Any], terms: Terms, samples: list[int | None] | None) -> None:
    """Refuses changed data. A loader that is not dealt may hold only a rank's part, so it needs the same world size."""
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
    """Returns whether the script seems to divide one number by the world size, with any rounding."""
    return workers != world_size and math.isclose(then * workers, now * world_size, rel_tol=0.15)
