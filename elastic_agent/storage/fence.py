"""Fences off the late writes of a run that was taken over before it had ended.

Its driver may only be frozen, and storage cannot refuse the write that it was about to make. So the run that takes
over records where the job stood, and whatever earlier runs add after that point is void for every reader.
"""

from __future__ import annotations

import contextlib
import re

from elastic_agent.protocol.base import Frozen, Sealed
from elastic_agent.protocol.errors import DamagedCheckpoint
from elastic_agent.protocol.manifest import CheckpointId
from elastic_agent.storage.base import Storage


class Takeover(Frozen):
    """The newest checkpoint, and the run and number of the newest synced version, when `run` began."""

    run: int
    checkpoint: CheckpointId | None
    version: tuple[int, int] | None


class Fence(Sealed):
    """`outputs` stands in for the output indexes of all runs before the last takeover."""

    takeovers: tuple[Takeover, ...] = ()
    outputs: dict[str, str] = {}  # noqa: RUF012 (pydantic copies defaults)

    def voids_checkpoint(self, checkpoint: CheckpointId) -> bool:
        later = [each.checkpoint for each in self.takeovers if each.run > checkpoint.run]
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
    return Fence()


def write_fence(storage: Storage, takeover: Takeover, outputs: dict[str, str]) -> None:
    fence = Fence(takeovers=(*read_fence(storage).takeovers, takeover), outputs=outputs)
    storage.put(f"runs/{takeover.run:06d}/fence.json", fence.seal(), replace=False)
