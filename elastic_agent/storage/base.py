from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Protocol


class Storage(Protocol):
    """Keys are relative paths. A write appears whole or not at all. Failures raise StorageError."""

    url: str

    def put(self, key: str, data: bytes, *, replace: bool = True) -> None:
        """Without `replace`, raises KeyExists if the key holds other bytes."""

    def get(self, key: str) -> bytes: ...

    def upload(self, key: str, file: Path) -> None: ...

    def download(self, key: str, file: Path) -> None: ...

    def keys(self, folder: str) -> list[str]:
        """Every key below the folder, sorted."""

    def delete(self, keys: Iterable[str]) -> None: ...
