"""Holds this process's rank, size and group: the launcher's at first, and the generation's in an elastic function."""

from __future__ import annotations

import contextlib
import os
import zlib
from dataclasses import dataclass, replace

import torch.distributed as dist

from elastic_agent.comm.process_group import Group
from elastic_agent.protocol.errors import PeerLost, UsageError
from elastic_agent.recovery.standalone import launched_group

_OTHER_LAUNCHERS = ("HOROVOD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS", "WORLD_SIZE")
_NOTES = 3


@dataclass(frozen=True)
class _Place:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    cross_rank: int = 0
    cross_size: int = 1


_place = _Place()
_initialized = False
_group: Group | None = None


def init(comm: object = None, process_sets: object = None) -> None:
    """Reads the launch's environment. The group is formed at the first collective."""
    global _place, _initialized
    if comm or process_sets:
        raise UsageError("hvd.init() does not support comm= or process_sets=. Every collective is over all workers.")
    launched = _launch_place()
    if _group is None:
        _place = launched
    _initialized = True


def shutdown() -> None:
    """The group stays until the process ends, since slower peers may still be reading from it."""
    global _initialized
    _initialized = False


def is_initialized() -> bool:
    return _initialized


def rank() -> int:
    return _here().rank


def size() -> int:
    return _here().size


def local_rank() -> int:
    """The index of this process's own GPU. It never changes."""
    return _here().local_rank


def local_size() -> int:
    return _here().local_size


def cross_rank() -> int:
    return _here().cross_rank


def cross_size() -> int:
    return _here().cross_size


def group() -> Group:
    global _group
    alone = size() == 1
    if _group is None:
        _group = Group(dist.HashStore(), 0, 1, "127.0.0.1") if alone else launched_group()
    return _group


def meet(call: str, *notes: int, details: object = None) -> list[list[int]]:
    """Begins every collective, and gives each rank's notes.

    Gloo pairs collectives by their order alone. Ones that differ would abort the process, or mix unrelated tensors.
    """
    peers = group()
    rows = peers.gather_rows([zlib.crc32(repr((call, details)).encode()), *notes, *[0] * (_NOTES - len(notes))])
    if odd := next((number for number, row in enumerate(rows) if row[0] != rows[0][0]), None):
        first, other = (peers.broadcast_bytes(call.encode(), root).decode() for root in (0, odd))
        raise UsageError(
            f"Rank 0 is at {first}, but rank {odd} is at {other}{' with other tensors' * (first == other)}. "
            "Every worker must make the same Horovod calls in the same order, and so have as many batches."
        )
    return [row[1 : 1 + len(notes)] for row in rows]


def end_set_up() -> None:
    """Waits until no peer is in a collective of the set-up, where nothing would tell it of a loss."""
    if _group:
        with contextlib.suppress(PeerLost):
            meet("the start of an hvd.elastic.run function")


def move_to(peers: Group, local_ranks: list[int]) -> None:
    global _group, _place
    alike = [number for number, local in enumerate(local_ranks) if local == _place.local_rank]
    if _group and _group is not peers:
        _group.abort_with("The job has moved to a newer generation.")  # The set-up's group is still open.
    _group = peers
    _place = replace(
        _place, rank=peers.rank(), size=peers.size(), cross_rank=alike.index(peers.rank()), cross_size=len(alike)
    )


def _here() -> _Place:
    if not _initialized:
        # Scripts that also run without Horovod catch this type.
        raise ValueError("Horovod has not been initialized. Call hvd.init() first.")
    return _place


def _launch_place() -> _Place:
    if dist.is_torchelastic_launched():
        names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE")
        return _Place(*(int(os.environ[name]) for name in names))
    for name in _OTHER_LAUNCHERS:
        if os.environ.get(name, "1") not in ("", "1"):
            raise UsageError(
                f"{name} is {os.environ[name]}, but under horovodrun, mpirun or srun each process would train a "
                "separate copy. Start the script with `elastic-train submit` or torchrun."
            )
    return _Place()
