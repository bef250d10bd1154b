"""Stores the rows that no optimizer trains only when their bytes have changed. See docs/reference/formats.md.

Each rank decides for its own share, with no collective, and refers only to files that the newest checkpoint uses.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import os
import threading
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from elastic_agent.checkpoint import catalog, restore, shards
from elastic_agent.checkpoint.digest import digests
from elastic_agent.checkpoint.shards import RowRange, Snapshot, Unstaged
from elastic_agent.checkpoint.staging import Copy, Staging
from elastic_agent.checkpoint.stored_rows import RowsKey, StoredRows, key_of
from elastic_agent.protocol.errors import DamagedCheckpoint, ElasticError
from elastic_agent.protocol.manifest import CheckpointId, FrozenRows, Layout, Shard, SharedPiece
from elastic_agent.storage import Storage

# A file stays whole while any of it is used, so this bounds what a thawed layer leaves behind.
_FILE_BYTES = 2**26
# How long a snapshot waits to learn what storage has. Without an answer, it copies everything.
_LOOK_TIMEOUT = 2.0


class Changed(Exception):
    """Rows that were left out of a snapshot had to be written after all, and the script had changed them by then."""


class _Part(NamedTuple):
    """Rows of a snapshot that may be frozen. Without a `copy`, the `values` are the script's own."""

    rows: RowRange
    digest: str
    values: torch.Tensor
    copy: Copy | None


class FrozenStore:
    """Writes one rank's snapshots, and remembers enough to leave the unchanged rows out of the next one."""

    def __init__(self, storage: Storage) -> None:
        self._storage, self._stored = storage, StoredRows()
        self._last: dict[RowsKey, str] = {}  # The digests of the last snapshot that was written.
        self._changing: set[RowsKey] = set()  # Those of them that differed from the snapshot before.

    def leave_out(self, layout: Layout, pieces: Sequence[tuple[RowRange, torch.Tensor]]) -> dict[int, Unstaged]:
        """Chooses the pieces that need no copy in host memory. Call it where the copy would be made."""
        last, untrained = self._last, shards.untrained(layout)
        keys = {at: key_of(layout, rows) for at, (rows, _) in enumerate(pieces) if rows.tensor in untrained}
        steady = {at: key for at, key in keys.items() if key not in self._changing}
        unknown = sum(pieces[at][1].nbytes for at, key in steady.items() if not self._stored.reusable(key))
        if unknown >= shards.LEAST_SHARED or not last.keys() >= set(keys.values()):
            self._look()
        # The last snapshot may be committed at any moment. If it had other values, it drops the stored ones.
        known = {at: each.digest for at, key in steady.items() if (each := self._stored.reusable(key))}
        known = {at: digest for at, digest in known.items() if last.get(keys[at], digest) == digest}
        found = dict(zip(known, digests([pieces[at][1] for at in known]), strict=True))
        found = {at: digest for at, digest in found.items() if digest == known[at]}
        base, stored = _base(layout), set(found)
        new = [at for at in steady if at not in found and pieces[at][0].tensor in base]
        if new and sum(pieces[at][1].nbytes for at in new) > room():
            found |= zip(new, digests([pieces[at][1] for at in new]), strict=True)
        return {at: Unstaged(*pieces[at], digest, at in stored) for at, digest in found.items()}

    def write(self, checkpoint: CheckpointId, snapshot: Snapshot) -> Shard:
        layout, untrained = snapshot.layout, shards.untrained(snapshot.layout)
        staged = [(rows, copy) for rows, copy in snapshot.copies if rows.tensor in untrained]
        found = zip(staged, digests([copy.values for _, copy in staged]), strict=True)
        parts = [_Part(rows, digest, copy.values, copy) for (rows, copy), digest in found]
        parts += [_Part(rows, digest, values, None) for rows, values, digest, _ in snapshot.unstaged]
        if snapshot.overwritten.is_set():
            raise shards.Superseded
        frozen = self._write_frozen(checkpoint, snapshot, parts) if parts else ()
        trained = [(rows, copy) for rows, copy in snapshot.copies if rows.tensor not in untrained]
        shard = shards.write_shard(self._storage, checkpoint, dataclasses.replace(snapshot, copies=trained))
        now = {key_of(layout, part.rows): part.digest for part in parts}
        self._last, self._changing = now, {key for key, digest in now.items() if self._last.get(key, digest) != digest}
        return shard.model_copy(update={"frozen": frozen})

    def _look(self) -> None:
        def look() -> None:
            with contextlib.suppress(ElasticError):  # The upload meets the same error, and reports it.
                self._stored = StoredRows.newest(self._storage)

        (thread := threading.Thread(target=look, daemon=True)).start()
        thread.join(_LOOK_TIMEOUT)

    def _write_frozen(self, checkpoint: CheckpointId, snapshot: Snapshot, parts: list[_Part]) -> tuple[FrozenRows, ...]:
        layout, self._stored = snapshot.layout, (stored := StoredRows.pinned(self._storage, checkpoint))
        parts = sorted(parts, key=lambda part: (part.rows.tensor, part.rows.first))
        pieces: dict[RowRange, Sequence[SharedPiece]] = {}
        unequal: set[RowRange] = set()
        recut, moved = [], set()
        for part in parts:
            key = key_of(layout, part.rows)
            if not (same := stored.exactly(key)):
                recut += [part] if stored.may_equal(key) else []
            elif same.digest != part.digest:
                unequal.add(part.rows)
            elif stored.reusable(key) or not part.copy:
                pieces[part.rows] = same.pieces
            else:
                moved.add(part.rows)
        for batch in _batches(layout, recut):
            for part, digest in zip(batch, self._read_digests(stored, layout, batch), strict=False):
                if digest == part.digest:
                    pieces[part.rows] = stored.covering(key_of(layout, part.rows))
                else:
                    unequal.add(part.rows)
        # Rows that have proved steady get files of their own, which later checkpoints can then use whole.
        for steady in (True, False):
            new = [part for part in parts if part.rows not in pieces and (part.rows in moved) == steady]
            for batch in _batches(layout, new):
                pieces |= self._write_file(checkpoint, snapshot, batch)
        return tuple(
            FrozenRows(
                digest=part.digest,
                pieces=tuple(each.model_copy(update={"tensor": part.rows.tensor}) for each in pieces[part.rows]),
                changed=part.rows in unequal or layout.tensors[part.rows.tensor].name in stored.changed,
            )
            for part in parts
        )

    def _read_digests(self, stored: StoredRows, layout: Layout, parts: list[_Part]) -> list[str]:
        """After a sharded job's resize, no stored digest is of the same rows. Reading them spares writing them."""
        assert stored.manifest
        wanted = [
            dataclasses.replace(part.rows, tensor=stored.covering(key_of(layout, part.rows))[0].tensor)
            for part in parts
        ]
        with contextlib.suppress(DamagedCheckpoint):
            return digests(restore.read_rows(self._storage, stored.manifest, wanted))
        return []

    def _note_changes(self, snapshot: Snapshot, changed: _Part) -> None:
        """Has later snapshots copy all the rows that have changed since this one, so that only this one is lost."""
        now = zip(snapshot.unstaged, digests([each.values for each in snapshot.unstaged]), strict=True)
        differing = [each for each, digest in now if digest != each.digest or each.rows == changed.rows]
        before = {key_of(snapshot.layout, each.rows): each.digest for each in differing}
        self._last, self._changing = self._last | before, self._changing | before.keys()

    def _write_file(
        self, checkpoint: CheckpointId, snapshot: Snapshot, parts: list[_Part]
    ) -> dict[RowRange, list[SharedPiece]]:
        late = [part for part in parts if not part.copy]
        made = Staging().fill([part.values for part in late])[0] if late else []
        for part, digest in zip(late, digests([copy.values for copy in made]), strict=True):
            if digest != part.digest:
                self._note_changes(snapshot, part)
                name = snapshot.layout.tensors[part.rows.tensor].name
                raise Changed(f"{name} changed while it was stored, and host memory held no copy of it")
        remaining = iter(made)
        copies = [(part.rows, part.copy or next(remaining)) for part in parts]
        file = catalog.shared_file(checkpoint, " ".join(part.digest for part in parts))
        written = shards.write_file(self._storage, checkpoint, dataclasses.replace(snapshot, copies=copies), file)
        place: dict[str, Any] = {"file": file, "file_size": written.size}
        return {
            part.rows: [
                SharedPiece(**piece.model_dump(), **place, stored_first_row=piece.first_row, stored_rows=piece.rows)
            ]
            for part, piece in zip(parts, written.pieces, strict=True)
        }


def _batches(layout: Layout, parts: list[_Part]) -> Iterator[list[_Part]]:
    """Groups parts into files. Large objects are kept apart, since one may be frozen while the next one changes."""
    batch: list[_Part] = []
    size = 0
    for _, of_object in itertools.groupby(parts, lambda part: _owner(layout.tensors[part.rows.tensor].name)):
        for at, part in enumerate(of_object):
            if size >= (_FILE_BYTES if at else shards.LEAST_SHARED):
                yield batch
                batch, size = [], 0
            batch.append(part)
            size += part.values.nbytes
    if batch:
        yield batch


def _base(layout: Layout) -> Collection[int]:
    """The frozen parameters of the modules that are being trained. Unlike an average's, they very seldom change."""
    trained = {_owner(entry.name) for entry in layout.tensors if entry.role == "trained"}
    return {at for at, entry in enumerate(layout.tensors) if entry.role == "frozen" and _owner(entry.name) in trained}


def _owner(name: str) -> str:
    return name.partition(".")[0]


def room() -> int:
    """The host memory that this rank may take for a copy of a base. A larger one is written from where it is."""
    kilobytes = int(Path("/proc/meminfo").read_text().partition("MemAvailable:")[2].split()[0])
    return 1024 * kilobytes // (2 * int(os.environ.get("LOCAL_WORLD_SIZE", "1")))
