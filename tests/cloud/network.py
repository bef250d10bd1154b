"""The test network: a bridge with the address range of moto's default VPC, and no route to anything else."""

import contextlib
import ctypes
import ipaddress
import os
import subprocess

GATEWAY = "172.31.0.1"  # The address of the user's machine, where the fake AWS answers too.
_CLONE_NEWNET = 0x40000000


def ip(command):
    return subprocess.run(["ip", *command.split()], check=True, stdout=subprocess.PIPE, text=True).stdout


def make_bridge():
    assert os.environ.get("CLOUD_RIG_ISOLATED") and not ip("route"), "Start this test with tests/cloud/run."
    ip("link set lo up")
    # Without a MAC address of its own, a bridge borrows a port's, and changes it when that host ends.
    ip("link add vpc address 02:00:00:00:00:01 type bridge")
    ip(f"address add {GATEWAY}/16 dev vpc")
    ip("link set vpc up")


def plug_in(pid, cable, address):
    # Derive the MAC from the IP address, which a later instance may reuse while peers still cache the first one's MAC.
    hardware = "02:00:" + ipaddress.ip_address(address).packed.hex(":")
    ip(f"link add {cable} type veth peer name eth0 address {hardware} netns {pid}")
    ip(f"link set {cable} master vpc up")
    with network_of(pid):
        ip(f"address add {address}/16 dev eth0")
        ip("link set eth0 up")


def unplug(cable):
    ip(f"link delete {cable}")


@contextlib.contextmanager
def network_of(pid):
    """Moves this thread into a process's network namespace. What it creates in the block stays in that namespace."""
    with open("/proc/thread-self/ns/net") as ours, open(f"/proc/{pid}/ns/net") as theirs:
        _enter(theirs)
        try:
            yield
        finally:
            _enter(ours)


def _enter(namespace):
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "Cannot enter a network namespace")
