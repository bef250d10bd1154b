"""Every use of a private Ray API. The cluster tests fail when an upgrade moves one."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import ray
from ray._private import ray_constants, services, state
from ray.experimental import internal_kv
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

if TYPE_CHECKING:
    from ray.autoscaler.v2.schema import ClusterStatus

HEAD_RESOURCE = "node:__internal_head__"


def free_resources() -> dict[str, dict[str, float]]:
    """The resources that no actor or task holds, by node id."""
    free: dict[str, dict[str, float]] = state.available_resources_per_node()
    return free


def draining_nodes() -> dict[str, float | None]:
    """The nodes that Ray is draining, each with its deadline if Ray knows one."""
    return {node: deadline / 1000 or None for node, deadline in state.state.get_draining_nodes().items()}


def session_folder() -> Path:
    """The folder of Ray's session on this node."""
    node: Any = ray._private.worker._global_node
    return Path(node.get_session_dir_path())


def autoscaler_status() -> ClusterStatus:
    from ray.autoscaler.v2.sdk import get_cluster_status

    return get_cluster_status(ray.get_runtime_context().gcs_address)


def _autoscaler_report(gcs_address: str) -> Any:
    from ray._raylet import GcsClient  # type: ignore[attr-defined]
    from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply  # type: ignore[attr-defined]

    reply = GcsClient(address=gcs_address).get_cluster_status(timeout_s=10)
    return GetClusterStatusReply.FromString(reply).autoscaling_state


def autoscaler_rounds(gcs_address: str) -> int:
    """A number that changes each time the autoscaler finishes a round. It needs no `ray.init`."""
    return int(_autoscaler_report(gcs_address).last_seen_cluster_resource_state_version)


def continue_autoscaler_reports(gcs_address: str) -> None:
    """Ray discards a report with a lower version than the last, and a restarted autoscaler would count from zero."""
    from ray.autoscaler.v2 import autoscaler
    from ray.autoscaler.v2.instance_manager.storage import InMemoryStorage

    storage = InMemoryStorage()
    storage._version = _autoscaler_report(gcs_address).autoscaler_state_version
    vars(autoscaler)["InMemoryStorage"] = lambda: storage


def aws_provider() -> Any:
    """Ray's own provider for EC2. It is made to try each subnet once, where it would try the same one five times."""
    from ray.autoscaler._private.aws import node_provider

    vars(node_provider)["BOTO_CREATE_MAX_RETRIES"] = 1
    return node_provider.AWSNodeProvider


class JobActivity(NamedTuple):
    session: str  # It changes when Ray is started again.
    jobs: tuple[int, frozenset[bytes]]  # It changes with every new job, however short.
    busy: bool


def job_activity(actor_classes: Collection[str]) -> JobActivity | None:
    """Asks Ray without joining it, which would count as a job. Returns None if Ray does not answer."""

    async def ask() -> JobActivity:
        raylet: Any = ray._raylet
        gcs = raylet.GcsClient(address=services.get_ray_address_from_environment("auto", None))
        jobs = gcs.get_all_job_info(skip_submission_job_info_field=True, skip_is_running_tasks_field=True).values()
        drivers = [job for job in jobs if not job.config.ray_namespace.startswith("_ray_internal_")]
        actors = [each for each in (await gcs.async_get_all_actor_info()).values() if each.state != each.DEAD]
        submitted = frozenset(gcs.internal_kv_keys(b"_ray_internal_job_info_", namespace=b"job"))
        busy = any(not job.is_dead for job in drivers) or any(each.class_name in actor_classes for each in actors)
        return JobActivity(gcs.cluster_id.hex(), (len(drivers), submitted), busy)

    try:
        return asyncio.run(ask())
    except (ConnectionError, ray.exceptions.RayError):
        return None


def on_node_or_fail(node: str) -> NodeAffinitySchedulingStrategy:
    """If another job took the node first, the actor fails instead of waiting for ever."""
    return NodeAffinitySchedulingStrategy(node, soft=False, _fail_on_unavailable=True)


def set_job_metadata(submission: str, key: str, value: str) -> None:
    """The Jobs API has no call for this, yet it is the one thing that a client can read without starting a job."""
    record = f"_ray_internal_job_info_{submission}".encode()
    info = json.loads(internal_kv._internal_kv_get(record, namespace=b"job"))
    info["metadata"][key] = value
    internal_kv._internal_kv_put(record, json.dumps(info).encode(), namespace=b"job")


def upload_code(working_dir: Path, modules: list[Path], scratch: str) -> dict[str, Any]:
    """Uploads the code, and returns a runtime environment for an actor. Only a Ray job's may name local files."""
    from ray._private.runtime_env.py_modules import upload_py_modules_if_needed
    from ray._private.runtime_env.working_dir import upload_working_dir_if_needed

    code: dict[str, Any] = {"working_dir": str(working_dir), "py_modules": list(map(str, modules))}
    return upload_py_modules_if_needed(upload_working_dir_if_needed(code, False, scratch), False, scratch)


def keep_own_code(seconds: int) -> None:
    """Ray deletes uploaded code once the last job or detached actor that had it ends, whoever else still needs it."""
    env = ray.get_runtime_context().runtime_env
    for uri in (env.working_dir_uri(), *env.py_modules_uris()):
        if uri and uri.startswith("gcs://"):
            internal_kv._pin_runtime_env_uri(uri, expiration_s=seconds)


def connect_on_loopback(port: int, **options: Any) -> None:
    """`ray.init` for a cluster of this program's own."""
    _stay_on_loopback()
    ray.init(address=f"127.0.0.1:{port}", _node_ip_address="127.0.0.1", **options)


def _stay_on_loopback() -> None:
    """Left alone, Ray swaps 127.0.0.1 for the machine's address and listens on all."""
    services.resolve_ip_for_localhost = lambda host: host
    services.get_node_ip_address = services.node_ip_address_from_perspective = lambda address=None: "127.0.0.1"


def _run_ray_command_on_loopback() -> None:
    """Runs Ray's own command line, such as `ray start`."""
    from ray.scripts.scripts import main

    _stay_on_loopback()
    # This is set only for this process, which would otherwise refuse to add a node. Its children stay on loopback.
    ray_constants.ENABLE_RAY_CLUSTER = True
    main()


if __name__ == "__main__":
    _run_ray_command_on_loopback()
