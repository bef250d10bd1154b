"""Defines the performance targets, and formats the results against them as Markdown."""

from __future__ import annotations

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
    "ddp": "plain DDP",
    "async_save": "dcp.async_save",
    "boto3": "boto3",
}
_PEERS = ("torchft", "torchrun", "ray-train")
# The factor and the unit that a measure is shown with, keyed by the part of its name before the comma.
_UNITS = {
    **dict.fromkeys(["stall", "longest gap", "first step", "normal step", "seconds between kills"], (1, " s")),
    **dict.fromkeys(["step", "processor time", "pause"], (1000, " ms")),
    **dict.fromkeys(["upload", "restore"], (1, " MB/s")),
    **dict.fromkeys(["goodput", "paid share"], (100, "%")),
}


@dataclass(frozen=True)
class Target:
    """A bound on the median of one measure. With a `peer`, the bound is a multiple of that peer's median."""

    title: str
    measure: str
    bound: float
    peer: str | None = None
    system: str = "ours"
    at_least: bool = False
    above: tuple[str, ...] = ()


TARGETS = (
    Target("Stall, node killed", "stall, killed", 0.2, "torchft"),
    Target("Stall, node warned", "stall, warned", 0.07, "torchft"),
    Target("Stall, node silent, 1 s heartbeat timeout", "stall, silent", 0.5, "torchft", "ours-1s"),
    Target("Stall, node silent, default settings", "stall, silent", 0.07, "torchft-default"),
    Target("Stall, node joins", "stall, joins", 0.5, "torchft"),
    Target("From a node's start to its first step", "first step", 0.4, "ray-train"),
    Target("Stall, unchanged script, node killed", "stall, killed", 0.33, "torchrun", "ours-unchanged"),
    Target("Step with no faults, about 50 ms", "step, 50 ms", 1.02, "ddp"),
    Target("Step with no faults, about 300 ms", "step, 300 ms", 1.02, "ddp"),
    Target("Step with bitwise=True, about 300 ms", "step, bitwise", 1.3, "ours", "ours-bitwise"),
    Target("Pause for a checkpoint", "pause", 0.5, "async_save"),
    Target("Checkpoint upload", "upload", 0.8, "boto3", at_least=True),
    Target("Checkpoint restore", "restore", 0.8, "boto3", at_least=True),
    Target("Driver with 1,000 workers: cores", "driver cores", 1),
    Target("Driver with 1,000 workers: seconds for a loss to reach all", "driver loss seconds", 0.5),
)


def targets(results: Results) -> Iterator[Target]:
    yield from TARGETS
    period = _spread("seconds between kills", results.of("seconds between kills", "ours")) or "60 s"
    yield Target(f"Goodput with a kill every {period}", "goodput, kills", 0.99, at_least=True)
    traces = [name for name in results.figures if name.startswith("goodput, ") and name != "goodput, kills"]
    for measure in traces or ["goodput, a trace"]:
        yield Target(f"Goodput on {measure.removeprefix('goodput, ')}", measure, 0.95, at_least=True, above=_PEERS)


def verdict(target: Target, results: Results) -> str:
    needed = [system for system in (target.system, target.peer) if system]
    if not all(results.of(target.measure, system) for system in needed):
        return "not measured"
    ours = median(results.of(target.measure, target.system))
    scale = median(results.of(target.measure, target.peer)) if target.peer else 1
    ratio = f" ({ours / scale:.3g} x)" if target.peer and scale else ""
    rivals = [results.of(target.measure, peer) for peer in target.above]
    within = ours >= target.bound * scale if target.at_least else ours <= target.bound * scale
    if not within or any(ours <= median(rival) for rival in rivals if rival):
        return f"**missed**{ratio}"
    return f"met{ratio}" if all(rivals) else "met so far: not every peer is measured"


def markdown(results: Results) -> str:
    judged = _table(
        ["Measure", "elastic-train", "Peer", "Target", "Result"], (_row(each, results) for each in targets(results))
    )
    every = _table(
        ["Measure", "System", "Events", "Median and range"],
        (
            [measure, name, str(len(values)), _spread(measure, values)]
            for measure in sorted(results.figures)
            for system, name in NAMES.items()
            if (values := results.of(measure, system))
        ),
    )
    workload = ", ".join(f"{name} {value:g}" for name, value in results.workload.items())
    failures = [f"{run} did not finish: {why.splitlines()[0]}" for run, why in results.failures.items()]
    return "\n\n".join([judged, *failures, f"{results.machine}. Workload: {workload}.", every]) + "\n"


def _row(target: Target, results: Results) -> list[str]:
    measure = target.measure
    peers = [peer for peer in (target.peer, *target.above) if peer and results.of(measure, peer)]
    bound = f"{target.bound:g} x {NAMES[target.peer]}" if target.peer else _spread(measure, [target.bound])
    return [
        target.title,
        _spread(measure, results.of(measure, target.system)),
        "; ".join(f"{NAMES[peer]}: {_spread(measure, results.of(measure, peer))}" for peer in peers),
        f"at {'least' if target.at_least else 'most'} {bound}{', and above every peer' * bool(target.above)}",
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
