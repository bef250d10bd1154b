"""Feeds a job from a map-style dataset, and checks that a resumed job is given the same samples."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import math
import sys
import time
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.utils.data import Subset, TensorDataset

from elastic_agent.checkpoint.fingerprint import fingerprint
from elastic_agent.checkpoint.stateful import is_array
from elastic_agent.data import seeds
from elastic_agent.data.feed import Collate, Feed, Outline
from elastic_agent.data.sampling import SampledOrder
from elastic_agent.data.shuffle import Permutation, epoch_order
from elastic_agent.data.sizes import BatchSizes
from elastic_agent.protocol.batches import BatchPlan, DataDigest
from elastic_agent.protocol.errors import ElasticError, UsageError

# For a larger dataset, a new job computes the shuffled order position by position, without a table in memory.
LARGEST_TABLE = 10_000_000
# `--ignore dataset` lets a job resume with other samples.
DATASET = "dataset"
_MOST_VALUES, _PARTS = 2**22, 64
# `compare_samples` reads up to this many samples, in groups of this size, for at most this many seconds.
_SURVEYED, _GROUP, _SURVEY_SECONDS = 4096, 32, 1.0


class _Place(NamedTuple):
    """Where a step begins: an epoch, and how many of its samples, or of a batch sampler's batches, are taken."""

    epoch: int
    taken: int


class IndexedFeed(Feed):
    total: int

    def __init__(
        self,
        dataset: Any,
        plan: BatchPlan,
        total: int | None,
        collate: Collate,
        any_data: bool = False,
        epochs: int | None = None,
        order: SampledOrder | None = None,
        sizes: BatchSizes | None = None,
        first_epoch: int = 0,
    ) -> None:
        """`any_data` lets the job resume from a state that was saved with other samples."""
        self._any_data, self._epochs, self._order, self._sizes = any_data, epochs, order, sizes
        self._first_epoch = first_epoch  # The sampler's epoch with which this loop begins.
        self._known: DataDigest | None = None
        self._survey: list[str] = []
        self.dataset, self.plan, self._collate = dataset, plan, collate
        self._computed = plan.shuffle and plan.samples > LARGEST_TABLE
        self._table: tuple[int, torch.Tensor | None] | None = None
        self._starts = {plan.first_step: _Place(0, 0)}  # From the current step to the furthest prefetched one.
        self.total = self._count_steps(epochs or 0) if total is None else total
        if not self.ends_before(plan.first_step):
            self._check_fills_a_step(plan.first_step, 0)

    def ends_before(self, step: int) -> bool:
        return step >= self.total if self._epochs is None else self._start(step).epoch >= self._epochs

    def begins_epoch(self, step: int) -> bool:
        return not self._start(step).taken

    def outline(self, step: int) -> Outline:
        epoch, taken = self._start(step)
        self._check_fills_a_step(step, epoch)
        end = min(taken + self._size(step), self._length(epoch))
        if self._order and (bounds := self._order.of_epoch(self._first_epoch + epoch).bounds):
            return Outline(epoch, list(itertools.starmap(range, itertools.pairwise(bounds[taken : end + 1]))))
        return Outline(epoch, self.plan.divide(range(taken, end)))

    def keys(self, step: int, positions: range) -> list[int]:
        epoch = self._start(step).epoch
        if self._order:
            return self._order.of_epoch(self._first_epoch + epoch).indices[positions.start : positions.stop].tolist()
        if self._computed:
            order = Permutation(self.plan.samples, seeds.derive(self.plan.seed, "epoch", epoch))
            return [order[position] for position in positions]
        if self._table is None or self._table[0] != epoch:
            self._table = epoch, epoch_order(self.plan, epoch)
        table = self._table[1]
        return list(positions) if table is None else table[positions.start : positions.stop].tolist()

    def mark(self, step: int) -> float:
        if not (self._order or self._sizes) or self.ends_before(step):
            return 0.0
        place = self._start(step)
        if self._order and not place.taken:
            self._order.check_unchanged()
        drawn = self._order and self._order.of_epoch(self._first_epoch + place.epoch).checksum
        return zlib.crc32(repr((*place, self._size(step), drawn)).encode())

    def epochs_drawn(self, step: int) -> dict[int, int]:
        if not self._order:
            return {}
        epoch, taken = self._start(step)
        return {self._order.checksum: self._first_epoch + epoch + bool(taken)}

    def forget_before(self, step: int) -> None:
        self._start(step)
        self._starts = {each: place for each, place in self._starts.items() if each >= step}
        if self._sizes:
            self._sizes.forget_before(step)

    def fetch(self, keys: list[int], collate: Collate) -> Any:
        fetch_many = getattr(self.dataset, "__getitems__", None)
        return collate(fetch_many(keys) if fetch_many else [self.dataset[index] for index in keys])

    def state(self, step: int) -> dict[str, Any]:
        digest = self._known and self._known.to_json().decode()
        state = {"computed_order": self._computed, "digest": digest, "survey": self._survey}
        return state | {"place": list(self._start(step)), "sampler": self._order and self._order.checksum}

    def load(self, state: dict[str, Any], step: int) -> None:
        saved = state.get("digest")
        if saved and self._known and not self._any_data and not self._known.matches(DataDigest.from_json(saved)):
            raise _other_data()
        self._survey = state.get("survey", [])
        # Checkpoints without this field come from jobs that used a table for a dataset of any size.
        self._computed = state.get("computed_order", False)
        if self._order and state.get("sampler") != self._order.checksum and not self._any_data:
            raise self._order.differs()
        epoch, steps = divmod(step, self.plan.steps_per_epoch)  # Older jobs had only steps of one size.
        place = _Place(*state.get("place", (epoch, steps * self.plan.global_batch)))
        if self._starts.get(step) != place:
            # A sampler that was changed on purpose may have a shorter epoch.
            over = place.taken and place.taken >= self._length(place.epoch)
            self._starts = {step: _Place(place.epoch + 1, 0) if over else place}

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

    def _length(self, epoch: int) -> int:
        if not self._order:
            return self.plan.samples
        draw = self._order.of_epoch(self._first_epoch + epoch)
        return len(draw.bounds) - 1 if draw.bounds else len(draw.indices)

    def _size(self, step: int, remember: bool = True) -> int:
        size = (self._sizes if remember else self._sizes.ask)(step) if self._sizes else self.plan.global_batch
        return math.ceil(size / self.plan.micro_batch) if self._order and self._order.batched else size

    def _start(self, step: int) -> _Place:
        if step in self._starts:
            return self._starts[step]
        known = max(each for each in self._starts if each < step)
        epoch, taken = place = self._starts[known]
        if self._order or self._sizes or step == known + 1:
            for earlier in range(known, step):
                place = self._starts[earlier + 1] = self._after(earlier, place, self._length(place.epoch), True)
        elif (beyond := step - known - self._steps_in(self.plan.samples - taken)) < 0:
            self._starts[step] = _Place(epoch, taken + (step - known) * self.plan.global_batch)
        else:
            epochs, steps = divmod(beyond, self._steps_in(self.plan.samples))
            self._starts[step] = _Place(epoch + 1 + epochs, steps * self.plan.global_batch)
        return self._starts[step]

    def _steps_in(self, length: int) -> int:
        full, rest = divmod(length, self._size(self.plan.first_step))
        return full + bool(rest and not self.plan.drop_last)

    def _after(self, step: int, place: _Place, length: int, remember: bool) -> _Place:
        """Returns where the next step begins, in an epoch of this length."""
        taken = place.taken + self._size(step, remember)
        if taken < length and self.plan.drop_last:
            # A function need not know the step after the last, which is then taken to be as large as this one.
            try:
                wanted = self._size(step + 1, remember=False)
            except LookupError:
                wanted = taken - place.taken
            length -= wanted - 1
        return _Place(place.epoch, taken) if taken < length else _Place(place.epoch + 1, 0)

    def _count_steps(self, epochs: int) -> int:
        """This is only an estimate for a sampler whose epochs differ in length."""
        step, place, length = self.plan.first_step, _Place(0, 0), self._length(0)
        if not self._sizes:
            return step + epochs * self._steps_in(length)
        while place.epoch < epochs:
            step, place = step + 1, self._after(step, place, length, remember=False)
        return step

    def _check_fills_a_step(self, step: int, epoch: int) -> None:
        if self.plan.drop_last and self._length(epoch) < self._size(step):
            raise UsageError(
                f"With drop_last, an epoch is too short for the global batch of step {step}, so nothing would be "
                "left. Lower global_batch, or pass drop_last=False."
            )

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
