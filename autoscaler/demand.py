"""The messages between a job's driver and the fleet actor: a job's demand for nodes, and the fleet's answer."""

from __future__ import annotations

from dataclasses import dataclass

from autoscaler.billing import Billing


@dataclass(frozen=True)
class Demand:
    """`gpus` and `cpus` are for each worker, and None leaves them to the nodes. `draining` nodes are to be replaced."""

    job: str
    fewest: int
    most: int
    gpus: int | None = None
    cpus: int | None = None
    on_demand_after: float | None = None
    draining: frozenset[str] = frozenset()
    since: float = 0.0  # Older jobs come first, in whatever order their drivers are heard.


@dataclass(frozen=True)
class Grant:
    """`share` caps the job's workers on nodes that are neither draining nor on-demand. None if no job competes."""

    share: int | None = None
    gpus: int | None = None
    nodes: frozenset[str] = frozenset()
    on_demand_nodes: frozenset[str] = frozenset()
    may_use_on_demand: bool = False
    draining: frozenset[str] = frozenset()
    news: str | None = None
    impossible: str | None = None
    jobs: int = 1
    billing: Billing | None = None  # Only on AWS.
    embedded: bool = False


def cpus_per_worker(asked: int | None, gpus: int, node_cpus: float, node_gpus: float) -> float:
    return asked or (node_cpus // node_gpus if gpus and node_gpus else 1)
