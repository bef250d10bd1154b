"""Reads a checkpoint, or chosen rows of its tensors, whatever world size wrote it."""

from __future__ import annotations

import contextlib
import io
import pickle
import tempfile
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from elastic_agent.checkpoint import catalog, tree
from elastic_agent.checkpoint.digest import digests
from elastic_agent.checkpoint.fingerprint import is_plain
from elastic_agent.checkpoint.shards import RowRange
from elastic_agent.protocol.errors import DamagedCheckpoint, MissingKey, StorageError
from elastic_agent.protocol.manifest import CheckpointId, FrozenRows, Layout, Manifest, Piece, Shard, SharedPiece
from elastic_agent.storage import Storage

Allocate = Callable[[Layout], list[torch.Tensor]]
Target = tuple[RowRange, torch.Tensor]  # The tensor holds just those rows.

# Adjacent pieces of a shard are fetched with one request, up to this size.
_REQUEST_BYTES = 2**23 + 2**16
_READERS = 10
# When rows are so large that all readers together would hold more than this, fewer readers are used.
_BYTES_IN_FLIGHT = 2**29


def read_manifest(storage: Storage, checkpoint: CheckpointId) -> Manifest:
    """Unlike the catalog's, it marks the checkpoint if its manifest is damaged."""
    with catalog.noting_damage(storage, checkpoint):
        return catalog.read_manifest(storage, checkpoint)


def read_state(storage: Storage, checkpoint: CheckpointId, allocate: Allocate = tree.allocate) -> tree.FlatState:
    manifest = read_manifest(storage, checkpoint)
    tensors = allocate(manifest.layout)
    read_into(
        storage, manifest, [(RowRange.whole(index, tensor.shape), tensor) for index, tensor in enumerate(tensors)]
    )
    return tree.FlatState(manifest.layout, tensors)


def read_rows(
    storage: Storage, manifest: Manifest, wanted: Sequence[RowRange], own: tree.FlatState | None = None
) -> list[torch.Tensor]:
    """Returns a new CPU tensor for each row range. Only the pieces that hold those rows are fetched and verified.

    Frozen parameters are read into this rank's `own` instead, if those fit, and fetched only where they differ.
    """
    entries = [manifest.layout.tensors[rows.tensor] for rows in wanted]
    shapes = [entry.shape and (rows.count, *entry.shape[1:]) for rows, entry in zip(wanted, entries, strict=True)]
    tensors, live = list(map(tree.empty, entries, shapes)), []
    named = zip(own.layout.tensors, own.tensors, strict=True) if own else ()
    parameters = {(entry.name, entry.shape): tree.local_part(each) for entry, each in named if entry.role == "frozen"}
    for at, (entry, new) in enumerate(zip(entries, tensors, strict=True)):
        found = parameters.get((entry.name, entry.shape))
        if found is not None and is_plain(found) and (found.shape, found.dtype) == (new.shape, new.dtype):
            tensors[at] = found
            live.append((wanted[at], found))
    _read_into(storage, manifest, list(zip(wanted, tensors, strict=True)), _held(manifest, live))
    return tensors


def read_into(storage: Storage, manifest: Manifest, targets: Sequence[Target]) -> None:
    """Fills each target with its rows. Frozen rows that it has already are not fetched."""
    _read_into(storage, manifest, targets, _held(manifest, targets))


def equal_to_stored(manifest: Manifest, tensors: Mapping[int, torch.Tensor]) -> set[int]:
    """Given whole tensors by their index in the layout, returns those that the manifest's digests show to be equal."""
    entries, held_rows = manifest.layout.tensors, dict.fromkeys(tensors, 0)
    targets = [
        (RowRange.whole(at, each.shape), each) for at, each in tensors.items() if each.shape == entries[at].shape
    ]
    for piece in _held(manifest, targets):
        held_rows[piece.tensor] += piece.rows
    return {rows.tensor for rows, _ in targets if held_rows[rows.tensor] == rows.count}


def _held(manifest: Manifest, targets: Sequence[Target]) -> set[Piece]:
    """Returns the pieces whose values are in the targets already."""
    by_tensor: dict[int, list[Target]] = defaultdict(list)
    for target in targets:
        by_tensor[target[0].tensor].append(target)
    inside: list[tuple[FrozenRows, torch.Tensor]] = []
    for frozen in manifest.frozen:
        if len(by_tensor[frozen.tensor]) == 1:
            [(rows, tensor)] = by_tensor[frozen.tensor]
            if 0 <= (first := frozen.first_row - rows.first) <= rows.count - frozen.rows:
                inside.append((frozen, RowRange(0, first, frozen.rows).of([tensor.detach()])))
    found = zip(inside, digests([values for _, values in inside]), strict=True)
    return {piece for (frozen, _), digest in found if digest == frozen.digest for piece in frozen.pieces}


def _read_into(storage: Storage, manifest: Manifest, targets: Sequence[Target], held: Collection[Piece] = ()) -> None:
    """After an error, no thread is left writing to the half-filled tensors."""
    reader = _Reader(storage, manifest, targets)

    def read(shard: Shard, run: list[Piece]) -> None:
        with catalog.noting_damage(storage, manifest.checkpoint, shard.file):
            reader.read_run(shard, run)

    with catalog.noting_damage(storage, manifest.checkpoint):
        for shard in manifest.shards:
            if not shard.ranged:
                reader.read_whole(shard)
        reader.check_coverage()
    requests = [
        (shard, run)
        for shard in manifest.files
        if shard.ranged
        for run in _runs([piece for piece in reader.needed(shard) if piece not in held])
    ]
    largest = max((run[-1].end - run[0].offset for _, run in requests), default=1)
    with ThreadPoolExecutor(max(1, min(_READERS, _BYTES_IN_FLIGHT // largest))) as pool:
        list(pool.map(lambda request: read(*request), requests))


class _Reader:
    """Copies the stored pieces of a checkpoint into the target tensors whose rows they overlap."""

    def __init__(self, storage: Storage, manifest: Manifest, targets: Sequence[Target]) -> None:
        self._storage, self._manifest = storage, manifest
        self._targets: dict[int, list[Target]] = defaultdict(list)
        for rows, tensor in targets:
            if tensor.numel():
                self._targets[rows.tensor].append((rows, torch.atleast_1d(tensor.detach())))

    def needed(self, shard: Shard) -> list[Piece]:
        return [piece for piece in shard.pieces if any(self._overlaps(piece))]

    def check_coverage(self) -> None:
        """Raises if no piece holds a wanted row, which would otherwise be left as uninitialized memory."""
        stored = defaultdict(list)
        for shard in self._manifest.files:
            for piece in shard.pieces:
                stored[piece.tensor].append((piece.first_row, piece.rows))
        for index, targets in self._targets.items():
            for rows, _ in targets:
                reached = rows.first
                for first, count in sorted(stored[index]):
                    reached = max(reached, first + count) if first <= reached else reached
                if reached < rows.first + rows.count:
                    raise DamagedCheckpoint(f"no shard holds row {reached} of {self._name(index)}")

    def read_run(self, shard: Shard, run: list[Piece]) -> None:
        key, start = catalog.key_of(self._manifest.checkpoint, shard.file), run[0].offset
        try:
            data = self._storage.get_range(key, start, run[-1].end - start)
        except MissingKey as error:
            raise DamagedCheckpoint(f"shard {shard.file} is missing") from error
        for piece in run:
            part = data[piece.offset - start : piece.end - start]
            catalog.check_piece(shard, piece, part)
            self._deliver(piece, _load(shard.file, part))

    def read_whole(self, shard: Shard) -> None:
        """Downloads all of a shard that has no checksums for its pieces, and so cannot be read in ranges."""
        if not (pieces := self.needed(shard)):
            return
        try:
            with tempfile.TemporaryDirectory() as scratch:
                catalog.fetch_shard(self._storage, self._manifest.checkpoint, shard, path := Path(scratch, "shard"))
                with path.open("rb") as file:
                    for piece in pieces:
                        file.seek(piece.offset)
                        self._deliver(piece, _load(shard.file, file.read(piece.length)))
        except OSError as error:
            raise StorageError(f"cannot stage a shard in {tempfile.gettempdir()} ({error})") from error

    def _deliver(self, piece: Piece, values: torch.Tensor) -> None:
        unused = piece.first_row - piece.stored_first_row if isinstance(piece, SharedPiece) else 0
        for target, first, last in self._overlaps(piece):
            target.copy_(torch.atleast_1d(values)[unused + first : unused + last])

    def _overlaps(self, piece: Piece) -> Iterator[tuple[torch.Tensor, int, int]]:
        """Yields each slice of a target that the piece fills, with the start and end of the piece's rows for it."""
        for rows, tensor in self._targets.get(piece.tensor, ()):
            first, last = max(rows.first, piece.first_row), min(rows.first + rows.count, piece.first_row + piece.rows)
            if first < last:
                yield tensor[first - rows.first : last - rows.first], first - piece.first_row, last - piece.first_row

    def _name(self, index: int) -> str:
        return self._manifest.layout.tensors[index].name


def _runs(pieces: list[Piece]) -> list[list[Piece]]:
    """Groups adjacent pieces into runs that each take one request. Several may be parts of one stored piece."""
    runs: list[list[Piece]] = []
    for piece in pieces:
        if runs and runs[-1][-1].end >= piece.offset and piece.end - runs[-1][0].offset <= _REQUEST_BYTES:
            runs[-1].append(piece)
        else:
            runs.append([piece])
    return runs


def _load(shard: str, piece: bytes) -> torch.Tensor:
    # torch's own message would advise turning `weights_only` off.
    with contextlib.suppress(pickle.UnpicklingError):
        if isinstance(values := torch.load(io.BytesIO(piece), weights_only=True), torch.Tensor):
            return values
    raise DamagedCheckpoint(f"shard {shard} holds something other than tensors")
