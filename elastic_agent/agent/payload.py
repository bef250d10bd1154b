"""Carries a submitted function and its arguments, of any size, to a job's workers through Ray's object store."""

from __future__ import annotations

import io
from pathlib import Path
from typing import Any

import ray

from elastic_agent.filesync.node_state import locked
from elastic_agent.protocol.errors import ElasticError
from elastic_agent.protocol.versions import OUTPUTS

# This variable names the folder in which a worker finds each object, as a file for `torch.load`.
PAYLOAD_VARIABLE = "ELASTIC_TRAIN_PAYLOAD"
# Small parts pass through a store of any size, and no copy of the whole is ever in memory.
PART_BYTES = 16 * 2**20

Payload = dict[str, list["ray.ObjectRef[bytes]"]]


class _Parts(io.RawIOBase):
    def __init__(self) -> None:
        self.references: list[Any] = []
        self._pending = bytearray()

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B")
        for start in range(0, len(view), PART_BYTES):
            self._pending += view[start : start + PART_BYTES]
            if len(self._pending) >= PART_BYTES:
                self.flush()
        return len(view)

    def flush(self) -> None:
        if self._pending:
            self.references.append(ray.put(bytes(self._pending)))
            self._pending.clear()


def returned_name(checksum: str) -> str:
    """Returns the name of the job's file that holds what its function returned."""
    return f"{OUTPUTS}/returned-{checksum}.pt"


def dump(value: object, file: Any) -> None:
    import torch  # The head, which imports this module, needs none.

    torch.save(value, file, pickle_module=ray.cloudpickle, pickle_protocol=5)


def put(value: object) -> list[Any]:
    parts = _Parts()
    try:
        dump(value, parts)
    except (TypeError, ray.cloudpickle.pickle.PicklingError) as error:
        raise ElasticError(
            f"The function or its arguments cannot be sent to the workers: {error}. Create that inside the function."
        ) from error
    parts.flush()
    return parts.references


def fetch(payload: Payload, folder: Path) -> None:
    """Writes each object to a file, once for all the agents that share the folder."""
    with locked(folder / "fetching"):
        for name, references in payload.items():
            if not (folder / name).exists():
                with (partial := folder / "partial").open("wb") as file:
                    for reference in references:
                        file.write(ray.get(reference))
                partial.replace(folder / name)
