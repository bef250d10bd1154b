"""The stages, with the most valuable first.

To add one, write a module here with a function `run(part, folder)`, and list it below. That function is called in a
new process for each part, with an empty folder. It calls `record` with what it finds, and fails by raising.
"""

from dataclasses import dataclass

PLANNED_SECONDS = 540


@dataclass(frozen=True)
class EvidenceStage:
    name: str
    share: float  # Its weight when the time that is left is divided.
    part_seconds: float  # A part counts as hung after this long. It grows with --seconds beyond the planned time.
    parts: tuple[str, ...] = ()  # If there are none, `run("list", folder)` records them, as `parts`.
    at_once: int = 1  # Parts that measure time must run alone.
    package: str = __name__


STAGES = (
    EvidenceStage("machine", 60, 60, ("torch",)),
    EvidenceStage("nccl", 80, 50, ("kill", "freeze", "creation", "overlap")),
    EvidenceStage("tests", 190, 150, at_once=4),
    EvidenceStage("steps", 110, 80, ("gpt", "resnet", "lora")),
    EvidenceStage("events", 130, 200, ("1GB", "10GB")),
    EvidenceStage("frameworks", 90, 120, ("trainer", "lightning")),
    EvidenceStage("sharded", 50, 120, ("1GB",)),
    EvidenceStage("leaks", 60, 120, ("resizes",)),
)
