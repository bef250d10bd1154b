"""Feeds the Trainer from a loader that picks each rank's samples by itself, and so suits only the first world size."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

from elastic_agent.data import seeds
from elastic_agent.integrations import batches
from elastic_agent.integrations.accelerate import feed, seeding


class OwnShares:
    """Stands in for a `BatchFeed`. It resumes by reading the epoch's earlier batches again."""

    def __init__(self, loader: Any, terms: feed.BatchTerms, rank: int, world_size: int) -> None:
        self.loader, self.dataset, self.terms, self._rank = loader, loader.dataset, terms, rank
        self.stride = self.per_step = terms.accumulation

    def agree_on_order(self) -> None:
        """Does nothing, since the loader chooses its own order."""

    def __len__(self) -> int:
        return len(self.loader)

    def epoch(self, number: int, done: int) -> Iterator[tuple[Any, feed.Part]]:
        feed.set_epoch(self.loader, number)
        stream = seeding.read_seeded(self.loader, seeds.derive(self.terms.seed, number, self._rank))
        rest = batches.replayed(stream, done)
        while step := list(itertools.islice(rest, self.stride)):
            for at, batch in enumerate(step, 1):
                yield batch, feed.Part(1 / len(step) / self.terms.workers, at == len(step), len(step))
