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
    at_risk: frozenset[str] = frozenset()  # Those of the draining nodes that have no deadline, and still train.
    since: float = 0.0  # Older jobs come first, in whatever order their drivers are heard.
    gpu_types: frozenset[str] = frozenset()  # If any, a node must go by one of these names, in lower case.
    gpu_model: str | None = None  # If set, a node must also have this model of GPU.
    zone: str | None = None  # That of the job's last grant, for a fleet actor that has restarted.
    movable: bool = True  # Whether more workers are worth a restart from a checkpoint.

    def accepts(self, names: frozenset[str], zone: str | None) -> bool:
        """Whether the job can use a node that goes by these names. One in no known zone is taken to be near."""
        if self.gpu_model and self.gpu_model.lower() not in names:
            return False
        near = None in (zone, self.zone) or zone == self.zone
        return near and not (self.gpu_types and self.gpu_types.isdisjoint(names))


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
    hopeless: str | None = None  # Why the job cannot get back to its minimum, however long it waits.
    zone: str | None = None
    unsuitable: frozenset[str] = frozenset()  # Nodes in another zone, of an unwanted type, or left to a choosier job.
    booting: bool = False  # Whether nodes that the job can use are booting in its zone.
    jobs: int = 1
    billing: Billing | None = None  # Only on AWS.
    embedded: bool = False
    restarted_at: float | None = None  # When the autoscaler last had to be restarted, since the fleet actor began.


def cpus_per_worker(asked: int | None, gpus: int, node_cpus: float, node_gpus: float) -> float:
    return asked or (node_cpus // node_gpus if gpus and node_gpus else 1)
