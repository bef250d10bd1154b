"""Defines the performance targets, and formats the results against them as Markdown."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import median

from benchmarks.results import Results

NAMES = {
    "ours": "elastic-train",
    "ours-1s": "elastic-train, 1 s timeout",
    "ours-unchanged": "elastic-train, unchanged script",
    "ours-bitwise": "elastic-train, bitwise",
    "torchft": "tuned torchft",
    "torchft-default": "default torchft",
    "torchrun": "tuned torchrun",
    "ray-train": "tuned Ray Train",
    "ray-train-torchft": "Ray Train with torchft",
    "ours-trainer": "elastic-train, Trainer",
    "torchrun-trainer": "tuned torchrun, Trainer",
    "ours-lightning": "elastic-train, Lightning",
    "torchrun-lightning": "tuned torchrun, Lightning",
    "ddp": "plain DDP",
    "hsdp": "plain HSDP",
    "async_save": "dcp.async_save",
    "boto3": "boto3",
}
# The factor and the unit that a measure is shown with, keyed by the part of its name before the comma.
_UNITS = {
    **dict.fromkeys(["cost", "noise", "first step", "steady step", "median step"], (1, " s")),
    **dict.fromkeys(["step", "processor time", "pause", "first pause", "lost", "first lost"], (1000, " ms")),
    **dict.fromkeys(["upload", "restore"], (1, " MB/s")),
    **dict.fromkeys(["goodput", "skipped"], (100, "%")),
    "newcomer's memory": (1e-6, " MB"),
}
_TIMES = "\N{MULTIPLICATION SIGN}"
_SAMPLES = "samples a paid second, "
_SIDE_BY_SIDE = {
    "cost, killed": "Node killed",
    "cost, warned": "Node warned",
    "cost, joins": "Node joins",
    "first step": "From a node's start to its first step",
    f"{_SAMPLES}kills": "Samples for each paid node-second, a kill a minute",
    "goodput, kills": "Goodput, a kill a minute",
}


@dataclass(frozen=True)
class Target:
    """A bound on the median of one measure. With a `peer`, the bound is a multiple of that peer's median.

    A row with no bound is a breakdown of the row above it. With `always`, the bound is on the largest value.
    """

    title: str
    measure: str
    bound: float | None
    peer: str | None = None
    system: str = "ours"
    at_least: bool = False
    always: bool = False


_ONCE_READY = "Of that, once the newcomer is ready"
TARGETS = (
    Target("Node killed", "cost, killed", 0.15, "torchft"),
    Target("Node warned, with its checkpoint", "cost, warned", 0.07, "torchft"),
    Target("Node joins, 10M parameters", "cost, joins", 0.5, "torchft"),
    Target(_ONCE_READY, "cost, joins, once ready", None, "torchft"),
    Target("Node joins, 1 GB of trained state and a 2 s step", "cost, joins, 1 GB", 1, "torchft"),
    Target(_ONCE_READY, "cost, joins, 1 GB, once ready", None, "torchft"),
    Target("Node joins, 1 GB of which 0.9 is frozen", "cost, joins, 1 GB frozen", 0.65),
    Target(_ONCE_READY, "cost, joins, 1 GB frozen, once ready", None),
    Target("A newcomer's host memory beyond its live state, at 1 GB", "newcomer's memory, 1 GB", 256e6),
    Target("Short step, no faults", "step, 50 ms", 1.03, "ddp"),
    Target("Long step, no faults", "step, 300 ms", 1.01, "ddp"),
    Target("Pause for a checkpoint", "pause", 0.2, "async_save"),
    Target("Pause for the first checkpoint", "first pause", 0.2, "async_save"),
    *(
        target
        for name, ours, theirs in (
            ("Trainer", "ours-trainer", "torchrun-trainer"),
            ("Lightning", "ours-lightning", "torchrun-lightning"),
        )
        for target in (
            Target(f"Unchanged {name} script, node killed", "cost, killed", 0.1, theirs, ours),
            Target("Its finished steps that are redone", "redone, killed", 0, system=ours, always=True),
            Target("Its goodput with a kill a minute", "goodput, kills", 0.97, system=ours, at_least=True),
            Target("Its step with no faults", "median step, 3 nodes", 1.03, theirs, ours),
        )
    ),
    Target("Two shard groups of two, node killed", "cost, killed, groups", 0.5, "torchft"),
    Target("Their finished steps that are redone", "redone, killed, groups", 0, always=True),
    Target("Their step with no faults", "step, groups", 1.03, "hsdp"),
    Target("Node silent, 1 s heartbeat timeout", "cost, silent", 0.5, "torchft", "ours-1s"),
    Target("Node silent, default settings", "cost, silent", 0.07, "torchft-default"),
    Target("From a node's start to its first step", "first step", 0.4, "ray-train"),
    Target("Unchanged script, node killed", "cost, killed", 0.33, "torchrun", "ours-unchanged"),
    Target("Long step with `bitwise=True`", "step, bitwise", 1.3, "ours", "ours-bitwise"),
    Target("Checkpoint upload", "upload", 0.8, "boto3", at_least=True),
    Target("Checkpoint restore", "restore", 0.8, "boto3", at_least=True),
    Target("Driver with 1,000 workers: cores", "driver cores", 1),
    Target("Driver with 1,000 workers: seconds for a loss to reach all", "driver loss seconds", 0.5),
)


def targets(results: Results) -> Iterator[Target]:
    traces = [name.removeprefix(_SAMPLES) for name in results.figures if name.startswith(_SAMPLES)]
    schedules = {"kills": "a kill a minute"} | {name: f"trace {name}" for name in traces if name != "kills"}
    for name, title in schedules.items():
        yield Target(f"Samples for each paid node-second, {title}", _SAMPLES + name, 1.05, "torchft", at_least=True)
    yield from TARGETS


def verdict(target: Target, results: Results) -> str:
    values = results.of(target.measure, target.system)
    if not values or (target.peer and not results.of(target.measure, target.peer)):
        return "not measured"
    ours = max(values) if target.always else median(values)
    scale = median(results.of(target.measure, target.peer)) if target.peer else 1
    ratio = f"{ours / scale:.3g} {_TIMES}" if target.peer and scale > 0 else ""
    if target.bound is None:
        return ratio
    margin = ours - target.bound * scale if target.at_least else target.bound * scale - ours
    error = math.hypot(
        _error(results, target.measure, target.system), target.bound * _error(results, target.measure, target.peer)
    )
    word = ("met" if margin >= 0 else "**missed**") + ", within the noise" * (abs(margin) < error)
    return f"{word}: {ratio}" if ratio else word


def _error(results: Results, measure: str, system: str | None) -> float:
    """The standard error of a cost's median. A median scatters 1.25 times as much as a mean."""
    noises = results.of(measure.replace("cost", "noise"), system) if system and measure.startswith("cost") else []
    return 1.25 * median(noises) / math.sqrt(len(noises)) if noises else 0.0


def markdown(results: Results) -> str:
    """The table of targets, the systems side by side, and then every figure."""
    head = ["Measure", "elastic-train", "Compared with", "Target", "Result"]
    judged = _table(head, (_row(each, results) for each in targets(results)))
    systems = [system for system in NAMES if any(results.of(measure, system) for measure in _SIDE_BY_SIDE)]
    side_by_side = _table(
        ["", *_SIDE_BY_SIDE.values()],
        ([NAMES[system], *(_spread(each, results.of(each, system)) for each in _SIDE_BY_SIDE)] for system in systems),
    )
    every = _table(
        ["Measure", "System", "Values", "Median and range"],
        (
            [measure, name, str(len(values)), _spread(measure, values)]
            for measure in sorted(results.figures)
            for system, name in NAMES.items()
            if (values := results.of(measure, system))
        ),
    )
    workload = ", ".join(f"{name} {value:g}" for name, value in results.workload.items())
    failures = [f"{run} did not finish: {why.splitlines()[0]}" for run, why in results.failures.items()]
    return "\n\n".join([judged, side_by_side, *failures, f"{results.machine}. Workload: {workload}.", every]) + "\n"


def _row(target: Target, results: Results) -> list[str]:
    measure = target.measure
    peer = target.peer or ("torchft" if target.system == "ours" else target.system.replace("ours", "torchrun"))
    theirs, bound = _spread(measure, results.of(measure, peer)), ""
    if target.bound is not None:
        bound = f"{target.bound:g} {_TIMES}" if target.peer else _spread(measure, [target.bound])
    return [
        target.title,
        _spread(measure, results.of(measure, target.system)),
        f"{NAMES[peer]}: {theirs}" if theirs else "",
        bound + " or more" * target.at_least,
        verdict(target, results),
    ]


def _spread(measure: str, values: Sequence[float]) -> str:
    if not values:
        return ""
    factor, unit = _UNITS.get(measure.partition(",")[0], (1, ""))
    middle, low, high = (f"{float(f'{factor * pick(values):.3g}'):g}" for pick in (median, min, max))
    return f"{middle}{unit}" + f" ({low} to {high})" * (low != high)


def _table(head: list[str], rows: Iterable[list[str]]) -> str:
    lines = [" | ".join(cell.replace("|", r"\|") for cell in row) for row in (head, ["---"] * len(head), *rows)]
    return "\n".join(f"| {line} |" for line in lines)
