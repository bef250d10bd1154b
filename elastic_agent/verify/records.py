"""The instructions that a run of `verify` gives its workers, and the records that they write to the run's folder."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import Literal

from elastic_agent.protocol.base import Frozen

ORDERS_VARIABLE, NODE_VARIABLE = "ELASTIC_TRAIN_VERIFY", "ELASTIC_TRAIN_VERIFY_NODE"
# The node that a run starts on, the one that replaces it after all nodes are lost, and the one that then joins.
FIRST, REPLACEMENT, NEWCOMER = "first", "heir", "joiner"
# The two nodes on which a framework's script takes a few steps, after the first node and before its replacement.
PAIR = (NEWCOMER, "partner")
# Marker files: verify cannot go on; a framework's script is waiting to be killed; the pair has taken its steps.
REFUSED, HELD, RESIZED = "refused", "held", "resized"

Edge = Literal["start", "end"]
Kind = Literal["object", "generator", "tensor", "integer", "other"]


class Orders(Frozen):
    """What one run is to do. All nodes are lost before step `lose_at`, and a worker joins before step `grow_at`.

    `asked` is the number of steps that both runs are shortened for. The file `began` is created as the calm run starts.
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
        """The steps between periodic events, such that they occur before and after the fault, which is mid-epoch."""
        return max(1, self.asked // 2 - 1)

    def epoch_steps(self, epochs: float | None) -> int:
        """Returns the length of a shortened epoch. If there are few, they are longer, to reach `asked` steps."""
        return max(self.period, math.ceil(self.asked / epochs) if epochs and epochs > 0 else 0)


class Reading(Frozen):
    """A summary of one value. Equal values have equal digests. Floats also have `samples` and an `epsilon`."""

    digest: str
    shown: str = ""
    samples: tuple[float, ...] = ()
    epsilon: float = 0.0


class Variable(Frozen):
    """A value that the script holds, in or below the variable `root`.

    `untracked` means that its class exists to keep training state, and that no tracked object holds it.
    """

    name: str
    root: str
    kind: Kind
    type: str
    reading: Reading
    untracked: bool = False


class Gap(Frozen):
    """How far a sum over micro-batches was from the calm run's, relative to its size, and how far it may be."""

    name: str
    size: float
    allowed: float


class Moment(Frozen):
    """What one worker recorded at the start or the end of one step."""

    step: int
    edge: Edge
    node: str
    world_size: int
    most_workers: int
    tracked: dict[str, Reading]
    variables: dict[str, Variable]
    framework: str = ""
    bitwise: bool = False
    loss: float | None = None
    gaps: tuple[Gap, ...] = ()


def moment_file(folder: Path, step: int, edge: Edge, node: str) -> Path:
    return folder / f"{step}-{edge}-{node}.json"


def write_atomically(path: Path, data: bytes) -> None:
    """Writes a file atomically, since the trial acts as soon as it sees the file."""
    partial = path.with_suffix(f".{os.getpid()}")
    partial.write_bytes(data)
    partial.replace(path)


def read_moments(folder: Path) -> list[Moment]:
    """Reads all of a run's records, sorted by step and then by node."""
    nodes = [FIRST, REPLACEMENT, *PAIR]
    found = (Moment.from_json(path.read_bytes()) for path in folder.glob("*.json"))
    return sorted(found, key=lambda moment: (moment.step, moment.edge == "end", nodes.index(moment.node)))


def noise(epsilon: float) -> float:
    """Returns a relative tolerance far above the effect of reordered sums, and far below that of a mistake."""
    return float(epsilon ** (1 / 3))
