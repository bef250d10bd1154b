"""The exact level: a framework's loader gives each step the same samples at any world size."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, cast

from torch.utils.data import DataLoader

from elastic_agent.data import generators
from elastic_agent.data.indexed import DATASET, IndexedFeed
from elastic_agent.data.shuffle import epoch_order
from elastic_agent.protocol.batches import BatchPlan, DataDigest, share
from elastic_agent.protocol.errors import ElasticError
from elastic_agent.recovery import restart_client


@dataclass(frozen=True)
class Exact:
    global_batch: int
    seed: int


# Set by `elastic_agent.exact()`.
wanted: Exact | None = None


class RankBatches:
    """A batch sampler. Every step takes `per_step` micro-batches on every rank, as frameworks expect.

    A rank with fewer gets padding: a micro-batch of real samples whose weight is 0.
    """

    def __init__(self, plan: BatchPlan, rank: int, world_size: int) -> None:
        self.plan, self._rank, self._world_size = plan, rank, world_size
        self.per_step = math.ceil(plan.most_micro_batches / world_size)
        self.epoch = 0

    def __len__(self) -> int:
        return self.plan.steps_per_epoch * self.per_step

    def __iter__(self) -> Iterator[list[int]]:
        order = epoch_order(self.plan, self.epoch)
        for number in range(len(self)):
            positions = self._positions(number) or self.plan.micro_batches(number // self.per_step)[0]
            yield list(positions) if order is None else order[positions.start : positions.stop].tolist()

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def weight(self, number: int) -> float:
        """The share of its step's samples in the epoch's micro-batch of this number. A step's sum to 1 over ranks."""
        return len(self._positions(number)) / sum(map(len, self.plan.micro_batches(number // self.per_step)))

    def _positions(self, number: int) -> range:
        step, slot = divmod(number, self.per_step)
        micro_batches = self.plan.micro_batches(step)
        mine = share(len(micro_batches), self._rank, self._world_size)
        return micro_batches[mine[slot]] if slot < len(mine) else range(0)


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
    """Both come from `data_digest`."""
    ignored = (job := restart_client.current()) and DATASET in job.spec.ignore
    if saved and now and not ignored and not DataDigest.from_json(saved).matches(DataDigest.from_json(now)):
        raise ElasticError(
            "The training data differs from what the job was saved with, although it is as long. "
            f"Restore the data, or use a new --name. To go on with the new samples, add --ignore {DATASET}."
        )
