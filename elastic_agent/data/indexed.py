"""Feeds a job from a map-style dataset, and checks that a resumed job is given the same samples."""

from __future__ import annotations

import contextlib
import hashlib
import math
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import Subset, TensorDataset

from elastic_agent.checkpoint.fingerprint import fingerprint
from elastic_agent.checkpoint.stateful import is_array
from elastic_agent.data import seeds
from elastic_agent.data.feed import Collate, Feed, Outline
from elastic_agent.data.shuffle import Permutation, epoch_order
from elastic_agent.protocol.batches import BatchPlan, DataDigest
from elastic_agent.protocol.errors import ElasticError

# For a larger dataset, a new job computes the shuffled order position by position, without a table in memory.
LARGEST_TABLE = 10_000_000
# `--ignore dataset` lets a job resume with other samples.
DATASET = "dataset"
_MOST_VALUES, _PARTS = 2**22, 64
# `compare_samples` reads up to this many samples, in groups of this size, for at most this many seconds.
_SURVEYED, _GROUP, _SURVEY_SECONDS = 4096, 32, 1.0


class IndexedFeed(Feed):
    total: int

    def __init__(self, dataset: Any, plan: BatchPlan, total: int, collate: Collate, any_data: bool = False) -> None:
        """`any_data` lets the job resume from a state that was saved with other samples."""
        self._any_data = any_data
        self._known: DataDigest | None = None
        self._survey: list[str] = []
        self.dataset, self.plan, self.total, self._collate = dataset, plan, total, collate
        self._computed = plan.shuffle and plan.samples > LARGEST_TABLE
        self._table: tuple[int, torch.Tensor | None] | None = None

    def ends_before(self, step: int) -> bool:
        return step >= self.total

    def begins_epoch(self, step: int) -> bool:
        return step % self.plan.steps_per_epoch == 0

    def outline(self, step: int) -> Outline:
        return Outline(step // self.plan.steps_per_epoch, self.plan.micro_batches(step))

    def keys(self, step: int, positions: range) -> list[int]:
        epoch = step // self.plan.steps_per_epoch
        if self._computed:
            order = Permutation(self.plan.samples, seeds.derive(self.plan.seed, "epoch", epoch))
            return [order[position] for position in positions]
        if self._table is None or self._table[0] != epoch:
            self._table = epoch, epoch_order(self.plan, epoch)
        table = self._table[1]
        return list(positions) if table is None else table[positions.start : positions.stop].tolist()

    def fetch(self, keys: list[int], collate: Collate) -> Any:
        fetch_many = getattr(self.dataset, "__getitems__", None)
        return collate(fetch_many(keys) if fetch_many else [self.dataset[index] for index in keys])

    def state(self, step: int) -> dict[str, Any]:
        digest = self._known and self._known.to_json().decode()
        return {"computed_order": self._computed, "digest": digest, "survey": self._survey}

    def load(self, state: dict[str, Any], step: int) -> None:
        saved = state.get("digest")
        if saved and self._known and not self._any_data and not self._known.matches(DataDigest.from_json(saved)):
            raise _other_data()
        self._survey = state.get("survey", [])
        # Checkpoints without this field come from jobs that used a table for a dataset of any size.
        self._computed = state.get("computed_order", False)

    def digest(self) -> DataDigest | None:
        last = self.plan.samples - 1
        first = self._digest(indices := sorted({0, last // 2, last}))
        if first.matches(self._digest(indices)):
            whole = [_summary(column) for column in _columns(self.dataset)]
            exact = hashlib.sha256(repr([first.exact, *(each.exact for each in whole)]).encode()).hexdigest()
            self._known = DataDigest(exact=exact, sums=sum((each.sums for each in whole), first.sums))
        return self._known

    def compare_samples(self) -> None:
        if not self._known or _columns(self.dataset)[type(self.dataset) is Subset :]:
            return
        order = Permutation(self.plan.samples, 0)
        saved = [] if self._any_data else self._survey
        deadline, self._survey = time.monotonic() + _SURVEY_SECONDS, []
        for number, start in enumerate(range(0, min(self.plan.samples, _SURVEYED), _GROUP)):
            positions = range(start, min(start + _GROUP, self.plan.samples))
            if (digest := self._read([order[each] for each in positions], deadline)) is None:
                break
            if number < len(saved) and not digest.matches(DataDigest.from_json(saved[number])):
                again = self._read([order[each] for each in positions], math.inf)
                if again and again.matches(digest):
                    raise _other_data()
            self._survey.append(digest.to_json().decode())

    def _read(self, indices: list[int], deadline: float) -> DataDigest | None:
        """Digests the samples. Returns None if time runs out or a sample fails: a step reports that later."""
        with contextlib.suppress(Exception):
            digest = self._digest(index for index in indices if time.monotonic() < deadline)
            weighted = sum(value * (1 + at / len(digest.sums)) for at, value in enumerate(digest.sums))
            return DataDigest(exact=digest.exact[:16], sums=(weighted,)) if time.monotonic() < deadline else None
        return None

    def _digest(self, indices: Iterable[int]) -> DataDigest:
        exact, sums = hashlib.sha256(), []
        for index in indices:
            seeds.seed_host(self.plan.seed)
            for leaf in _leaves(self.fetch([index], self._collate)):
                if isinstance(leaf, torch.Tensor):
                    values = leaf.detach().cpu().to_dense().flatten()
                    values = (values.abs() if values.is_complex() else values).double().nan_to_num(0, 0, 0)
                    exact.update(repr(tuple(leaf.shape)).encode())
                    sums.append(float(values.abs() @ torch.linspace(1, 2, len(values)).to(values)))
                    sums.append(float(values.clamp(min=0).sum()))
                else:
                    exact.update(repr(leaf).encode())
        return DataDigest(exact=exact.hexdigest(), sums=tuple(sums))


def _other_data() -> ElasticError:
    return ElasticError(
        "The job's checkpoint does not fit this script: the data differs from what the job has trained on, "
        "although its length is the same. Give it the same data, or start over under another --name. "
        f"To go on with the new samples, add --ignore {DATASET}."
    )


def _columns(dataset: Any) -> list[Any]:
    """Returns the tensors and arrays of an in-memory dataset, which are cheap enough to compare almost in full."""
    if type(dataset) is Subset:
        return [torch.as_tensor(dataset.indices), *_columns(dataset.dataset)]
    columns = dataset.tensors if isinstance(dataset, TensorDataset) else [dataset]
    return [each for each in columns if is_array(each) or (type(each) is torch.Tensor and each.layout == torch.strided)]


def _summary(column: Any) -> DataDigest:
    (values,) = _leaves(column[:: 1 + math.prod(column.shape) // _MOST_VALUES])
    assert isinstance(values, torch.Tensor)
    values = values.detach().cpu().flatten()
    if not (values.is_floating_point() or values.is_complex()):
        return DataDigest(exact=str(fingerprint([values], ())), sums=())
    sizes = values.abs().double().nan_to_num(0, 0, 0)
    parts = sizes.tensor_split(_PARTS)
    return DataDigest(exact="", sums=tuple(float(part @ torch.linspace(1, 2, len(part)).to(part)) for part in parts))


def _leaves(batch: Any) -> Iterator[torch.Tensor | int | str]:
    """Yields a batch's values to compare. Strings that look like paths are skipped, as they differ between nodes."""
    numpy = sys.modules.get("numpy")
    if isinstance(batch, torch.Tensor | int):
        yield batch
    elif isinstance(batch, str):
        if "/" not in batch or (" " in batch and not batch.startswith(("/", "."))):
            yield batch
    elif numpy and isinstance(batch, numpy.ndarray) and batch.dtype.kind in "biuf":
        yield torch.from_numpy(numpy.array(batch, order="C"))
    elif isinstance(batch, Mapping):
        yield from _leaves([batch[key] for key in sorted(batch, key=str)])
    elif isinstance(batch, list | tuple):
        for item in batch:
            yield from _leaves(item)
