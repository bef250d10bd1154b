"""Ray's provider for EC2, changed so that no failure is silent or bills for ever. It runs in Ray's monitor."""

from __future__ import annotations

import argparse
import contextlib
import logging
import math
import os
import threading
import time
from collections import Counter
from pathlib import Path
from typing import Any

from botocore.exceptions import BotoCoreError, ClientError
from ray.autoscaler import tags as ray_tags
from ray.autoscaler.node_launch_exception import NodeLaunchException

from autoscaler import ray_private
from autoscaler.aws import launches, user_data, watchdog
from autoscaler.aws.set_up_log import SetUpLog
from autoscaler.refusals import FailedBoot, Reason

_log = logging.getLogger("ray.autoscaler.elastic_train")  # Ray's own loggers write to monitor.log.
# Ray would try a third time, and then keep the node for 40 s more.
_SET_UP_TRIES = 2
# Just under Ray's own limit, at which it would end the node and keep no reason.
_LONGEST_SET_UP = 0.97 * float(os.environ.get("RAY_AUTOSCALER_RECONCILE_RAY_INSTALL_STATUS_TIMEOUT_S", 1800))
# Ray replaces a failed node in the same round. The fleet needs a moment to hear of the failure and change its request.
_HOLD = 10.0
# Ray repeats a launch in the round in which it reports the refusal, and EC2 need not be asked again so soon.
_REFUSAL_STANDS = 4.0
_LONGEST_MESSAGE = 300  # A refused permission comes with a page of base64.
_STATUS, _TYPE = ray_tags.TAG_RAY_NODE_STATUS, ray_tags.TAG_RAY_USER_NODE_TYPE


class Ec2Provider(ray_private.aws_provider()):  # type: ignore[misc]
    def __init__(self, provider_config: dict[str, Any], cluster_name: str) -> None:
        super().__init__(provider_config, cluster_name)
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        parser.add_argument("--gcs-address")
        parser.add_argument("--logs-dir", type=Path)
        self._monitor = parser.parse_known_args()[0]
        self._lock = threading.RLock()
        self._failures: Counter[str] = Counter()
        self._setting_up_since: dict[str, float] = {}
        self._given_up: set[str] = set()
        self._refused_until: dict[str, float] = {}
        if self._monitor.logs_dir:  # Commands such as `ray down` on the head make a provider too.
            launches.folder(self._monitor.logs_dir).mkdir(exist_ok=True)
            self._record = launches.read(self._monitor.logs_dir)
            ray_private.continue_autoscaler_reports(self._monitor.gcs_address)
            watchdog.start(self._monitor.gcs_address, self._monitor.logs_dir)

    def create_node(self, node_config: dict[str, Any], tags: dict[str, str], count: int) -> Any:
        if time.monotonic() < self._refused_until.get(kind := tags[_TYPE], -math.inf):
            raise NodeLaunchException(self._record.reasons[kind].code, self._record.reasons[kind].text, None)
        try:
            return super().create_node(user_data.with_timer(node_config, self._monitor.gcs_address), tags, count)
        except NodeLaunchException as error:
            self._refuse(kind, Reason(error.category, error.description[:_LONGEST_MESSAGE]), _REFUSAL_STANDS)
            raise
        except Exception as error:
            self._refuse(kind, Reason(type(error).__name__, str(error)[:_LONGEST_MESSAGE]), _REFUSAL_STANDS)
            raise

    def non_terminated_nodes(self, tag_filters: dict[str, str]) -> list[str]:
        nodes: list[str] = super().non_terminated_nodes(tag_filters)
        for node in nodes:
            if time.monotonic() - self._setting_up_since.get(node, math.inf) > _LONGEST_SET_UP:
                self._give_up(node, f"had not finished its set-up after {_LONGEST_SET_UP / 60:.0f} minutes")
        return nodes

    def set_node_tags(self, node_id: str, tags: dict[str, str]) -> None:
        """Ray batches these calls, and one that fails leaves its other threads waiting for ever."""
        with self.tag_cache_lock:
            self.tag_cache[node_id].update(tags)  # The autoscaler goes by this copy.
        if tags.get(_STATUS) == ray_tags.STATUS_WAITING_FOR_SSH:
            self._setting_up_since.setdefault(node_id, time.monotonic())
        if tags.get(_STATUS) == ray_tags.STATUS_UP_TO_DATE:
            self._setting_up_since.pop(node_id, None)
            with self._lock:
                self._record.proven = True
                launches.write(self._monitor.logs_dir, self._record)
        try:
            self._tag(node_id, tags)
        except (BotoCoreError, ClientError) as error:
            _log.warning("Could not tag %s, which only `ray status` and the console will miss: %s", node_id, error)
        if tags.get(_STATUS) == ray_tags.STATUS_UPDATE_FAILED:
            self._failures[node_id] += 1
            # The set-up of an instance that EC2 has taken back fails too.
            if self._failures[node_id] == _SET_UP_TRIES and node_id in super().non_terminated_nodes({}):
                self._give_up(node_id, "failed in its set-up")

    def get_command_runner(self, log_prefix: str, node_id: str, *args: Any, **options: Any) -> Any:
        auth_config, cluster_name, process_runner, *rest = args
        runner = self._set_up_log(node_id) if self._monitor.logs_dir else process_runner
        return super().get_command_runner(log_prefix, node_id, auth_config, cluster_name, runner, *rest, **options)

    def _tag(self, node: str, tags: dict[str, str]) -> None:
        named = {"Name" if key == ray_tags.TAG_RAY_NODE_NAME else key: value for key, value in tags.items()}
        request = {"Resources": [node], "Tags": [{"Key": k, "Value": v} for k, v in named.items()]}
        for pause in (0.5, 1, 2):  # EC2 may not know a new instance yet, or the tag that the head's role asks for.
            with contextlib.suppress(BotoCoreError, ClientError):
                self.ec2.meta.client.create_tags(**request)
                return
            time.sleep(pause)
        self.ec2.meta.client.create_tags(**request)

    def _give_up(self, node: str, how: str) -> None:
        kind = self.node_tags(node)[_TYPE]
        with self._lock:
            if node not in self._given_up:
                self._given_up.add(node)
                text = f"({node}) {how}. Its log ends:\n{self._set_up_log(node).last_lines()}"
                self._record.failed_boots.append(FailedBoot(node, kind, time.time(), text))
            self._refuse(kind, launches.HELD_BACK, _HOLD)
        self.ec2.meta.client.terminate_instances(InstanceIds=[node])

    def _refuse(self, kind: str, reason: Reason, seconds: float) -> None:
        with self._lock:
            self._record.reasons[kind], self._refused_until[kind] = reason, time.monotonic() + seconds
            launches.write(self._monitor.logs_dir, self._record)

    def _set_up_log(self, node: str) -> SetUpLog:
        return SetUpLog(launches.folder(self._monitor.logs_dir) / f"set-up-{node}.log")
