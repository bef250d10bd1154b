"""A stand-in for an EC2 instance, with its own network, processes, home and /tmp, an sshd and a metadata service."""

import email
import os
import subprocess
import sys
from pathlib import Path

import psutil

from tests.cloud import network
from tests.rig.metadata import MetadataMock
from tests.rig.story import Director, wait_for

_HOME = "/run/host/ubuntu"
_SSHD_CONFIG = """\
HostKey /run/host/host_key
PidFile none
UsePAM no
StrictModes no
PasswordAuthentication no
PermitRootLogin prohibit-password
PermitUserEnvironment yes
"""
_SETTINGS = {
    # `ray up` copies the code there. A real node installs it in its own venv, but the hosts share the test's.
    "PYTHONPATH": f"{_HOME}/elastic-train",
    # The head sends one report to say that statistics are off. This value is not a URL, so nothing is sent.
    "RAY_USAGE_STATS_REPORT_URL": "off",
    # All hosts share one small machine.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES": "100000000",
}
# The boot hook's time passes 60 times as fast.
_FOR_THE_HOOK = {
    "sleep": 'exec /bin/sleep "$(($1 * 1000 / 60))e-3"',
    "timeout": 'seconds=$(($1 * 1000 / 60))e-3; shift; exec /usr/bin/timeout "$seconds" "$@"',
    "shutdown": "touch /run/host/shut-down",
}


def _boot_hook(instance):
    """The part of the user data that cloud-init would run in every boot."""
    parts = email.message_from_string(instance.user_data.decode() if instance.user_data else "").walk()
    return "".join(part.get_payload() for part in parts if part.get_content_type() == "text/cloud-boothook")


class Host:
    def __init__(self, instance, public_key, folder, env, cues):
        """Boots a host for moto's `instance`. The host can see `folder`, and keeps its own files in a subfolder."""
        self.id, self.address, self.folder = instance.id, instance.private_ip, folder / instance.id
        self._cable = self.id[:15]
        name = self.name = "ip-" + self.address.replace(".", "-")
        (self.folder / "tmp").mkdir(parents=True)
        (self.folder / "ubuntu/.ssh").mkdir(parents=True)
        # The user "ubuntu" is root by another name, since this machine's Python may be readable only by root.
        self._write("passwd", f"ubuntu:*:0:0::{_HOME}:/bin/bash\n" + Path("/etc/passwd").read_text())
        self._write("hosts", f"127.0.0.1 localhost\n{self.address} {name}\n")
        self._write("sshd_config", _SSHD_CONFIG)
        self._write("ubuntu/.bashrc", "")
        self._write("ubuntu/.profile", ". ~/.bashrc\n")
        self._write("boothook", _boot_hook(instance))
        (self.folder / "bin").mkdir()
        for program, text in _FOR_THE_HOOK.items():
            self._write(f"bin/{program}", f"#!/bin/sh\n{text}\n")
            (self.folder / "bin" / program).chmod(0o755)

        unshare = ["unshare", "--net", "--pid", "--uts", "--ipc", "--mount-proc", "--fork", "--kill-child"]
        visible = [folder, sys.prefix, sys.base_prefix]
        with (self.folder / "boot.log").open("w") as log:
            self._process = subprocess.Popen(
                [*unshare, Path(__file__).with_name("boot"), self.folder, name, *visible],
                env={"PATH": os.environ["PATH"]},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        wait_for(self._listens, f"sshd on {self.id}", 30)
        with network.network_of(self._process.pid):
            network.ip("link set lo up")
            self.metadata = MetadataMock("127.0.0.1", 1338)
            self.director = Director(self, cues, self.folder)
        own = {"AWS_EC2_METADATA_SERVICE_ENDPOINT": self.metadata.url, "STORY_NODE": self.id}
        settings = _SETTINGS | self.director.env | own | env
        self._write("ubuntu/.ssh/environment", "".join(f"{key}={value}\n" for key, value in settings.items()))
        self._write("ubuntu/.ssh/authorized_keys", public_key)
        network.plug_in(self._process.pid, self._cable, self.address)

    @property
    def has_shut_down(self):
        return (self.folder / "shut-down").exists()

    def processes(self):
        return psutil.Process(self._process.pid).children(recursive=True)

    def _write(self, name, text):
        (self.folder / name).write_text(text)

    def _listens(self):
        log = (self.folder / "boot.log").read_text()
        assert self._process.poll() is None, f"{self.id} did not boot:\n{log}"
        return "Server listening" in log

    def power_off(self):
        """Unplugs the host before killing it, since peers of a terminated instance hear nothing, not even a reset."""
        network.unplug(self._cable)
        self._process.kill()
        self._process.wait()
        self.metadata.close()
        self.director.close()
