"""A fake EC2: moto's server, changed so that each instance is a running `Host` and a launch can be refused."""

import contextlib
import logging
import threading
import time
from dataclasses import dataclass

from moto.core import DEFAULT_ACCOUNT_ID
from moto.ec2.exceptions import EC2ClientError
from moto.ec2.models import ec2_backends
from moto.ec2.responses.instances import InstanceResponse
from moto.server import ThreadedMotoServer

from tests.cloud.network import GATEWAY

REGION = "us-east-1"
URL = f"http://{GATEWAY}:5000"


@dataclass(frozen=True)
class Launch:
    time: float
    instance_type: str
    refused: bool


class Ec2:
    def __init__(self, monkeypatch, boot):
        """`boot(instance, public_key)` must start and return a Host."""
        self.sold_out, self.launches, self.hosts, self.errors = set(), [], {}, []
        self._boot, self._booting, self._lock = boot, True, threading.RLock()
        self._backend = ec2_backends[DEFAULT_ACCOUNT_ID][REGION]
        for call in ("run_instances", "terminate_instances", "stop_instances"):
            monkeypatch.setattr(InstanceResponse, call, self._with_hosts(getattr(InstanceResponse, call)))
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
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

    def _admit(self, request):
        instance_type = request._get_param("InstanceType")
        self.launches.append(Launch(time.monotonic(), instance_type, instance_type in self.sold_out))
        if instance_type in self.sold_out:
            raise EC2ClientError("InsufficientInstanceCapacity", f"There is no {instance_type} capacity in this zone.")
        # EC2 launches as many instances as it can, but moto launches only MinCount.
        request.params["MinCount"] = request.params["MaxCount"]

    def _match_hosts(self):
        running = {instance.id: instance for instance in self.instances() if instance._state.name == "running"}
        for gone in self.hosts.keys() - running.keys():
            self.hosts.pop(gone).power_off()
        for instance in running.values():
            if self._booting and instance.id not in self.hosts:
                self.hosts[instance.id] = self._boot(instance, self._backend.key_pairs[instance.key_name].public_key)


def _tags(instance):
    return {tag["key"]: tag["value"] for tag in instance.get_tags()}
