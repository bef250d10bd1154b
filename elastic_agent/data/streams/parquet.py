"""Reads Parquet files as a stream. A block is a row group."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import pyarrow
import pyarrow.parquet

from elastic_agent.data.streams.shards import REQUESTS_AT_ONCE, Shards
from elastic_agent.protocol.errors import UsageError
from elastic_agent.storage.files import File, Files


class _Group(NamedTuple):
    first_row: int
    size: int


class _ParquetRow(NamedTuple):
    shard: int
    number: int
    values: dict[str, Any] | Exception


class _Table:
    def __init__(self, shard: int, first_row: int, table: Any) -> None:
        self._shard, self._first_row, self._table = shard, first_row, table

    def __len__(self) -> int:
        return len(self._table)

    def __getitem__(self, index: int) -> _ParquetRow:
        # Convert the row here, since sending a slice to a loading process would send its whole table.
        try:
            values = self._table.slice(index, 1).to_pylist()[0]
        except (ValueError, OverflowError) as error:
            values = error
        return _ParquetRow(self._shard, self._first_row + index, values)


class _Ranged(io.RawIOBase):
    """A seekable file for pyarrow, which fetches only the ranges that pyarrow reads."""

    def __init__(self, files: Files, file: File) -> None:
        self._files, self._file, self._at = files, file, 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = offset + (0, self._at, self._file.size)[whence]
        return self._at

    def read(self, size: int = -1) -> bytes:
        data = self._files.read(self._file, self._at, self._file.size if size < 0 else self._at + size)
        self._at += len(data)
        return data


class Parquet(Shards):
    def __init__(
        self, place: str, shards: list[File], buffer_bytes: int, seed: int | None, columns: list[str] | None
    ) -> None:
        self._columns = columns
        super().__init__(place, shards, buffer_bytes, seed)

    @property
    def description(self) -> str:
        return f"Parquet with buffer_bytes={self._buffer_bytes}"

    def parse(self, row: _ParquetRow) -> Any:
        if isinstance(row.values, Exception):
            raise ValueError(f"a value cannot be read ({row.values})")
        return row.values

    def locate(self, row: _ParquetRow) -> str:
        return f"{self._shards[row.shard].url}, row {row.number + 1}"

    def _count_blocks(self) -> list[int]:
        with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
            self._groups = list(pool.map(self._read_footer, self._shards))
        return [len(groups) for groups in self._groups]

    def _size(self, shard: int, block: int) -> int:
        return self._groups[shard][block].size

    def _read_footer(self, shard: File) -> list[_Group]:
        with self._open(shard, shard.url) as file:
            names = file.schema_arrow.names
            if missing := [column for column in self._columns or () if column not in names]:
                raise UsageError(f"{shard.url} has no column {missing[0]!r}. It has {names}.")
            groups, rows = [], 0
            for group in map(file.metadata.row_group, range(file.num_row_groups)):
                groups.append(_Group(rows, group.total_byte_size))
                rows += group.num_rows
            return groups

    def _read_block(self, shard: int, block: int) -> _Table:
        first_row = self._groups[shard][block].first_row
        place = f"The row group that begins at {self.locate(_ParquetRow(shard, first_row, {}))},"
        with self._open(self._shards[shard], place) as file:
            return _Table(shard, first_row, file.read_row_group(block, self._columns, use_threads=False))

    @contextlib.contextmanager
    def _open(self, shard: File, place: str) -> Iterator[Any]:
        try:
            ranged = _Ranged(self._files, shard)
            yield pyarrow.parquet.ParquetFile(ranged, pre_buffer=False, page_checksum_verification=True)
        except MemoryError:
            raise
        except (pyarrow.ArrowException, OSError) as error:  # A StorageError is neither, so it is still retried.
            raise UsageError(f"{place} is not valid Parquet ({str(error).strip()}). Write the file again.") from error
