"""A fake EC2: moto's server, changed so that each instance is a running `Host` and a call can be refused."""

import contextlib
import logging
import math
import threading
import time
from dataclasses import dataclass

from moto.core import DEFAULT_ACCOUNT_ID
from moto.ec2.exceptions import EC2ClientError
from moto.ec2.models import ec2_backends
from moto.ec2.responses.instances import InstanceResponse
from moto.ec2.responses.tags import TagResponse
from moto.server import ThreadedMotoServer

from tests.cloud.network import GATEWAY

REGION = "us-east-1"
URL = f"http://{GATEWAY}:5000"


@dataclass(frozen=True)
class Launch:
    time: float
    instance_type: str
    zone: str
    granted: int


class Ec2:
    def __init__(self, monkeypatch, boot):
        """`boot(instance, public_key)` must start and return a Host."""
        self.launches, self.hosts, self.errors, self._names = [], {}, [], {}
        # How many spot instances there may be of a type in a zone, and in all.
        self.stock, self.quota = lambda instance_type, zone: math.inf, math.inf
        self.tags_to_refuse = 0
        self._boot, self._booting, self._lock = boot, True, threading.RLock()
        self._backend = ec2_backends[DEFAULT_ACCOUNT_ID][REGION]
        for call in ("run_instances", "terminate_instances", "stop_instances"):
            monkeypatch.setattr(InstanceResponse, call, self._with_hosts(getattr(InstanceResponse, call)))
        monkeypatch.setattr(TagResponse, "create_tags", self._refusing(TagResponse.create_tags))
        logging.getLogger("werkzeug").setLevel(logging.CRITICAL)  # moto has no price list, and says so at length.
        self._server = ThreadedMotoServer(GATEWAY, 5000, verbose=False)
        self._server.start()

    def instances(self, kind=None):
        """Lists the instances that still cost money, stopped ones included. `kind` is "head" or "worker"."""
        with self._lock:
            return [
                instance
                for reservation in self._backend.reservations.values()
                for instance in reservation.instances
                if instance._state.name != "terminated" and kind in (None, _tags(instance).get("ray-node-type"))
            ]

    def terminate(self, *ids):
        with self._lock:
            self._backend.terminate_instances(list(ids))
            self._match_hosts()

    def zone_of(self, id):
        return self._backend.get_instance(id)._placement.zone

    def name_of(self, id):
        return self._names[id]

    def obey_shutdowns(self):
        with self._lock:
            for id in [id for id, host in self.hosts.items() if host.has_shut_down]:
                stays = self._backend.get_instance(id).instance_initiated_shutdown_behavior != "terminate"
                (self._backend.stop_instances if stays else self._backend.terminate_instances)([id])
                self._match_hosts()

    @contextlib.contextmanager
    def slow_boots(self):
        """Instances that are launched inside the block boot only when it ends."""
        self._booting = False
        yield
        with self._lock:
            self._booting = True
            self._match_hosts()

    def close(self):
        self._server.stop()
        for host in self.hosts.values():
            host.power_off()

    def _with_hosts(self, call):
        def answer(request):
            with self._lock:
                if call.__name__ == "run_instances" and not request._get_param("DryRun", False):
                    self._admit(request)
                result = call(request)
                try:
                    self._match_hosts()
                except Exception as error:  # Otherwise only Ray would see the error, and it would retry.
                    self.errors.append(error)
                return result

        return answer

    def _refusing(self, call):
        def answer(request):
            if self.tags_to_refuse:
                self.tags_to_refuse -= 1
                raise EC2ClientError("UnauthorizedOperation", "You are not authorized to perform this operation.")
            return call(request)

        return answer

    def _admit(self, request):
        if not request._get_param("InstanceMarketOptions"):
            return
        kind = request._get_param("InstanceType")
        zone = self._backend.get_subnet(request._get_param("SubnetId")).availability_zone
        workers = self.instances("worker")
        in_stock = self.stock(kind, zone) - sum(
            (each.instance_type, each._placement.zone) == (kind, zone) for each in workers
        )
        granted = max(0, min(int(request._get_param("MaxCount")), in_stock, self.quota - len(workers)))
        self.launches.append(Launch(time.monotonic(), kind, zone, granted))
        if len(workers) >= self.quota:
            raise EC2ClientError("MaxSpotInstanceCountExceeded", "Max spot instance count exceeded")
        if not granted:
            raise EC2ClientError("InsufficientInstanceCapacity", f"There is no {kind} capacity in {zone}.")
        # EC2 launches as many instances as it can, but moto launches only MinCount.
        request.params["MinCount"] = request.params["MaxCount"] = granted

    def _match_hosts(self):
        running = {instance.id: instance for instance in self.instances() if instance._state.name == "running"}
        for gone in self.hosts.keys() - running.keys():
            self.hosts.pop(gone).power_off()
        for instance in running.values():
            if self._booting and instance.id not in self.hosts:
                self.hosts[instance.id] = self._boot(instance, self._backend.key_pairs[instance.key_name].public_key)
                self._names[instance.id] = self.hosts[instance.id].name


def _tags(instance):
    return {tag["key"]: tag["value"] for tag in instance.get_tags()}
