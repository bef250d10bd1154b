"""What `submit` sent and what it left behind. The list travels in the working folder, and holds no secret."""

from __future__ import annotations

from pathlib import Path

from elastic_agent.protocol.base import Frozen

INVENTORY_FILE = ".elastic-train"


class LeftOut(Frozen):
    """A file or folder that the script would find on the submitting machine, and does not on a worker."""

    reason: str
    contents: tuple[str, ...] = ()  # The paths in it, as far as they were listed.
    unlisted: tuple[str, ...] = ()  # Folders in it that were not listed, and so may hold anything.


class Inventory(Frozen):
    """Paths start at the working folder. A fingerprint is a digest under a key that never leaves its machine."""

    origin: str = ""
    folders: tuple[str, ...] = ()
    public: dict[str, str] = {}  # noqa: RUF012 (the SHA-256 of each file that is stored)
    private: dict[str, str] = {}  # noqa: RUF012 (the fingerprint of each file that only the cluster gets)
    secret: tuple[str, ...] = ()  # Private files whose every value is kept out of the log.
    left_out: dict[str, LeftOut] = {}  # noqa: RUF012
    env: dict[str, str] = {}  # noqa: RUF012 (the fingerprint of each --env value)
    key_id: str = ""

    @classmethod
    def read(cls, folder: Path) -> Inventory | None:
        file = folder / INVENTORY_FILE
        return cls.from_json(file.read_bytes()) if file.is_file() else None
