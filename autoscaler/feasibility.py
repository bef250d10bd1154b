"""Finds the jobs that a cluster's node types could never hold, whatever the cloud has to give."""

from __future__ import annotations

from autoscaler.demand import Demand
from autoscaler.node_types import TYPE_LABEL, NodeTypes
from autoscaler.order import Order, workers_on
from autoscaler.packing import Room, seat


def impossible(node_types: NodeTypes, demand: Demand, added_by_hand: list[Room]) -> str | None:
    if not (kinds := node_types.types):
        return None  # Someone may add a node by hand.
    if len({kind.on_demand for kind in kinds}) > 1 and not all(kind.label for kind in kinds):
        return f"Give each node type the label {TYPE_LABEL}: NAME, or Ray might launch on-demand nodes for spot ones."
    names = {name for kind in kinds for name in kind.gpu_names} | {n for room in added_by_hand for n in room.names}
    if unknown := demand.gpu_types - names:
        offered = (f"{k.instance_type or k.title}{f' ({k.gpu_model})' * bool(k.gpu_model)}" for k in kinds if k.gpus)
        listed = ", ".join(dict.fromkeys(offered)) or "it has none"
        remedy = "Choose among them, or add it with `elastic-train init --gpu-types`."
        return f"--gpu {min(unknown)} is none of this cluster's GPU types: {listed}. {remedy}"
    if demand.gpu_model and demand.gpu_model.lower() not in names:
        return f"The job keeps to the {demand.gpu_model}, which this cluster lacks. Add it with `elastic-train init`."
    of_model = {name for kind in kinds if kind.gpu_model == demand.gpu_model for name in kind.gpu_names}
    if demand.gpu_model and demand.gpu_types and demand.gpu_types.isdisjoint({demand.gpu_model.lower(), *of_model}):
        return f"The job keeps to the {demand.gpu_model}, which --gpu rules out. Change --gpu or turn bitwise off."
    order = Order(node_types, sorted(kinds, key=lambda kind: -workers_on(kind, demand)))
    opted_in = demand.on_demand_after is not None

    def add(on_demand: bool) -> Room | None:
        if sum(n for kind, n in order.wanted.items() if kind.on_demand == on_demand) >= node_types.working_nodes:
            return None
        return order.add(lambda kind: kind.on_demand == on_demand and workers_on(kind, demand) > 0)

    most = seat(added_by_hand, demand, demand.fewest, lambda _: add(False) or (add(True) if opted_in else None))
    if most == demand.fewest:
        return None
    if most:
        return f"The job needs {demand.fewest} workers, and this cluster can have {most}. Lower --workers."
    if not opted_in and add(True):
        return "Only on-demand nodes fit a worker of this job. Allow them with --on-demand-after 0s."
    sizes = dict.fromkeys(f"{kind.title} has {kind.cpus:g} CPUs and {kind.gpus:g} GPUs" for kind in kinds)
    return f"No node type fits a worker of this job: {', '.join(sizes)}. Lower --cpus-per-worker or --gpus-per-worker."
