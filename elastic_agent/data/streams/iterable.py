"""Reads an IterableDataset as a stream. It seeks with `load_state_dict`, or else by replaying the epoch."""

from __future__ import annotations

import copy
import hashlib
import io
import itertools
import pickle
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from elastic_agent import waits
from elastic_agent.checkpoint import tree
from elastic_agent.checkpoint.stateful import has_state_dict
from elastic_agent.data import seeds
from elastic_agent.data.streams.source import Cursor, Source, Window
from elastic_agent.protocol.batches import DataDigest
from elastic_agent.protocol.errors import StorageError, UsageError

_TRIAL_ROWS = 4
_COMPARED_ITEMS = 64

# A row's number in its epoch, and the row pickled, so that neither the dataset nor an aborted step can mutate it.
_Row = tuple[int, bytes]


class IterableSource(Source):
    def __init__(self, dataset: Any, buffer_rows: int, seed: int, shuffle: bool) -> None:
        self._buffer_rows, self._seed, self._shuffle = buffer_rows, seed, shuffle
        # A Hugging Face dataset reports the state of its latest iterator, which may be the script's, so use a copy.
        self._hugging_face = hasattr(dataset, "_ex_iterable")
        self._dataset = copy.deepcopy(dataset) if self._hugging_face else dataset
        self._name = type(dataset).__name__
        self.replays = not has_state_dict(dataset)
        self._fresh = {} if self._hugging_face else self._state()
        self._open: tuple[tuple[int, int], Iterator[Any]] | None = None

    @property
    def description(self) -> str:
        return f"an iterable {'without' if self.replays else 'with'} state_dict and buffer_rows={self._buffer_rows}"

    def rehearse_resume(self) -> None:
        """Rehearses a resume on a few rows, and raises UsageError if a real one would repeat or skip rows."""

        def summary(window: Window) -> DataDigest:
            self._open = None
            return summarize([window[index] for index in range(len(window))])

        if _has_shuffle_buffer(getattr(self._dataset, "_ex_iterable", None)):
            raise UsageError(
                "Hugging Face's .shuffle() leaves its buffer out of state_dict(), so a preemption would skip rows. "
                "Remove it: job.steps() shuffles the shards, and the rows within each buffer_rows."
            )
        first = self._read(Cursor(0), _TRIAL_ROWS)
        tree.split({"stream": first.following.state})
        second = summary(self._read(first.following, _TRIAL_ROWS))
        self._digest = summary(first)
        if not self._digest.matches(summary(self._read(Cursor(0), _TRIAL_ROWS))):
            raise UsageError(
                f"{self._name} gives other rows each time it is read from the start, so a preemption would repeat "
                "some and skip others. Take its order from set_epoch(), or from the global random generators."
            )
        if not second.matches(summary(self._read(first.following, _TRIAL_ROWS))):
            raise UsageError(
                f"After load_state_dict(), {self._name} does not go on with the row that was next, so a preemption "
                "would repeat or skip rows. Move its position on before the `yield`, and remove any shuffle "
                "buffer, since job.steps() shuffles."
            )

    def read(self, cursor: Cursor) -> Window:
        return self._read(cursor, self._buffer_rows)

    def parse(self, row: _Row) -> Any:
        return pickle.loads(row[1])

    def locate(self, row: _Row) -> str:
        return f"{self._name}, row {row[0] + 1} of its epoch"

    def digest(self) -> DataDigest:
        return self._digest

    def identity(self) -> str:
        return self._digest.to_json().decode()

    def difference(self, identity: str) -> str | None:
        return None if self._digest.matches(DataDigest.from_json(identity)) else f"{self._name} begins with other rows"

    def _read(self, cursor: Cursor, count: int) -> Window:
        opened, self._open = self._open, None
        try:
            iterator = opened[1] if opened and opened[0] == cursor[:2] else self._seek(cursor, count)
            self._seed_window(cursor.epoch, cursor.number)
            rows = list(enumerate(map(_pickled, itertools.islice(iterator, count)), cursor.number * count))
        except FileNotFoundError:
            raise
        except OSError as error:
            raise StorageError(f"{self._name} raised {error!r}") from error
        if len(rows) < count:
            return Window([rows], Cursor(cursor.epoch + 1))
        self._open = (cursor.epoch, cursor.number + 1), iterator
        return Window([rows], Cursor(cursor.epoch, cursor.number + 1, self._state()))

    def _seek(self, cursor: Cursor, count: int) -> Iterator[Any]:
        dataset = self._dataset
        seeds.seed_host(seeds.derive(self._seed, "open", cursor.epoch))
        if not self.replays:
            dataset.load_state_dict(copy.deepcopy(self._fresh))
        if self._hugging_face:
            # Hugging Face uses the epoch as the seed for the order of shards, and does not shuffle them for 0.
            dataset.set_epoch(self._shuffle * (1 + seeds.derive(self._seed, cursor.epoch) % 2**31))
        elif hasattr(dataset, "set_epoch"):
            dataset.set_epoch(cursor.epoch)
        if cursor.number and not self.replays:
            dataset.load_state_dict(copy.deepcopy(cursor.state))
        iterator: Iterator[Any] = iter(dataset)
        if self.replays and cursor.number:
            self._replay(iterator, cursor, count)
        return iterator

    def _replay(self, iterator: Iterator[Any], cursor: Cursor, count: int) -> None:
        total = cursor.number * count
        try:
            for number in range(cursor.number):
                self._seed_window(cursor.epoch, number)
                for done, _ in enumerate(itertools.islice(iterator, count), number * count + 1):
                    waits.note_replay(done, total)
        finally:
            waits.note_replay(total, total)

    def _seed_window(self, epoch: int, number: int) -> None:
        seeds.seed_host(seeds.derive(self._seed, "read", epoch, number))

    def _state(self) -> Any:
        return None if self.replays else copy.deepcopy(self._dataset.state_dict())


def refuse_node_splitter(dataset: Any) -> None:
    """Refuses a WebDataset that splits by node. Its default splitter would raise only once a second worker joins."""
    stages = getattr(dataset, "pipeline", None)
    for stage in stages if isinstance(stages, list) else ():
        if (name := getattr(stage, "__name__", None)) in ("split_by_node", "single_node_only"):
            raise UsageError(
                f"{type(dataset).__name__} has {name} in its pipeline, but every worker must read the whole stream: "
                "job.steps() divides it among them. Give wds.WebDataset nodesplitter=None, or take that stage out."
            )


def _has_shuffle_buffer(stage: Any) -> bool:
    """Inspects Hugging Face's private pipeline, since a rehearsal on a few rows does not reveal a shuffle buffer."""
    inner = [stage.ex_iterable] if hasattr(stage, "ex_iterable") else getattr(stage, "ex_iterables", ())
    return type(stage).__name__ == "BufferShuffledExamplesIterable" or any(map(_has_shuffle_buffer, inner))


def summarize(rows: list[_Row]) -> DataDigest:
    """Digests rows: floats go into a sum that is compared with a tolerance, and everything else is hashed."""
    exact, sums = hashlib.sha256(repr([number for number, _ in rows]).encode()), []
    for leaf in _leaves([pickle.loads(data) for _, data in rows]):
        if isinstance(leaf, float):
            sums.append(abs(leaf) if abs(leaf) < 1e30 else 0.0)
        else:
            exact.update(repr(leaf).encode())
    return DataDigest(exact=exact.hexdigest(), sums=(sum(size * (1 + 1 / at) for at, size in enumerate(sums, 1)),))


def _leaves(value: Any) -> Iterator[float | int | str | bytes]:
    if isinstance(value, float | int | str | bytes):
        yield value
    elif isinstance(value, Mapping):
        for key in sorted(value, key=str):
            yield from _leaves(value[key])
    elif isinstance(value, list | tuple):
        for item in value[:: 1 + len(value) // _COMPARED_ITEMS]:
            yield from _leaves(item)
    elif isinstance(value, torch.Tensor) or tree.is_numpy(value):
        flat = (value.to_dense() if isinstance(value, torch.Tensor) else value).reshape(-1)
        yield from _leaves(flat[:: 1 + len(flat) // _COMPARED_ITEMS].tolist())


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Clones tensors, since pickling a view would include the whole of its base tensor."""
        if type(value) is torch.Tensor and value.layout == torch.strided:
            return value.detach().clone().__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return NotImplemented


def _pickled(row: Any) -> bytes:
    try:
        _Pickler(data := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(row)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise UsageError(f"A row of the stream cannot be pickled ({error}). Yield plain data.") from error
    return data.getvalue()
