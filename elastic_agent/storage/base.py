"""The interface that S3 and folders both implement."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, Protocol

from elastic_agent.protocol.errors import ElasticError, UsageError


class Unfinished(NamedTuple):
    """A write that is under way or was aborted: a multipart upload, or a partial file."""

    key: str
    upload: str = ""


class Storage(Protocol):
    """Keys are relative paths. A write appears whole or not at all. Failures raise StorageError."""

    url: str

    def put(self, key: str, data: bytes, *, replace: bool = True) -> None:
        """Without `replace`, raises KeyExists if the key holds other bytes."""

    def put_chunks(self, key: str, chunks: Iterable[bytes | memoryview], most: int) -> None:
        """Stores at most `most` bytes. Each chunk is copied before the next is taken. An error stores nothing.

        The store does not verify the bytes, so the caller must keep a checksum.
        """

    def get(self, key: str) -> bytes: ...

    def get_range(self, key: str, offset: int, length: int) -> bytes:
        """Returns fewer bytes if the object ends sooner."""

    def upload(self, key: str, file: Path) -> None: ...

    def download(self, key: str, file: Path) -> None: ...

    def keys(self, folder: str) -> list[str]:
        """Every key below the folder, sorted."""

    def delete(self, keys: Iterable[str]) -> None: ...

    def unfinished(self) -> list[Unfinished]: ...

    def abort(self, write: Unfinished) -> None: ...


def check_key(key: str) -> str:
    """Some keys come from stored records, which whoever can write to storage may have changed."""
    if key.startswith("/") or ".." in key.split("/") or "\0" in key:
        raise ElasticError(f"The job's record names {key!r}, which is outside the job's storage.")
    return key


def lacks_conditional_writes(url: str, sign: str) -> UsageError:
    return UsageError(
        f"{url} does not support conditional writes ({sign}), so two clusters could write over each other's work. "
        "Give --storage a store that honours If-None-Match, such as Amazon S3 or MinIO, "
        "or a folder on a file system with hard links."
    )
