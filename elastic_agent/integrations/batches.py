"""What all adapters share in reading data: the exact level's plan, replaying a stream, and noticing changed data."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

from torch.utils.data import DataLoader

from elastic_agent.data import generators
from elastic_agent.data.indexed import DATASET, IndexedFeed
from elastic_agent.data.shuffle import epoch_order
from elastic_agent.protocol.batches import BatchPlan, DataDigest
from elastic_agent.protocol.errors import ElasticError
from elastic_agent.recovery import restart_client


@dataclass(frozen=True)
class Exact:
    """The arguments of `elastic_agent.exact()`, under which each step has the same samples at any world size."""

    global_batch: int
    seed: int

    def plan(self, samples: int, micro_batch: int, shuffle: bool) -> BatchPlan:
        return BatchPlan(samples=samples, micro_batch=micro_batch, shuffle=shuffle, **vars(self))


# Set by `elastic_agent.exact()`.
wanted: Exact | None = None


def exact_order(plan: BatchPlan, epoch: int) -> Sequence[int]:
    order = epoch_order(plan, epoch)
    return range(plan.samples) if order is None else order.tolist()


def replayed(source: Iterable[Any], done: int) -> Iterator[Any]:
    """Reads and drops the first `done` items, reporting its progress to the job, and returns the rest."""
    items, job, told = iter(source), restart_client.current(), 0.0
    for number, _ in enumerate(itertools.islice(items, done), 1):
        if job and (number == done or time.monotonic() > told + 1):
            job.replaying(number, done)
            told = time.monotonic()
    return items


def data_digest(loader: Any) -> str | None:
    """Summarises a few samples of a loader's map-style dataset, or gives None if they cannot be compared."""

    def summarise(_: object) -> str | None:
        # The dataset may be a stream, and its collator may not take a lone sample.
        with contextlib.suppress(Exception):
            plan = BatchPlan(samples=len(loader.dataset), global_batch=1, micro_batch=1, shuffle=False, seed=0)
            digest = IndexedFeed(loader.dataset, plan, 0, loader.collate_fn).digest()
            return digest.to_json().decode() if digest else None
        return None

    # A dataset that opens its files on first use must not do so here, before the loader forks its own processes.
    forks = loader.num_workers > 0
    options: dict[str, Any] = {"num_workers": 1, "multiprocessing_context": "fork"} if forks else {}
    once: Any = [0]
    with generators.isolated():
        [digest] = DataLoader(once, collate_fn=summarise, **options)
    return cast("str | None", digest)


def refuse_other_data(saved: str | None, now: str | None) -> None:
    """Compares two results of `data_digest`, and fails the job if the data has changed."""
    ignored = (job := restart_client.current()) and DATASET in job.spec.ignore
    if saved and now and not ignored and not DataDigest.from_json(saved).matches(DataDigest.from_json(now)):
        raise ElasticError(
            "The training data differs from what the job was saved with, although it is as long. "
            f"Restore the data, or use a new --name. To go on with the new samples, add --ignore {DATASET}."
        )
