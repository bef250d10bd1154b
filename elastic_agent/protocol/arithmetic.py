"""What a worker's rounding depends on. All workers of a job with `init(bitwise=True)` must agree on it."""

from __future__ import annotations

from elastic_agent.protocol.base import Frozen


class Arithmetic(Frozen):
    device: str  # The model of the GPU, or of the CPU if the job trains there.
    settings: dict[str, str]

    def difference(self, other: Arithmetic) -> str | None:
        if self.device != other.device:
            return f"it has {self.device}, not {other.device}"
        for name, mine in self.settings.items():
            if mine != (theirs := other.settings.get(name, mine)):
                return f"{name} is {mine}, not {theirs}"
        return None


class Pin(Frozen):
    """What a bitwise job keeps to. Each run takes it over from the status of the run before."""

    arithmetic: Arithmetic
    gpu_model: str | None = None  # As Ray names it, for the fleet.
    revision: str = ""  # That of the last submission whose script is known to be bitwise.
