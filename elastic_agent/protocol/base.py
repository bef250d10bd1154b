"""The base of every message and stored record."""

from __future__ import annotations

import hashlib
import json
from typing import ClassVar, Self

from pydantic import BaseModel, ConfigDict

from elastic_agent.protocol.errors import DamagedCheckpoint, ElasticError


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    def to_json(self) -> bytes:
        # Not pydantic's writer: that one refuses lone surrogates, which file names and arguments may hold.
        return json.dumps(self.model_dump(), separators=(",", ":")).encode()

    @classmethod
    def from_json(cls, data: bytes | str) -> Self:
        return cls.model_validate(json.loads(data))


class Stored(Frozen):
    """A record that outlives the release that wrote it."""

    FORMAT: ClassVar[int] = 1
    format: int = FORMAT

    @classmethod
    def from_json(cls, data: bytes | str) -> Self:
        fields = json.loads(data)
        found = fields.get("format") if isinstance(fields, dict) else None
        if isinstance(found, int) and found > cls.FORMAT:
            raise ElasticError(
                f"This job is stored in format {found}, and this release reads up to format {cls.FORMAT}. "
                "Upgrade elastic-train."
            )
        return cls.model_validate(fields)


class Sealed(Stored):
    """A stored record with a checksum of its own."""

    sha256: str = ""

    def seal(self) -> bytes:
        return self.model_copy(update={"sha256": _checksum(self.to_json())}).to_json()

    @classmethod
    def unseal(cls, data: bytes) -> Self:
        try:
            # Before the format is looked at, so that a flipped digit is not taken for a newer release.
            if json.loads(data)["sha256"] != _checksum(data):
                raise DamagedCheckpoint("its manifest fails its checksum")
            return cls.from_json(data)
        except (ValueError, KeyError, TypeError) as error:
            raise DamagedCheckpoint("its manifest is unreadable") from error


def _checksum(record: bytes) -> str:
    # Taken over the stored fields, so that it still holds when a later release adds some.
    fields = json.loads(record) | {"sha256": ""}
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()
