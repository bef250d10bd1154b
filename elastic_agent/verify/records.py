"""What a run of `verify` tells its script's processes, and what they leave for it in the run's folder."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import Literal

from elastic_agent.protocol.base import Frozen

ORDERS_VARIABLE, NODE_VARIABLE = "ELASTIC_TRAIN_VERIFY", "ELASTIC_TRAIN_VERIFY_NODE"
# The node that a run starts on, the one that follows the total loss, and the one that joins it.
FIRST, HEIR, NEWCOMER = "first", "heir", "joiner"
# The two nodes on which a framework's script takes a few steps, between the first node and the heir.
PAIR = (NEWCOMER, "partner")
# Files that say why verify cannot go on, that a framework's script awaits the total loss, and that the pair is done.
REFUSED, HELD, RESIZED = "refused", "held", "resized"

Edge = Literal["start", "end"]
Kind = Literal["object", "generator", "tensor", "integer", "other"]


class Orders(Frozen):
    """`lose_at` and `grow_at` are the steps that the total loss and the resize come before.

    `asked` is the number of steps that both runs are shortened for. The file `began` is as old as the calm run.
    """

    folder: str
    sums: str
    module: bool
    steps: int
    asked: int
    began: str
    calm_folder: str
    framework: str = ""
    calm: bool = True
    lose_at: int | None = None
    grow_at: int | None = None

    @property
    def period(self) -> int:
        """What happens this often does so before the total loss and after it, and leaves the loss inside an epoch."""
        return max(1, self.asked // 2 - 1)

    def epoch_steps(self, epochs: float | None) -> int:
        """A script with few epochs gets longer ones, so that it has the steps that were asked for."""
        return max(self.period, math.ceil(self.asked / epochs) if epochs and epochs > 0 else 0)


class Reading(Frozen):
    """One value. Equal values have equal digests. Those that rounding can change have `samples` and an `epsilon`."""

    digest: str
    shown: str = ""
    samples: tuple[float, ...] = ()
    epsilon: float = 0.0


class Variable(Frozen):
    """Something that the script holds, in or below the variable `root`.

    A `stray` is of a class that exists to keep training state, and no tracked object holds it.
    """

    name: str
    root: str
    kind: Kind
    type: str
    reading: Reading
    stray: bool = False


class Gap(Frozen):
    """How far a sum over micro-batches was from the calm run's, as a part of its size."""

    name: str
    size: float
    allowed: float


class Moment(Frozen):
    step: int
    edge: Edge
    node: str
    world_size: int
    most_workers: int
    tracked: dict[str, Reading]
    variables: dict[str, Variable]
    framework: str = ""
    loss: float | None = None
    gaps: tuple[Gap, ...] = ()


def moment_file(folder: Path, step: int, edge: Edge, node: str) -> Path:
    return folder / f"{step}-{edge}-{node}.json"


def leave(path: Path, data: bytes) -> None:
    """Whole or not at all, since the run acts as soon as it sees the file."""
    partial = path.with_suffix(f".{os.getpid()}")
    partial.write_bytes(data)
    partial.replace(path)


def read_moments(folder: Path) -> list[Moment]:
    """In the order in which they came."""
    nodes = [FIRST, HEIR, *PAIR]
    found = (Moment.from_json(path.read_bytes()) for path in folder.glob("*.json"))
    return sorted(found, key=lambda moment: (moment.step, moment.edge == "end", nodes.index(moment.node)))


def noise(epsilon: float) -> float:
    """Far above what reordered sums do in a precision, and far below what a mistake does."""
    return float(epsilon ** (1 / 3))
