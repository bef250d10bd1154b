"""Connects a Python program to its Ray cluster, and starts an embedded one if it has none."""

from __future__ import annotations

import atexit
import logging
import os

import ray

from autoscaler import ray_private
from autoscaler.local import LocalCluster, RayStartFailed, node_environment
from elastic_agent.client import local_cluster
from elastic_agent.protocol.errors import ElasticError
from elastic_agent.protocol.spec import JobSpec
from elastic_agent.storage.environment import default_storage

_embedded: LocalCluster | None = None


def has_own_cluster() -> bool:
    """Whether the program has connected to a cluster itself, or names one in RAY_ADDRESS."""
    return not _on_embedded() if ray.is_initialized() else bool(os.environ.get("RAY_ADDRESS", "").strip())


def connect(spec: JobSpec) -> tuple[JobSpec, dict[str, str]]:
    """Returns the spec, fitted to the cluster, and the environment variables for the job's actors."""
    global _embedded
    address = os.environ.get("RAY_ADDRESS", "").strip()
    if not ray.is_initialized() and address:
        if address.lower().startswith("http"):
            raise ElasticError(
                f"RAY_ADDRESS is a dashboard, {address}, and Python needs the cluster itself. Run this program there, "
                "with `ray job submit`, or submit a script with `elastic-train submit`."
            )
        ray.init()
    elif not ray.is_initialized():
        _embedded = _start_embedded(local_cluster.fit_to_machine(spec))
    if not _on_embedded():
        return spec, {}
    spec = local_cluster.fit_to_machine(spec).model_copy(update={"storage": spec.storage or default_storage()})
    return spec, local_cluster.actor_environment()


def _on_embedded() -> bool:
    return _embedded is not None and ray.get_runtime_context().gcs_address == f"127.0.0.1:{_embedded.port}"


def _start_embedded(spec: JobSpec) -> LocalCluster:
    cluster = LocalCluster(autoscaling=local_cluster.autoscaling(spec))
    atexit.register(cluster.close)
    try:
        cluster.head.wait_until_up()
    except RayStartFailed as error:
        raise ElasticError(str(error)) from error
    os.environ.update(node_environment(os.environ, cluster.token))
    ray_private.connect_on_loopback(cluster.port, log_to_driver=False, logging_level=logging.ERROR)
    atexit.register(ray.shutdown)  # This runs before `cluster.close`, which was registered earlier.
    return cluster
