"""The record in which the provider, in Ray's monitor, tells the fleet actor what Ray's own status leaves out."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path

from autoscaler.refusals import FailedBoot, Reason

# Stands for a launch that the provider itself refused. It says nothing about the pool.
HELD_BACK = Reason("HeldBack", "A node of this type has just failed in its set-up.")
_BOOTS_KEPT = 100


@dataclass
class LaunchRecord:
    reasons: dict[str, Reason] = field(default_factory=dict)  # Each node type's last refusal.
    failed_boots: list[FailedBoot] = field(default_factory=list)
    proven: bool = False  # A node has finished its set-up.


def folder(ray_logs: Path) -> Path:
    return ray_logs / "elastic-train"


def note_restart(ray_logs: Path) -> None:
    (folder(ray_logs) / "restarted").touch()


def restarted_at(ray_logs: Path) -> float | None:
    """When the watchdog last restarted the autoscaler."""
    return file.stat().st_mtime if (file := folder(ray_logs) / "restarted").exists() else None


def read(ray_logs: Path) -> LaunchRecord:
    if not (file := folder(ray_logs) / "launches.json").exists():
        return LaunchRecord()
    stored = json.loads(file.read_bytes())
    return LaunchRecord(
        reasons={name: Reason(**reason) for name, reason in stored["reasons"].items()},
        failed_boots=[FailedBoot(**boot) for boot in stored["failed_boots"]],
        proven=stored["proven"],
    )


def write(ray_logs: Path, record: LaunchRecord) -> None:
    del record.failed_boots[:-_BOOTS_KEPT]
    (partial := folder(ray_logs) / "launches.partial").write_text(json.dumps(dataclasses.asdict(record)))
    partial.replace(partial.with_suffix(".json"))
