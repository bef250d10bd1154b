"""Runs each Ray Tune trial as an elastic job. See docs/reference/python.md."""

from __future__ import annotations

import dataclasses
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from autoscaler.ray_private import HEAD_RESOURCE
from elastic_agent.agent import payload
from elastic_agent.client.handle import Handle
from elastic_agent.client.submitting import Packed, Target, pack
from elastic_agent.protocol.errors import ElasticError

try:
    from ray import tune
    from ray.tune.result import RESULT_DUPLICATE
except ImportError as error:
    raise ImportError("Ray Tune is not installed. Run `pip install 'elastic-train[tune]'`.") from error

__all__ = ["trainable"]

# A trial's actor only follows its job, from the head, which is never preempted. This leaves room for 16 at a time.
_SHARE_OF_HEAD = 0.06


def trainable(target: Target, *args: Any, metric: str | None = None, **options: Any) -> Any:
    """Each trial runs `target` as a job, with the options of `elastic_agent.submit`.

    With `metric`, a trial reports only when that is logged, along with the latest value of every other.
    """
    trial = tune.with_parameters(ElasticTrial, packed=pack(target, *args, **options), metric=metric)
    return tune.with_resources(trial, tune.PlacementGroupFactory([{HEAD_RESOURCE: _SHARE_OF_HEAD}]))


class ElasticTrial(tune.Trainable):
    def setup(self, config: dict[str, Any], packed: Packed, metric: str | None) -> None:  # type: ignore[override]
        self._packed, self._metric = packed, metric
        self._name = re.sub(r"[^\w.-]", "-", f"{packed.submission.spec.name[:40]}-{self.trial_id}", flags=re.ASCII)[:63]
        self._job: Handle | None = None
        self._results = self._follow(config)
        self._reported: dict[str, float] = {}  # The last step of each metric, kept through a pause.

    def step(self) -> dict[str, Any]:
        # Tune takes a duplicate for the end of the trial, and does not count it as a result.
        return next(self._results, {RESULT_DUPLICATE: True})

    def save_checkpoint(self, checkpoint_dir: str) -> dict[str, Any]:
        """Saves only what has been reported, since the model is in the job's own checkpoints."""
        return {"job": self._name, "reported": self._reported}

    def load_checkpoint(self, checkpoint: dict[str, Any] | None) -> None:
        assert checkpoint
        if checkpoint["job"] != self._name:
            raise ElasticError(
                "A trial resumes only from its own checkpoints, so schedulers that copy another's, such as "
                "PopulationBasedTraining, are not supported. Use ASHAScheduler."
            )
        self._reported = checkpoint["reported"]

    def cleanup(self) -> None:
        if self._job:
            self._job.cancel()

    def _follow(self, config: dict[str, Any]) -> Iterator[dict[str, Any]]:
        self._job = self._configured(config).start()
        latest: dict[str, float] = {}
        for row in self._job.metrics():
            step = row.pop("step")
            fresh = {name: value for name, value in row.items() if step > self._reported.get(name, -1)}
            self._reported |= dict.fromkeys(fresh, step)
            latest |= row
            if self._metric in fresh if self._metric else fresh:
                yield (latest if self._metric else fresh) | {"step": step}
        self._job.result()
        if self._metric and self._metric not in self._reported:
            raise ElasticError(f"The job never logged {self._metric!r}. It logged {sorted(self._reported)}.")

    def _configured(self, config: dict[str, Any]) -> Packed:
        packed, spec = self._packed, self._packed.submission.spec
        if packed.objects:
            packed = dataclasses.replace(packed, objects=packed.objects | {"config": payload.put(config)})
        flags = () if packed.objects else tuple(_flags(config))
        submission = packed.submission.with_settings(name=self._name, args=(*spec.args, *flags))
        return dataclasses.replace(packed, submission=submission)


def _flags(config: Mapping[str, Any], prefix: str = "--") -> Iterator[str]:
    for name, value in config.items():
        if isinstance(value, Mapping):
            yield from _flags(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}={json.dumps(value) if isinstance(value, list | tuple) else value}"
