"""Looks up the frozen rows that the newest checkpoint has, so that the next one can refer to them."""

from __future__ import annotations

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

from elastic_agent.checkpoint import catalog
from elastic_agent.checkpoint.shards import RowRange
from elastic_agent.protocol.errors import DamagedCheckpoint
from elastic_agent.protocol.manifest import CheckpointId, FrozenRows, Layout, Manifest, SharedPiece
from elastic_agent.storage import Storage
from elastic_agent.storage.fence import read_fence


class RowsKey(NamedTuple):
    """Names the same rows in any checkpoint, which a tensor's index does not."""

    tensor: tuple[str, str, tuple[int, ...]]  # Its name, dtype and shape.
    first: int
    rows: int


def key_of(layout: Layout, rows: RowRange) -> RowsKey:
    entry = layout.tensors[rows.tensor]
    return RowsKey((entry.name, entry.dtype, entry.shape), rows.first, rows.count)


class StoredRows:
    """`keys` are those that storage has. Rows in any other file are left out, so that they are written again."""

    def __init__(self, manifest: Manifest | None = None, keys: Collection[str] = ()) -> None:
        self.manifest = manifest
        self.changed: set[str] = set()  # The names of the tensors that have not always been frozen.
        self._by_tensor: dict[object, dict[tuple[int, int], FrozenRows]] = defaultdict(dict)
        self._well_used: set[str] = set()
        if not manifest:
            return
        entries = manifest.layout.tensors
        self.changed = {entry.name for entry in entries if entry.role == "trained" and manifest.format >= 5}
        self.changed |= {entries[each.tensor].name for each in manifest.frozen if each.changed}
        for each in sorted(manifest.frozen, key=lambda each: each.first_row):
            if all(catalog.key_of(manifest.checkpoint, piece.file) in keys for piece in each.pieces):
                key = key_of(manifest.layout, RowRange(each.tensor, each.first_row, each.rows))
                self._by_tensor[key.tensor][key.first, key.rows] = each
        for file in manifest.shared_files:
            if 2 * sum({piece.offset: piece.length for piece in file.pieces}.values()) >= file.size:
                self._well_used.add(file.file)

    @classmethod
    def newest(cls, storage: Storage) -> StoredRows:
        """Has no rows if a reader has found damage in the newest checkpoint, which may be in its frozen rows."""
        attempts, fence = catalog.attempts(storage), read_fence(storage)
        newest = next(itertools.filterfalse(fence.abandons, catalog.whole(attempts, fence)), None)
        if newest:
            with contextlib.suppress(DamagedCheckpoint):
                manifest, keys = catalog.read_manifest(storage, newest), set(itertools.chain(*attempts.values()))
                return cls(manifest, () if catalog.is_marked(manifest, keys) else keys)
        return cls()

    @classmethod
    def pinned(cls, storage: Storage, attempt: CheckpointId) -> StoredRows:
        """Like `newest`, and no pruning removes these rows while `attempt` may still be committed."""
        while (found := cls.newest(storage)).manifest and found.manifest.frozen:
            catalog.pin(storage, attempt, found.manifest)
            source = found.manifest.checkpoint
            if catalog.key_of(source, catalog.MANIFEST) in storage.keys(f"checkpoints/{source.folder}"):
                break
        return found

    def exactly(self, key: RowsKey) -> FrozenRows | None:
        return self._by_tensor[key.tensor].get((key.first, key.rows))

    def reusable(self, key: RowsKey) -> FrozenRows | None:
        """Leaves out rows in a file that is mostly unused. They are written again, so that the file can go."""
        found = self.exactly(key)
        return found if found and all(piece.file in self._well_used for piece in found.pieces) else None

    def may_equal(self, key: RowsKey) -> bool:
        """Whether the rows are stored, and did not change just before the newest checkpoint, as an average's do."""
        own = f"{self.manifest.checkpoint.folder}/" if self.manifest and key.tensor[0] in self.changed else None
        return bool(parts := self.covering(key)) and not (own and any(part.file.startswith(own) for part in parts))

    def covering(self, key: RowsKey) -> list[SharedPiece]:
        """Returns the parts of stored pieces that make up the rows, or nothing if they are not all worth keeping."""
        parts: list[SharedPiece] = []
        reached, end = key.first, key.first + key.rows
        for piece in (piece for each in self._by_tensor[key.tensor].values() for piece in each.pieces):
            last = min(end, piece.first_row + piece.rows)
            if piece.first_row <= reached < last and piece.file in self._well_used:
                same = parts and (parts[-1].file, parts[-1].offset) == (piece.file, piece.offset)
                # Equal pieces of two ranks share a file, so only their stored rows tell them apart.
                same = same and parts[-1].stored_first_row == piece.stored_first_row
                first = parts.pop().first_row if same else reached
                parts.append(piece.model_copy(update={"first_row": first, "rows": last - first}))
                reached = last
        return parts if reached == end else []
