"""Tells what a job will cost an hour on a cluster file's nodes, before any is launched."""

from __future__ import annotations

import contextlib
import math
import threading
import time
from pathlib import Path

from autoscaler.billing import Product
from autoscaler.demand import Demand
from autoscaler.node_types import AwsCluster, gpu_names
from autoscaler.packing import Room, seat
from autoscaler.prices import PriceBook
from elastic_agent.aws import api, layout
from elastic_agent.aws.layout import ClusterLayout, NodeLayout
from elastic_agent.protocol.spec import JobSpec

LONGEST_WAIT = 3.0


class Estimate:
    """Looks prices up in a thread, so that a slow or failed look-up cannot hold up the submission."""

    def __init__(self, file: Path, spec: JobSpec) -> None:
        self._text = "Its hourly price is unknown, since AWS has not answered."
        self._thread = threading.Thread(target=self._look_up, args=(file, spec), daemon=True)
        self._thread.start()

    def text(self) -> str:
        """As much as is known after a short wait."""
        self._thread.join(LONGEST_WAIT)
        return self._text

    def _look_up(self, file: Path, spec: JobSpec) -> None:
        try:
            cluster = layout.read(file)
            if cluster.region.startswith("cn-"):
                raise LookupError("Prices in China are not in dollars.")
            book = PriceBook(AwsCluster(cluster.name, cluster.region, 0), cluster.max_nodes)
            with api.explained():
                counts = _node_counts(cluster, spec)
                workers = _workers(book, cluster, counts)
        except Exception as error:  # The price is only advice, whatever went wrong with it.
            self._text = f"Its hourly price is unknown. {error}"
            return
        # On-demand prices come from another service, with a permission of its own, so the rest is told without them.
        fallback = [each for each in counts if not each[0].spot] if spec.on_demand_after is not None else []
        on_demand = " On-demand nodes cost more." * bool(fallback)
        self._text = f"{workers}{on_demand} The head, disks and traffic are extra."
        with contextlib.suppress(Exception):
            if fallback:
                most = max(fewest * book.on_demand_price(Product(node.instance_type)) for node, fewest, _ in fallback)
                on_demand = f" On demand, its minimum costs up to ${most:,.2f}."
            (head,) = (book.on_demand_price(Product(node.instance_type)) for node in cluster.nodes if node.head)
            self._text = f"{workers}{on_demand} The head adds ${head:,.2f}. Disks and traffic are extra."


def _node_counts(cluster: ClusterLayout, spec: JobSpec) -> list[tuple[NodeLayout, int, int]]:
    """Each type that can hold the job, with the fewest and the most nodes of it that the job would use."""
    gpus = int(any(node.gpus for node in cluster.workers)) if spec.gpus_per_worker is None else spec.gpus_per_worker
    demand, counts = Demand(spec.name, 1, 1, gpus, spec.cpus_per_worker, gpu_types=frozenset(spec.gpu_types)), []
    models = _gpu_models(cluster) if spec.gpu_types else {}
    for node in cluster.workers:
        room = Room(node.cpus, node.gpus, gpu_names(models.get(node.instance_type), node.instance_type, node.name))
        each, limit = seat([room], demand, int(node.cpus)), min(cluster.max_nodes, node.max_nodes)
        if each * limit >= spec.min_workers:
            most = min(limit, math.ceil(spec.max_workers / each)) if spec.max_workers else limit
            counts.append((node, math.ceil(spec.min_workers / each), most))
    if not counts:
        raise LookupError("No one node type holds the job.")
    return counts


def _gpu_models(cluster: ClusterLayout) -> dict[str, str]:
    names = sorted({node.instance_type for node in cluster.workers})
    found = api.Aws(cluster.region).client("ec2").describe_instance_types(InstanceTypes=names)["InstanceTypes"]
    return {info["InstanceType"]: info["GpuInfo"]["Gpus"][0]["Name"] for info in found if "GpuInfo" in info}


def _workers(book: PriceBook, cluster: ClusterLayout, counts: list[tuple[NodeLayout, int, int]]) -> str:
    if spot := [each for each in counts if each[0].spot]:
        prices = book.spot_prices(sorted({node.instance_type for node, _, _ in spot}), time.time())
    else:
        prices = {(product := Product(node.instance_type)): book.on_demand_price(product) for node, _, _ in counts}
    totals = [
        (price * fewest, price * most)
        for node, fewest, most in spot or counts
        for product, price in prices.items()
        if product.instance_type == node.instance_type
        and (not spot or not cluster.zones or product.spot_zone in cluster.zones)
    ]
    if not totals:
        raise LookupError("EC2 lists no price for these types and zones.")
    low, high = f"${min(low for low, _ in totals):,.2f}", f"${max(high for _, high in totals):,.2f}"
    amount = low if low == high else f"{low} to {high}"
    return f"Its workers will cost about {amount} an hour, at today's {'spot' if spot else 'on-demand'} prices."
