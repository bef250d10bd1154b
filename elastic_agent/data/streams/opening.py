"""Opens the right kind of source for what the user gave to `elastic_agent.stream()`, and checks its options."""

from __future__ import annotations

import fnmatch
import os
import re
from importlib.util import find_spec

from torch.utils.data import IterableDataset

from elastic_agent.data.streams.iterable import IterableSource
from elastic_agent.data.streams.jsonl import JsonLines
from elastic_agent.data.streams.outages import OutagePolicy
from elastic_agent.data.streams.source import Source, Stream
from elastic_agent.protocol.errors import UsageError
from elastic_agent.storage.files import files_at

_BUFFER_BYTES = 64 * 2**20
_BUFFER_ROWS = 1000
_COMPRESSED = r"\.(gz|zst|zstd|bz2|xz|lz4|zip)"
# Compressed files match too, so that they are refused and not silently skipped.
_SHARD = re.compile(rf"\.(parquet|jsonl|ndjson|(jsonl?|ndjson){_COMPRESSED})$", re.IGNORECASE)


def open_source(stream: Stream, seed: int, shuffle: bool, outages: OutagePolicy) -> Source:
    if isinstance(stream.source, str | os.PathLike):
        _refuse("buffer_rows", stream.buffer_rows, "an IterableDataset")
        return outages.persist(lambda: _open_shards(stream, seed if shuffle else None))
    if not isinstance(stream.source, IterableDataset):
        raise UsageError(
            "elastic_agent.stream() takes a folder, a file, a pattern or an IterableDataset, "
            f"not a {type(stream.source).__name__}."
        )
    _refuse("buffer_bytes", stream.buffer_bytes, "shards")
    _refuse("substitute", stream.substitute, "shards")
    _refuse("columns", stream.columns, "Parquet")
    source = IterableSource(stream.source, stream.buffer_rows or _BUFFER_ROWS, seed, shuffle)
    outages.persist(source.rehearse_resume)
    if source.replays:
        outages.warn(
            f"{type(stream.source).__name__} has no state_dict() and load_state_dict(), so after each join or resume "
            "it is read again from the start of the epoch, while training waits."
        )
    return source


def _open_shards(stream: Stream, seed: int | None) -> Source:
    given, buffer_bytes = os.fspath(stream.source), stream.buffer_bytes or _BUFFER_BYTES
    if "://" in given and not given.startswith("s3://"):
        raise UsageError(f"{given} is neither an s3:// URL nor a path. For other places, use a Hugging Face dataset.")
    place, pattern = given, None
    if (wildcard := re.search(r"[^/]*[*?[]", given)) and not os.path.exists(given):
        place, pattern = given[: wildcard.start()] or ".", given[wildcard.start() :].replace("**/", "*")

    def wanted(name: str) -> bool:
        if any(part.startswith((".", "_")) for part in name.split("/")):  # Spark and macOS leave such files.
            return False
        return fnmatch.fnmatchcase(name, pattern) if pattern else bool(_SHARD.search(name))

    shards = sorted(files_at(place).find(wanted))
    if not shards:
        raise UsageError(
            f"There are no shards at {given}. A folder is searched for .jsonl, .ndjson and .parquet files. "
            "Give others as a pattern, such as FOLDER/*.json."
        )
    if packed := [shard for shard in shards if re.search(f"{_COMPRESSED}$", shard.name, re.IGNORECASE)]:
        raise UsageError(
            f"{packed[0].url} is compressed, so it cannot be read from the middle. Unpack it, convert it to Parquet, "
            "or open it as a Hugging Face streaming dataset."
        )
    kinds = {shard.name.lower().endswith(".parquet"): shard.name for shard in shards}
    if len(kinds) > 1:
        raise UsageError(f"{given} holds both {kinds[True]} and {kinds[False]}. Choose one kind with a pattern.")
    if False in kinds:
        _refuse("columns", stream.columns, "Parquet")
        return JsonLines(place, shards, buffer_bytes, seed)
    if find_spec("pyarrow") is None:
        raise UsageError(
            "Parquet needs pyarrow, which this node does not have. Run `pip install 'elastic-train[parquet]'` there, "
            "or list pyarrow in --requirements."
        )
    from elastic_agent.data.streams.parquet import Parquet

    columns = [stream.columns] if isinstance(stream.columns, str) else stream.columns
    return Parquet(place, shards, buffer_bytes, seed, list(columns) if columns else None)


def _refuse(option: str, value: object, kind: str) -> None:
    if value is not None:
        raise UsageError(f"elastic_agent.stream() takes {option}= only for {kind}.")
