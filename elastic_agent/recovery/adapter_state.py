"""Serializes the state that a framework's adapter saves, so that loading it runs no code."""

from __future__ import annotations

import io
import pickle
import tempfile
from pathlib import Path
from typing import Any

import numpy
import torch

from elastic_agent.protocol.errors import UsageError

# Learning rates and best scores are often NumPy's numbers.
_NUMPY: list[Any] = [
    numpy.float64(0).__reduce__()[0],
    numpy.empty(0).__reduce__()[0],
    numpy.ndarray,
    numpy.dtype,
    *(type(numpy.dtype(code)) for code in "?bhilBHILefd"),
]


def unloadable(value: object) -> str:
    """Names the parts of the value that `load` would refuse, or returns "". No tensor's data is written."""
    with tempfile.TemporaryFile() as file, torch.serialization.safe_globals(_NUMPY):
        try:
            with torch.serialization.skip_data():
                torch.save(value, file)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            return f"something that cannot be pickled ({error})"
        file.seek(0)
        return ", ".join(sorted(torch.serialization.get_unsafe_globals_in_checkpoint(file)))


def dump(value: object, what: str) -> bytes:
    """Returns what `torch.save` writes. If that could not be loaded, the error calls the value `what`."""
    if cause := unloadable(value):
        raise UsageError(
            f"{what} cannot be loaded without running code ({cause}). "
            "Keep only tensors, numbers, strings, lists and dictionaries in it."
        )
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def load(source: Path | bytes) -> Any:
    """Loads to the CPU. A file is mapped into memory, so the ranks of a node share its pages."""
    file = source if isinstance(source, Path) else io.BytesIO(source)
    with torch.serialization.safe_globals(_NUMPY):
        return torch.load(file, map_location="cpu", weights_only=True, mmap=isinstance(source, Path))
