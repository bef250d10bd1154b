"""`elastic-train simulate`: estimates a job's time and cost from a trace of spot capacity."""

import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from autoscaler.trace import Trace
from elastic_agent.cli.parameters import Json
from elastic_agent.cli.render.display import say
from elastic_agent.client import options, paths
from elastic_agent.protocol.errors import ElasticError

if TYPE_CHECKING:
    from elastic_agent.simulator.scenario import Result

_MOST_ZONES = 16
_TITLES = {"spot": "spot only", "fallback": "spot, on-demand fallback", "on_demand": "on-demand only"}
_FORMS = {"goodput": ".1%", "paid_share": ".1%", "spot_hours": ",.1f", "on_demand_hours": ",.1f", "cost": ",.2f"}


def _time(text: str) -> Any:
    return typer.Option(metavar="TIME", help=text)


def simulate(
    traces: Annotated[
        list[Path], typer.Argument(metavar="TRACE...", help="Spot capacity over time, as for --replay. One a zone.")
    ],
    work: Annotated[str | None, _time("The job on one worker. [default: what spot nodes do in the trace]")] = None,
    workers: Annotated[str | None, typer.Option(metavar="N|MIN:MAX|A,B", help="[default: 1 to the peak]")] = None,
    step_time: Annotated[str, _time("A whole step on one worker.")] = "10s",
    micro_batches: Annotated[int | None, typer.Option(min=1, max=10**9, help="In a step. [default: even]")] = None,
    spot_price: Annotated[
        list[float] | None, typer.Option(metavar="PRICE", help="For an hour of a spot node: once, or for each zone.")
    ] = None,
    on_demand_price: Annotated[
        float | None, typer.Option(metavar="PRICE", help="For an hour of an on-demand one.")
    ] = None,
    on_demand_after: Annotated[str, _time("The fallback holds MIN on demand after this.")] = "5m",
    checkpoint_every: Annotated[str, typer.Option(metavar="TIME|auto", help="As for submit.")] = "auto",
    notice: Annotated[str, _time("The warning before a node is taken, or 0s for none.")] = "2m",
    stall: Annotated[str, _time("What an unwarned loss costs the survivors.")] = "0.4s",
    resize: Annotated[str, _time("What a join or a warned loss costs them.")] = "0.2s",
    save_pause: Annotated[str, _time("Training's pause for a checkpoint.")] = "0.1s",
    save: Annotated[str, _time("The checkpoint's upload, in the background.")] = "15s",
    restore: Annotated[str, _time("Loading a checkpoint.")] = "15s",
    boot: Annotated[str, _time("From a node's launch to its script's start.")] = "3m",
    set_up: Annotated[str, _time("From then until the script could take a step.")] = "15s",
    ticks: Annotated[str | None, typer.Option(metavar="FIRST:LAST", help="Only these, counted from 0.")] = None,
    speed: Annotated[float, typer.Option(help="Shortens the ticks and the notice, as for --replay.")] = 1,
    as_json: Json = False,
) -> None:
    """Estimate a job's time and cost on a spot trace: spot only, with on-demand fallback, and on-demand only."""
    from elastic_agent.simulator.comparison import compare
    from elastic_agent.simulator.scenario import Delays, Scenario

    spot_prices = tuple(spot_price or ())
    for option, price in (*(("--spot-price", each) for each in spot_prices), ("--on-demand-price", on_demand_price)):
        if price is not None and not 0 <= price < math.inf:
            raise ElasticError(f"{option} takes a price of 0 or more, not {price:g}.")
    if len(spot_prices) not in (0, 1, len(traces)):
        raise ElasticError(f"Give --spot-price once, or once for each of the {len(traces)} traces.")
    if len(traces) > _MOST_ZONES:
        raise ElasticError(f"Up to {_MOST_ZONES} zones can be simulated, not {len(traces)}.")
    fewest, most, sizes = options.workers(workers)
    # One zone that can hold the job is enough.
    wholes = [whole for file in traces if (whole := paths.trace(file, speed, fewest if len(traces) == 1 else 0))]
    parts = tuple(Trace(whole.gap / speed, _part(whole.nodes, ticks)) for whole in wholes)
    if (peak := max(max(part.nodes) for part in parts)) < fewest:
        which = "Those --ticks" if ticks else "The traces"
        raise ElasticError(f"{which} never have more than {peak} nodes, and the job needs {fewest}.")
    step = options.duration("--step-time", step_time)
    given = {"stall": stall, "resize": resize, "save": save, "restore": restore, "boot": boot, "set-up": set_up}
    delays = {name.replace("-", "_"): options.duration(f"--{name}", text, 0) for name, text in given.items()}
    scenario = Scenario(
        traces=parts,
        notice=options.duration("--notice", notice, 0) / speed,
        delays=Delays(pause=options.duration("--save-pause", save_pause, 0), **delays),
        step_time=step,
        micro_batches=micro_batches,
        steps=None if work is None else round(options.duration("--work", work, least=step) / step),
        fewest=fewest,
        most=most or peak,
        sizes=sizes,
        checkpoint_every=options.duration_unless("auto", "--checkpoint-every", checkpoint_every, least=1),
        on_demand_after=options.duration("--on-demand-after", on_demand_after, 0),
        spot_prices=spot_prices * len(traces) if len(spot_prices) == 1 else spot_prices,
    )
    results = compare(scenario)
    steps = scenario.steps or results["spot"].steps
    rows = {
        name: _figures(result, result.cost(scenario.spot_prices, on_demand_price)) for name, result in results.items()
    }
    if as_json:
        return say(json.dumps({"steps": steps, "work_seconds": steps * step, **rows}, indent=2))
    say(
        f"{steps:,} steps, or {steps * step / 3600:,.1f} hours on one worker, with {fewest} to {scenario.most} workers."
        f" The {'shortest ' * (len(parts) > 1)}trace lasts {_span(scenario.seconds)}.\n\n{_table(rows)}"
    )
    if len(parts) > 1:
        spot, fallback = results["spot"].moves, results["fallback"].moves
        say(f"\nMoves between zones: {spot} on spot only, {fallback} with the fallback.")
    if not spot_prices or on_demand_price is None:
        say("\nFor costs, give --spot-price and --on-demand-price.")


def _part(nodes: tuple[int, ...], ticks: str | None) -> tuple[int, ...]:
    if ticks is None:
        return nodes
    match = re.fullmatch(r"\s*(\d{1,9})\s*[-:\u2013]\s*(\d{1,9})\s*", ticks)
    if not match or not int(match[1]) <= int(match[2]) < len(nodes):
        raise ElasticError(f"--ticks takes FIRST:LAST, within 0:{len(nodes) - 1} for this trace, not {ticks!r}.")
    return nodes[int(match[1]) : int(match[2]) + 1]


def _figures(result: "Result", cost: float | None) -> dict[str, float | None]:
    return {
        "seconds": result.seconds,
        "goodput": result.goodput,
        "paid_share": result.paid_share,
        "spot_hours": result.spot / 3600,
        "on_demand_hours": result.on_demand / 3600,
        "cost": None if result.seconds is None else cost,
        "preemptions": result.preemptions,
        "restores": result.restores,
        "moves": result.moves,
    }


def _table(rows: dict[str, dict[str, float | None]]) -> str:
    from elastic_agent.cli.render import listings

    def cells(name: str, row: dict[str, float | None]) -> Iterator[str]:
        yield _TITLES[name]
        yield "does not finish" if row["seconds"] is None else _span(row["seconds"])
        for key, form in _FORMS.items():
            yield format(row[key], form) if row[key] is not None else "unknown" if key == "cost" else "-"

    header = "", "time to finish", "goodput", "paid share", "spot hours", "on-demand hours", "cost"
    return listings.table(header, ([*cells(*each)] for each in rows.items()), figures_right=True)


def _span(seconds: float) -> str:
    size, unit = (86400, "days") if seconds >= 2 * 86400 else (3600, "hours") if seconds >= 7200 else (60, "minutes")
    return f"{seconds / size:.1f} {unit}"
