"""Keeps `print` from raising when the node's disk is full, since the script's output goes to files there."""

from __future__ import annotations

import errno
import io
import sys
from typing import Any


class _Lossy(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            return len(data)


def drop_output_that_does_not_fit() -> None:
    for name in ("stdout", "stderr"):
        old = getattr(sys, name)
        raw = _Lossy(old.fileno(), "w", closefd=False)
        raw.name = old.name
        new = io.TextIOWrapper(raw, old.encoding, old.errors, write_through=True)
        new.mode = "w"  # type: ignore[misc]
        setattr(sys, name, new)
