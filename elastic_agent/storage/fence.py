"""Fences off the late writes of a run that was taken over before it had ended.

Its driver may only be frozen, and storage cannot refuse the write that it was about to make. So the run that takes
over records where the job stood, and whatever earlier runs add after that point is void for every reader.

The same record says where runs went back to an older checkpoint. The checkpoints and runs that lead up to the newest
checkpoint are the job's line. The others are abandoned: they stay in storage, but no resume falls back on them.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from typing import ClassVar

from elastic_agent.protocol.base import Frozen, Sealed
from elastic_agent.protocol.errors import DamagedCheckpoint, ElasticError, MissingKey
from elastic_agent.protocol.manifest import CheckpointId
from elastic_agent.protocol.spec import Run
from elastic_agent.storage.base import Storage


class Takeover(Frozen):
    """The newest checkpoint, and the run and number of the newest synced version, when `run` began."""

    run: int
    checkpoint: CheckpointId | None
    version: tuple[int, int] | None


class GoingBack(Frozen):
    """`run` began from an older checkpoint. `held` are all that the job had then, and they stay for good."""

    run: int
    to: CheckpointId
    held: tuple[CheckpointId, ...]


class Fence(Sealed):
    """`outputs` stands in for the output indexes of all runs before the last takeover.

    Format 2 has `goings_back`. A release that does not know them would go on from an abandoned checkpoint.
    """

    FORMAT: ClassVar[int] = 2
    format: int = FORMAT
    takeovers: tuple[Takeover, ...] = ()
    outputs: dict[str, str] = {}  # noqa: RUF012 (pydantic copies defaults)
    goings_back: tuple[GoingBack, ...] = ()

    def abandons(self, checkpoint: CheckpointId) -> bool:
        return any(checkpoint.run < each.run and checkpoint.order > each.to.order for each in self._line(None))

    def abandons_run(self, run: int, end: CheckpointId | None = None) -> bool:
        """Whether a whole run is off the job's line, or off the line that ends at `end`."""
        return bool(end and run > end.run) or any(each.to.run < run < each.run for each in self._line(end))

    def _line(self, end: CheckpointId | None) -> Iterator[GoingBack]:
        """Yields the goings back that lead to `end`. A later one may have abandoned the run that made another."""
        for each in reversed(self.goings_back):
            if end is None or each.run <= end.run:
                yield each
                end = each.to

    def voids_checkpoint(self, checkpoint: CheckpointId) -> bool:
        later = [each.checkpoint for each in self.takeovers if each.run > checkpoint.run > 0]  # Run 0 is a copy.
        return any(last is None or checkpoint.order > last.order for last in later)

    def voids_version(self, run: int, number: int) -> bool:
        later = [each.version for each in self.takeovers if each.run > run]
        return any(last is None or (run, number) > last for last in later)

    def voids_outputs(self, run: int) -> bool:
        return any(each.run > run for each in self.takeovers)


def read_fence(storage: Storage) -> Fence:
    for key in reversed(storage.keys("runs")):
        if re.fullmatch(r"runs/\d+/fence\.json", key):
            # If the fence is damaged, a late checkpoint counts. It is whole, and ranks below all of the later run's.
            with contextlib.suppress(DamagedCheckpoint):
                return Fence.unseal(storage.get(key))
            if _went_back(storage, key):
                raise ElasticError(
                    f"{storage.url}/{key} is damaged, and only it says which checkpoints the job has gone back from. "
                    "Restore it from a backup. Or delete it, and resume with the --step to go on from."
                )
    return Fence()


def _went_back(storage: Storage, fence_key: str) -> bool:
    with contextlib.suppress(MissingKey, ValueError):
        return Run.from_json(storage.get(fence_key.replace("fence.json", "run.json"))).spec.go_back_to is not None
    return False


def write_fence(storage: Storage, run: int, fence: Fence) -> None:
    storage.put(f"runs/{run:06d}/fence.json", fence.seal(), replace=False)
