"""Reads JSON Lines files as a stream. A block is a range of bytes, and holds the lines that begin in that range."""

from __future__ import annotations

import json
from array import array
from typing import Any, NamedTuple

from elastic_agent.data.streams.shards import Shards
from elastic_agent.protocol.errors import UsageError

LONGEST_LINE = 16 * 2**20
_BLOCKS_IN_WINDOW = 64
_WORTH_A_REQUEST = 2**16
_BLANK = b" \t\r\xef\xbb\xbf"  # Whitespace, and the bytes of a byte order mark.


class _Line(NamedTuple):
    shard: int
    offset: int
    text: bytes


class _Lines:
    def __init__(self, shard: int, offset: int, data: bytes) -> None:
        self._shard, self._offset, self._data = shard, offset, data + b"\n"
        self._starts, at = array("q"), 0
        for line in data.split(b"\n"):
            if line.lstrip(_BLANK):
                self._starts.append(at)
            at += len(line) + 1

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: int) -> _Line:
        start = self._starts[index]
        return _Line(self._shard, self._offset + start, self._data[start : self._data.index(b"\n", start)])


class JsonLines(Shards):
    @property
    def description(self) -> str:
        return f"JSON Lines with buffer_bytes={self._buffer_bytes}"

    @property
    def _block_bytes(self) -> int:
        least = min(_WORTH_A_REQUEST, self._buffer_bytes // 2 + 1)
        # A block is no longer than the longest allowed line, so only its last line can be too long.
        return min(max(least, self._buffer_bytes // _BLOCKS_IN_WINDOW), LONGEST_LINE)

    def parse(self, row: _Line) -> Any:
        try:
            return json.loads(row.text.decode("utf-8-sig"))
        except json.JSONDecodeError as error:
            if b"\0" in row.text:  # Most UTF-16 text decodes as UTF-8 without an error.
                raise ValueError("it is not UTF-8 text") from None
            # json's own message would always say "line 1".
            raise ValueError(f"it is not one JSON value ({error.msg}: column {error.pos + 1})") from None
        except UnicodeDecodeError:
            raise ValueError("it is not UTF-8") from None

    def locate(self, row: _Line) -> str:
        file = self._shards[row.shard]
        starts = range(0, row.offset, LONGEST_LINE)
        before = sum(self._files.read(file, at, min(at + LONGEST_LINE, row.offset)).count(b"\n") for at in starts)
        return f"{file.url}, line {before + 1}"

    def _count_blocks(self) -> list[int]:
        return [-(-shard.size // self._block_bytes) for shard in self._shards]

    def _size(self, shard: int, block: int) -> int:
        return min(self._block_bytes, self._shards[shard].size - block * self._block_bytes)

    def _read_block(self, shard: int, block: int) -> _Lines:
        file, start = self._shards[shard], block * self._block_bytes
        # Read one byte before the block too, to see whether a line begins at the block's first byte.
        origin, more = max(0, start - 1), max(128, self._block_bytes // 32)
        last = start + self._size(shard, block) - 1 - origin
        data = self._files.read(file, origin, origin + last + more)
        last_line = data.rfind(b"\n", 0, last) + 1
        # Read on to the end of the last line, even if it began in an earlier block, so that a file with no line ends is
        # refused whichever block is read first.
        while (end := data.find(b"\n", last)) < 0 and len(data) - last_line <= LONGEST_LINE:
            if origin + len(data) >= file.size:
                break
            more *= 4
            stop = min(len(data) + more, last_line + LONGEST_LINE + 1)
            data += self._files.read(file, origin + len(data), origin + stop)
        end = len(data) if end < 0 else end
        if end - last_line > LONGEST_LINE:
            raise self._too_long(shard, origin + last_line)
        if start and not last_line:
            return _Lines(shard, start, b"")
        first = data.index(b"\n") + 1 if start else 0
        return _Lines(shard, origin + first, data[first:end])

    def _too_long(self, shard: int, offset: int) -> UsageError:
        near = offset <= 4 * LONGEST_LINE  # Finding the line's number means reading everything before it.
        place = self.locate(_Line(shard, offset, b"")) if near else f"{self._shards[shard].url}, at byte {offset}"
        return UsageError(
            f"{place}: the line is longer than the limit of {LONGEST_LINE // 2**20} MiB. "
            "Write one JSON value on each line, and use Parquet for larger rows."
        )
