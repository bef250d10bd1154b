"""Reads a set of files as a stream. Each is cut into blocks that can be read alone, and a window has several blocks."""

from __future__ import annotations

import bisect
import itertools
import json
import os
from abc import abstractmethod
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait

from elastic_agent.data import seeds
from elastic_agent.data.shuffle import Permutation
from elastic_agent.data.streams.source import Cursor, Rows, Source, Window
from elastic_agent.storage.files import File, files_at

REQUESTS_AT_ONCE = 8


class Shards(Source):
    def __init__(self, place: str, shards: list[File], buffer_bytes: int, seed: int | None) -> None:
        """Without a `seed`, the blocks are read in order."""
        self._place, self._shards, self._buffer_bytes, self._seed = place, shards, buffer_bytes, seed
        self._files, self._process = files_at(place), os.getpid()
        self._firsts = [0, *itertools.accumulate(self._count_blocks())]

    @abstractmethod
    def _count_blocks(self) -> list[int]:
        """Returns the number of blocks in each shard."""

    @abstractmethod
    def _size(self, shard: int, block: int) -> int: ...

    @abstractmethod
    def _read_block(self, shard: int, block: int) -> Rows: ...

    def read(self, cursor: Cursor) -> Window:
        if self._process != os.getpid():  # A forked process cannot share its parent's connections.
            self._files, self._process = files_at(self._place), os.getpid()
        count = self._firsts[-1]
        order = range(count) if self._seed is None else Permutation(count, seeds.derive(self._seed, cursor.epoch))
        blocks, size, number = [], 0, cursor.number
        while number < count and size < self._buffer_bytes:
            shard = bisect.bisect(self._firsts, order[number]) - 1
            blocks.append((shard, order[number] - self._firsts[shard]))
            size, number = size + self._size(*blocks[-1]), number + 1
        with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
            reads = [pool.submit(self._read_block, *block) for block in sorted(blocks)]
            wait(reads, return_when=FIRST_EXCEPTION)
            pool.shutdown(cancel_futures=True)
        # Reads start in order, so the failure is raised before any read that it cancelled.
        parts = [read.result() for read in reads]
        return Window(parts, Cursor(cursor.epoch, number) if number < count else Cursor(cursor.epoch + 1))

    def identity(self) -> str:
        return json.dumps({shard.name: [shard.size, shard.checksum] for shard in self._shards})

    def difference(self, identity: str) -> str | None:
        before, now = json.loads(identity), json.loads(self.identity())
        changes = []
        for name in sorted(before.keys() | now.keys()):
            if name not in before or name not in now:
                changes.append(f"{name} is {'new' if name in now else 'missing'}")
            elif before[name][0] != now[name][0]:
                changes.append(f"{name} has {now[name][0]} bytes, not {before[name][0]}")
            elif before[name] != now[name]:
                changes.append(f"{name} has other contents")
        more = f"; and {len(changes) - 3} more" if len(changes) > 3 else ""
        return f"in {self._place}, {'; '.join(changes[:3])}{more}" if changes else None
