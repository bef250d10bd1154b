"""The base of every message and stored record."""

from __future__ import annotations

import json
from typing import ClassVar, Self

from pydantic import BaseModel, ConfigDict

from elastic_agent.protocol.errors import ElasticError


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
