"""The description of a checkpoint. See docs/reference/formats.md."""

from __future__ import annotations

import math
import re
import zlib
from collections import defaultdict
from typing import ClassVar, Literal

from elastic_agent.protocol.base import Frozen, Sealed

# How many versions of synced folders a job keeps, and how many checkpoints unless --keep says otherwise.
KEPT = 3
# Beside each manifest: the version of the job's files at the checkpoint's step.
FILES = "files.json"
_FOLDER = re.compile(
    r"step-(?P<step>\d+)-run(?P<run>\d+)-gen(?P<generation>\d+)"
    r"(-no(?P<serial>\d+))?(-call(?P<call>\d+))?(?P<final>-final)?"
)


class CheckpointId(Frozen):
    """Unique to one attempt at saving, so that a dropped worker cannot write over a live one."""

    run: int
    generation: int
    step: int
    final: bool = False
    # A framework's adapter numbers a generation's checkpoints from 1, since a second training counts its steps anew.
    serial: int = 0
    call: int | None = None  # Taken while this function of the user's ran, and holding the state from before it.

    @property
    def order(self) -> tuple[int, int, int, int, float, bool]:
        # Not the step first: after a fall back to an older checkpoint, newer ones have lower steps.
        return (
            self.run,
            self.generation,
            self.serial,
            self.step,
            math.inf if self.call is None else self.call,
            self.final,
        )

    @property
    def folder(self) -> str:
        call = "" if self.call is None else f"-call{self.call}"
        serial = f"-no{self.serial}" if self.serial else ""
        return f"step-{self.step:09d}-run{self.run}-gen{self.generation}{serial}{call}" + "-final" * self.final

    @classmethod
    def from_folder(cls, folder: str) -> CheckpointId | None:
        if not (match := _FOLDER.fullmatch(folder)):
            return None
        fields = {name: value for name, value in match.groupdict().items() if value}
        return cls.model_validate(fields | {"final": "final" in fields})


class Piece(Frozen):
    """Consecutive rows of one tensor, and where their `torch.save` bytes lie in the shard."""

    tensor: int
    first_row: int
    rows: int
    offset: int
    length: int
    crc32: int | None = None

    @property
    def end(self) -> int:
        return self.offset + self.length


class SharedPiece(Piece):
    """A piece in a file that many checkpoints may use. After a resize, it may be only some of the stored rows."""

    file: str  # As FOLDER/NAME, where FOLDER is that of the attempt that wrote it.
    file_size: int
    stored_first_row: int
    stored_rows: int


class FrozenRows(Frozen):
    """Consecutive rows of a tensor that no optimizer trains. They are stored again only if their digest changes."""

    digest: str
    pieces: tuple[SharedPiece, ...]
    changed: bool = False  # The tensor was trained or had other values in an earlier checkpoint.

    @property
    def tensor(self) -> int:
        return self.pieces[0].tensor

    @property
    def first_row(self) -> int:
        return self.pieces[0].first_row

    @property
    def rows(self) -> int:
        return sum(piece.rows for piece in self.pieces)


class Shard(Frozen):
    """Either each piece has a checksum, or the file has one. `frozen` is the rest of the rank's share."""

    file: str
    size: int
    sha256: str = ""
    pieces: tuple[Piece, ...]
    frozen: tuple[FrozenRows, ...] = ()

    @property
    def ranged(self) -> bool:
        """Whether a piece can be verified without the rest."""
        return all(piece.crc32 is not None for piece in self.pieces)


# An optimizer updates a trained tensor. A frozen one is a parameter that none does. Buffers and the rest are others.
Role = Literal["trained", "frozen", "other"]


class TensorEntry(Frozen):
    name: str
    dtype: str
    shape: tuple[int, ...]
    on_gpu: bool = False
    sharded: bool = False  # Each rank held only some of its rows.
    role: Role = "trained"


class PeftAdapter(Frozen):
    """What `export --adapter` needs to write a folder that PEFT loads."""

    module: str  # The dotted name of the PEFT model in the state.
    name: str
    config: str  # The text of adapter_config.json.


class Layout(Frozen):
    """A state without its tensors' values. `tree` is JSON whose leaves index `tensors`."""

    tree: str
    tensors: tuple[TensorEntry, ...]
    peft: tuple[PeftAdapter, ...] = ()

    @property
    def digest(self) -> int:
        """Equal on ranks whose shares fit together."""
        # The roles decide which rank stores which rows, unless a tensor is sharded.
        entries = [(each.name, each.dtype, each.shape, each.sharded or each.role) for each in self.tensors]
        return zlib.crc32(repr(entries).encode())


class Best(Frozen):
    """The best value so far of the metric that was given to `job.keep_best`."""

    metric: str
    mode: Literal["min", "max"]
    value: float
    step: int


class Marks(Frozen):
    """What rank 0 notes on a checkpoint. It decides how long the checkpoint stays."""

    time: float | None = None  # In seconds since 1970.
    milestone: bool = False  # Its step is a multiple of --keep-every.
    best: Best | None = None
    loop_ends: tuple[CheckpointId, ...] = ()  # The final checkpoints of earlier loops, which a new worker needs too.


class Manifest(Sealed):
    """Format 1 has a checksum for each shard, and format 2 one for each piece. Format 3 comes with a list of files.

    Format 4 has `marks`. A release that does not know them would delete the checkpoints that they keep.
    Format 5 has frozen rows, which lie in other checkpoints' folders too.
    """

    FORMAT: ClassVar[int] = 5
    format: int = FORMAT
    checkpoint: CheckpointId
    layout: Layout
    shards: tuple[Shard, ...]
    marks: Marks = Marks()

    @property
    def lists_files(self) -> bool:
        return self.format >= 3

    @property
    def frozen(self) -> list[FrozenRows]:
        return [rows for shard in self.shards for rows in shard.frozen]

    @property
    def shared_files(self) -> list[Shard]:
        """Describes each file of frozen rows like a shard, with the pieces that this checkpoint uses."""
        found: dict[tuple[str, int], list[Piece]] = defaultdict(list)
        for piece in (piece for rows in self.frozen for piece in rows.pieces):
            found[piece.file, piece.file_size].append(piece)
        return [
            Shard(file=file, size=size, pieces=tuple(sorted(pieces, key=lambda piece: piece.offset)))
            for (file, size), pieces in found.items()
        ]

    @property
    def files(self) -> list[Shard]:
        return [*self.shards, *self.shared_files]
