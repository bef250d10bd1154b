"""Keeps the values that a script declares with `elastic_agent.state()`, and packs them for a checkpoint."""

from __future__ import annotations

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import torch

from elastic_agent.integrations.accelerate import carried
from elastic_agent.protocol.errors import UsageError
from elastic_agent.recovery import agent_client, restart_client
from elastic_agent.training import changes, values

# The results of the script's calls of `state`, in the order of the calls.
declared: list[SimpleNamespace] = []


def declare(initial: Mapping[str, Any], saved: Mapping[str, Any]) -> SimpleNamespace:
    """Restores numbers at once, since the code before the loop may use them. Arrays are restored with the weights."""
    if agent_client.current and not restart_client.current():
        raise UsageError("After init(), keep plain values in job.state(), not in elastic_agent.state().")
    declared.append(state := SimpleNamespace(**initial))
    pack()  # This finds now what would fail at the first checkpoint.
    for earlier in saved.get("values", [])[len(declared) - 1 : len(declared)]:
        for name, each in earlier.items():
            if not changes.holds_array(each["value"]) and not each["on_device"]:
                setattr(state, name, changes.unpacked(initial.get(name), each, torch.device("cpu")))
    if "counters" in saved:
        # Older releases saved how far a step counter was ahead of the step, and only if the script compared it.
        offsets = {
            name: 0 for name in carried.step_counts(saved["terms"]["accumulation"] > 1) if initial.get(name) == 0
        }
        offsets |= {key.rpartition(".")[2]: offset for key, offset in saved["counters"].items()}
        vars(state).update({name: saved["step"] + offsets[name] for name in offsets.keys() & initial.keys()})
    return state


def pack() -> list[dict[str, Any]]:
    return [values.pack(state, "elastic_agent.state()") for state in declared]


def numbers() -> list[dict[str, Any]]:
    """Returns a packed copy, on the CPU, of the values that hold no array."""
    return [
        {
            name: each | {"value": changes.unpacked(None, each, torch.device("cpu"))}
            for name, each in packed.items()
            if not changes.holds_array(each["value"])
        }
        for packed in pack()
    ]


def unpack(saved: list[dict[str, Any]], device: torch.device) -> None:
    for state, packed in zip(declared, saved, strict=False):
        values.unpack(state, packed, device)


def integers() -> dict[tuple[int, str], int]:
    return {(at, name): v for at, state in enumerate(declared) for name, v in vars(state).items() if type(v) is int}
