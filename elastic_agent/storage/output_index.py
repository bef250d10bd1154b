"""Reads the files from `job.output_dir` of a job whose manifests have format 1 or 2. Each run had an index of them."""

from __future__ import annotations

import re
from typing import TypeVar

from elastic_agent.protocol.base import Stored
from elastic_agent.protocol.errors import MissingKey, StorageError
from elastic_agent.protocol.manifest import CheckpointId
from elastic_agent.protocol.versions import OUTPUTS, Files, SyncedFile
from elastic_agent.storage.base import Storage
from elastic_agent.storage.fence import read_fence

KEY = re.compile(r"outputs/[0-9a-f]{32}")
_INDEX = re.compile(r"runs/(\d+)/outputs(?:-(.*))?\.json")


class OutputIndex(Stored):
    keys: dict[str, str]


class LastOutputs(OutputIndex):
    """What cut-off workers added to their run's index. An entry counts while the index has the key that it replaces."""

    replaces: dict[str, str]


Index = TypeVar("Index", bound=OutputIndex)


def files(storage: Storage) -> Files:
    return {f"{OUTPUTS}/{path}": SyncedFile(key=key) for path, key in read(storage).items()}


def read(storage: Storage) -> dict[str, str]:
    """The storage key of each output file's newest version."""
    fence, indexes = read_fence(storage), [*filter(None, map(_INDEX.fullmatch, storage.keys("runs")))]
    keys = dict(fence.outputs)
    for run in sorted({int(match[1]) for match in indexes if not fence.voids_outputs(int(match[1]))}):
        try:
            keys |= (index := _read_index(storage, f"runs/{run:06d}/outputs.json", OutputIndex).keys)
        except MissingKey:
            index = {}
        added = {
            checkpoint.order: match[0]
            for match in indexes
            if int(match[1]) == run and (checkpoint := CheckpointId.from_folder(match[2] or ""))
        }
        for order in sorted(added):
            last = _read_index(storage, added[order], LastOutputs)
            keys |= {path: key for path, key in last.keys.items() if index.get(path) == last.replaces.get(path)}
    return keys


def _read_index(storage: Storage, key: str, kind: type[Index]) -> Index:
    try:
        return kind.from_json(storage.get(key))
    except ValueError as error:
        raise StorageError(f"cannot read {storage.url}/{key} (it is damaged: restore or remove it)") from error
