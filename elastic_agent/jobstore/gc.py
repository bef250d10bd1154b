"""Removes what lost workers and drivers left in storage. Checkpoints and synced files have their own pruning."""

from __future__ import annotations

import re

from elastic_agent.storage import Storage, output_index
from elastic_agent.storage.base import Unfinished

# Patterns are narrow, since a job's prefix may also hold the user's files or other jobs.
_PROBE = re.compile(r"runs/\d+/probe-[0-9a-f]{32}")
_FOLDERS = ("checkpoints/", "logs/", "metrics/", "outputs/", "runs/", "synced/", "timeline/")

Orphans = set[str | Unfinished]


def sweep(storage: Storage, seen_before: Orphans | None = None) -> Orphans:
    """Removes orphaned objects, and returns those that it left for the next sweep.

    While workers run, their writes look orphaned too. Then only `seen_before`, from a sweep long ago, is removed.
    """
    in_use = set(output_index.read(storage).values())
    keys = {key for key in storage.keys("runs") if _PROBE.fullmatch(key)}
    keys |= {key for key in storage.keys("outputs") if output_index.KEY.fullmatch(key)} - in_use
    storage.delete(sorted(keys if seen_before is None else keys & seen_before))
    # Unfinished writes come last, since listing them takes a permission of its own.
    writes = {write for write in storage.unfinished() if write.key.startswith(_FOLDERS)}
    for write in writes if seen_before is None else writes & seen_before:
        storage.abort(write)
    return set() if seen_before is None else (keys | writes) - seen_before
