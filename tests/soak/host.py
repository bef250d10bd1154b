"""A stand-in for a machine that runs one command, with its own address, processes, home and small /tmp."""

import contextlib
import errno
import ipaddress
import itertools
import json
import os
import signal
import subprocess
import time
from pathlib import Path

import psutil

from tests.cloud import network
from tests.rig.ray_stage import is_gone
from tests.rig.story import wait_for

_TITLES = {"ray::Driver": "driver", "ray::Fleet": "fleet", "ray::AgentActor": "worker"}
_MODULES = {"elastic_agent.client.relay": "relay", "elastic_agent.runner": "script"}
_numbers = itertools.count(1)


class Host:
    def __init__(self, kind, folder):
        number = next(_numbers)
        self.name, self.address = f"{kind}{number}", str(ipaddress.ip_address(network.GATEWAY) + number)
        self.folder = folder / self.name
        self.folder.mkdir()
        self.on = self.frozen = self.warned = False

    def __repr__(self):
        return f"{self.name} ({self.address})"

    def boot(self, command, env):
        (self.folder / "hosts").write_text(f"127.0.0.1 localhost\n{self.address} {self.name}\n")
        # Ray's head asks the clouds' metadata services where it is, unless its home holds this file.
        (self.folder / "ray_bootstrap_config.yaml").write_text("{}")
        own = {"HOME": self.folder, "TMPDIR": "/tmp", "ELASTIC_TRAIN_NOTICE_FILE": self.folder / "notice.json"}
        unshare = ["unshare", "--net", "--pid", "--uts", "--ipc", "--mount-proc", "--fork", "--kill-child"]
        with (self.folder / "boot.log").open("w") as log:
            self._process = subprocess.Popen(
                [*unshare, Path(__file__).with_name("boot"), self.name, *command],
                env=env | own,
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        theirs = f"/proc/{self._process.pid}/ns/net"
        wait_for(lambda: os.readlink(theirs) != os.readlink("/proc/self/ns/net"), f"the network of {self}", 30)
        # Hold the namespace open, so that its link and firewall can still be removed after the command has ended.
        self._network = os.open(theirs, os.O_RDONLY)
        network.plug_in(self._process.pid, self.name, self.address)
        self.on = True

    @property
    def running(self):
        return self._process.poll() is None

    @property
    def screen(self):
        return (self.folder / "boot.log").read_text(errors="replace")

    def processes(self):
        return psutil.Process(self._process.pid).children(recursive=True) if self.running else []

    def find(self, role):
        return next((process for process in self.processes() if role_of(process) == role), None)

    def freeze(self):
        self.frozen = True
        for _ in range(2):  # A process may have forked during the first pass.
            send(signal.SIGSTOP, *self.processes())

    def wake(self):
        self.frozen = False
        send(signal.SIGCONT, *self.processes())

    def warn(self, seconds):
        self.warned = True
        (partial := self.folder / "notice.partial").write_text(json.dumps({"deadline": time.time() + seconds}))
        partial.replace(self.folder / "notice.json")

    def power_off(self, silently=True):
        """Kills the host. Unless `silently`, its peers see its connections close."""
        if not self.on:
            return
        self.on, processes = False, self.processes()
        if silently:
            network.unplug(self.name)
        self._process.kill()
        self._process.wait()
        wait_for(lambda: all(is_gone(process.pid) for process in processes), f"the end of {self}", 60)
        if not silently:
            network.unplug(self.name)
        os.close(self._network)

    @contextlib.contextmanager
    def firewall(self, rule):
        """Applies an nftables rule to the host's incoming packets during the block."""
        table = f"inet fault{next(_numbers)}"
        self._nft(f"table {table} {{\nchain input {{\ntype filter hook input priority 0\n{rule}\n}}\n}}")
        yield
        if self.on:
            self._nft(f"delete table {table}")

    def _nft(self, text):
        command = ["nsenter", f"--net=/proc/{os.getpid()}/fd/{self._network}", "nft", "-f", "-"]
        subprocess.run(command, input=text + "\n", text=True, check=True)

    @contextlib.contextmanager
    def full_disk(self):
        # The file has no name, so closing it frees the space.
        filler = os.open(f"/proc/{self._process.pid}/root/tmp", os.O_TMPFILE | os.O_WRONLY)
        assert os.fstat(filler).st_dev != os.stat("/tmp").st_dev, f"{self} has no /tmp of its own yet."
        try:
            while True:
                os.write(filler, bytes(2**20))
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise
        yield
        os.close(filler)


def role_of(process):
    """Returns which of elastic-train's processes this is, such as "driver", or None."""
    with contextlib.suppress(psutil.NoSuchProcess):
        words = " ".join(process.cmdline()).split() or [""]
        module = words[words.index("-m") + 1] if "-m" in words[:3] else None
        return _TITLES.get(words[0].partition(".")[0]) or _MODULES.get(module)


def send(number, *processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)
