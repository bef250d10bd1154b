"""The same job on spot nodes, on spot nodes with on-demand ones to fall back on, and on on-demand nodes."""

from __future__ import annotations

from dataclasses import replace

from autoscaler.observation import SLOW_BOOT
from elastic_agent.protocol.errors import ElasticError
from elastic_agent.simulator.scenario import MOST_DAYS, MOST_TICKS, Result, Scenario
from elastic_agent.simulator.simulation import Simulation

MOST_WORKERS = 256


def compare(scenario: Scenario) -> dict[str, Result]:
    """Without a number of steps, the job is what spot nodes alone get done in one pass of the trace."""
    _check(scenario)
    spot = Simulation(replace(scenario, on_demand_after=None)).run()
    if not (steps := scenario.steps or spot.steps):
        raise ElasticError(
            "On this trace, spot nodes alone keep no step. Give --work to compare all the same, "
            "or lower --workers, --boot or --speed."
        )
    scenario = replace(scenario, steps=steps)
    # On-demand nodes only ever make up the minimum.
    on_demand = replace(scenario, spot=False, fewest=scenario.most, on_demand_after=0)
    return {"spot": spot, "fallback": Simulation(scenario).run(), "on_demand": Simulation(on_demand).run()}


def _check(scenario: Scenario) -> None:
    most = scenario.most
    if most > MOST_WORKERS:
        raise ElasticError(f"Up to {MOST_WORKERS} workers can be simulated, not {most}. Lower --workers.")
    if scenario.micro_batches is not None and scenario.micro_batches < most:
        raise ElasticError(f"--micro-batches {scenario.micro_batches} is too few for {most} workers. Lower --workers.")
    if scenario.delays.boot > SLOW_BOOT:
        raise ElasticError(f"--boot is at most {SLOW_BOOT / 60:g}m, after which the fleet gives a node up.")
    if scenario.notice > scenario.seconds:
        raise ElasticError("--notice is longer than the trace. Shorten it, or give more --ticks.")
    longest, limit = scenario.longest, f"{MOST_DAYS} days or {MOST_TICKS:,} ticks"
    if scenario.seconds > longest:
        raise ElasticError(f"The trace is longer than {limit}. Choose a part with --ticks.")
    means = (
        sum(min(n, most) for n in each.nodes if n >= scenario.fewest) / len(each.nodes) for each in scenario.traces
    )
    mean = min(most, sum(means))
    if (scenario.steps or 0) * scenario.step_time > mean * longest:
        raise ElasticError(f"On this trace, the work would take more than {limit}. Lower --work.")
