"""Starts and finds driver actors, from a process that is connected to Ray."""

from __future__ import annotations

import contextlib
import time
from importlib.metadata import version
from typing import Any

import ray

from autoscaler import ray_private
from elastic_agent.agent.payload import Payload
from elastic_agent.driver.actor import Driver
from elastic_agent.jobstore import runs
from elastic_agent.protocol.errors import ElasticError
from elastic_agent.protocol.spec import Submission
from elastic_agent.storage.environment import NAMESPACE

_OLDEST_RAY = (2, 61)


def start(submission: Submission, payload: Payload, **options: Any) -> Any:
    name = submission.spec.name
    if tuple(map(int, version("ray").split(".")[:2])) < _OLDEST_RAY:
        raise ElasticError(
            f"The cluster has Ray {version('ray')}, and elastic-train needs {'.'.join(map(str, _OLDEST_RAY))} or newer."
        )
    if earlier := find(name):
        _retire(earlier, name)
    # The strategy keeps it out of the caller's placement group, which a Tune trial has.
    place = {"num_cpus": 0, "resources": {ray_private.HEAD_RESOURCE: 0.001}, "scheduling_strategy": "DEFAULT"}
    driver = ray.remote(max_restarts=-1, max_task_retries=-1)(Driver)
    try:
        actor: Any = driver.options(name=name, namespace=NAMESPACE, **place, **options).remote(
            submission, bool(payload)
        )
    except ValueError:
        if find(name):
            raise runs.already_running(name) from None
        raise
    try:
        if refusal := ray.get(actor.start.remote(payload)):
            raise ElasticError(refusal)
    except BaseException:
        ray.kill(actor)
        raise
    return actor


def find(name: str) -> Any:
    try:
        return ray.get_actor(name, namespace=NAMESPACE)
    except ValueError:
        return None


def end(actor: Any) -> None:
    """Ends a driver whose job has ended."""
    with contextlib.suppress(ray.exceptions.RayActorError):
        ray.get(actor.forget.remote())
    ray.kill(actor)


def _retire(actor: Any, name: str) -> None:
    """Frees the name, if its driver only lingers after the end of its job."""
    try:
        update = ray.get(actor.poll.remote(0))
    except ray.exceptions.RayActorError:
        return
    if not (update and update[0].ended):
        raise runs.already_running(name)
    end(actor)
    while find(name):
        time.sleep(0.2)
