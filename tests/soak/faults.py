"""Faults that must cost no step.

Each takes the scene and a random generator, and returns the nodes whose scripts it may end. No fault ends the oldest
node's script, so that one script lives long enough for a leak to show.
"""

import contextlib
import json
import signal
import subprocess
import threading
import time

from tests.cloud.network import GATEWAY
from tests.soak.host import send
from tests.soak.scene import HEARTBEAT_TIMEOUT, NAME, NODES


def _victim(scene, rng):
    node = rng.choice(scene.until(lambda: scene.training()[1:], "a second worker"))
    scene.note(f"    on {node}")
    return node


def _too_long(rng):
    return HEARTBEAT_TIMEOUT + rng.uniform(1, 3)


@contextlib.contextmanager
def _ending_with(undo):
    yield
    undo()


def node_killed(scene, rng):
    (node := _victim(scene, rng)).power_off(silently=rng.random() < 0.5)
    return [node]


def node_silent(scene, rng):
    (node := _victim(scene, rng)).freeze()
    scene.hold(_too_long(rng), _ending_with(node.wake if rng.random() < 0.6 else node.power_off))
    return [node]


def node_warned(scene, rng):
    (node := _victim(scene, rng)).warn(seconds := rng.uniform(4, 15))
    scene.hold(seconds, _ending_with(node.power_off))
    return [node]


def node_joins(scene, rng):
    lost = node_killed(scene, rng) if len(scene.cluster.live_nodes()) > NODES else []
    scene.note(f"    {(node := scene.cluster.add_node())} boots")
    if scene.alone:
        scene.until(lambda: node in scene.training(), f"{node} to join")
    return lost


def _kill_on_a_node(scene, rng, role):
    def candidates():
        return [(node, process) for node in scene.training()[1:] if (process := node.find(role))]

    node, process = rng.choice(scene.until(candidates, f"a {role} to kill"))
    scene.note(f"    on {node}")
    send(signal.SIGKILL, process)
    return [node]


def script_killed(scene, rng):
    return _kill_on_a_node(scene, rng, "script")


def worker_killed(scene, rng):
    return _kill_on_a_node(scene, rng, "worker")


def _kill_on_the_head(scene, role):
    send(signal.SIGKILL, process := scene.process(role))
    scene.until(lambda: scene.cluster.head.find(role) != process, f"the {role} to die")


def driver_killed(scene, rng):
    _kill_on_the_head(scene, "driver")
    return []


def driver_killed_twice(scene, rng):
    driver_killed(scene, rng)
    scene.process("driver")
    scene.wait(rng.uniform(0, 2))
    return driver_killed(scene, rng)


def driver_killed_in_a_fault(scene, rng):
    other = rng.choice([script_killed, worker_killed, node_silent, node_warned, storage_outage, partition])
    scene.note(f"    {other.__name__.replace('_', '-')}")
    lost = other(scene, rng)
    scene.wait(rng.choice([0, rng.uniform(0, HEARTBEAT_TIMEOUT)]))
    return lost + driver_killed(scene, rng)


def fleet_killed(scene, rng):
    _kill_on_the_head(scene, "fleet")
    if scene.alone:
        scene.process("fleet")
    return []


def relay_killed(scene, rng):
    def status():
        screen = scene.cli("status", NAME, "--json")
        state = json.JSONDecoder().raw_decode(screen, screen.index("{"))[0]["state"]
        assert state in ("starting", "running", "waiting"), f"`status` says:\n{screen}"
        return scene.cluster.head.find("relay")

    _kill_on_the_head(scene, "relay")
    scene.until(status, "`status` to start another relay")
    return []


def driver_stalled(scene, rng):
    send(signal.SIGSTOP, driver := scene.process("driver"))
    scene.hold(_too_long(rng), _ending_with(lambda: send(signal.SIGCONT, driver)))
    return []


def machine_stalled(scene, rng):
    # List all processes first. Listing each host's in between would stop the hosts too far apart for one stall.
    processes = [process for host in scene.cluster.hosts() if not host.frozen for process in host.processes()]
    send(signal.SIGSTOP, *processes)
    time.sleep(_too_long(rng))
    send(signal.SIGCONT, *processes)
    return []


@contextlib.contextmanager
def _storage_rule(scene, rule):
    """Adds a rule to the storage proxy for the block, on top of the rules of any overlapping faults."""
    over, below = threading.Event(), scene.proxy.rule
    scene.proxy.rule = ours = lambda *request: (not over.is_set() and rule(over)) or below(*request)
    yield
    over.set()
    if scene.proxy.rule is ours:
        scene.proxy.rule = below


def _storage_seconds(scene, rng):
    """Picks how long a storage fault lasts, which is now and then longer than a request's timeout."""
    return 40 if rng.random() < 0.1 and not scene.alone else rng.uniform(3, 7)


def storage_503(scene, rng):
    seconds, share = _storage_seconds(scene, rng), rng.choice([0.3, 0.7, 1])
    scene.hold(seconds, _storage_rule(scene, lambda over: rng.random() < share and 503))
    return []


def storage_hangs(scene, rng):
    """Holds storage requests, and carries them out in the end, perhaps long after their senders gave up."""
    scene.hold(_storage_seconds(scene, rng), _storage_rule(scene, lambda over: over.wait() and None))
    return []


def credentials_expired(scene, rng):
    scene.hold(_storage_seconds(scene, rng), _storage_rule(scene, lambda over: 400))
    return []


def storage_outage(scene, rng):
    table, port = f"inet outage{time.monotonic_ns()}", scene.proxy.url.rpartition(":")[2]
    rule = f"ip daddr {GATEWAY} tcp dport {port} {rng.choice(['drop', 'reject with tcp reset'])}"
    subprocess.run(
        ["nft", f"table {table} {{ chain c {{ type filter hook input priority 0; {rule}; }}; }}"], check=True
    )
    restore = _ending_with(lambda: subprocess.run(["nft", f"delete table {table}"], check=True))
    scene.hold(_storage_seconds(scene, rng), restore)
    return []


def disk_full(scene, rng):
    node = rng.choice(scene.until(scene.training, "a worker"))
    scene.note(f"    on {node}")
    # Each of a framework's checkpoints changes a file, and training waits until there is room to copy that.
    scene.hold(rng.uniform(4, 8), node.full_disk(), may_stall=scene.variant == "trainer")
    return []


def rank_hung(scene, rng):
    node, began = _victim(scene, rng), time.time()
    (order := node.folder / "hang").touch()
    scene.until(lambda: not (order.exists() and node.on), f"{node} to hang")
    if scene.alone:
        scene.until(lambda: scene.log.since(began, "made no progress"), "the hang to be reported")
        scene.until(lambda: scene.log.since(began, scene.script.name), "the hung rank's stack")
    return [node]


def replica_diverged(scene, rng):
    node, began = rng.choice(scene.training()), time.time()
    scene.note(f"    on {node}")
    (node.folder / "diverge").touch()
    scene.until(lambda: scene.log.since(began, "differed from most"), "the divergence to be reported")
    return []


def _partition(scene, rng, both_ways):
    """Cuts the link between two nodes. The job chooses which to keep, so either may lose its script."""
    nodes = scene.until(lambda: len(training := scene.training()) > 1 and training, "two workers")
    one, other = rng.sample(nodes[1:] if len(nodes) > 2 else nodes, 2)
    scene.note(f"    {one} does not hear {other}" + ", nor the reverse" * both_ways)
    rules = [one.firewall(f"ip saddr {other.address} drop"), other.firewall(f"ip saddr {one.address} drop")]
    scene.hold(rng.uniform(3, 15), *rules[: 1 + both_ways])
    return [one, other]


def partition(scene, rng):
    return _partition(scene, rng, both_ways=True)


def partition_one_way(scene, rng):
    return _partition(scene, rng, both_ways=False)


def partition_from_head(scene, rng):
    """Cuts a node off from the head, now and then for so long that its agent takes the head for lost."""
    node, head = _victim(scene, rng), scene.cluster.head
    seconds = 30 if rng.random() < 0.3 and not scene.alone else _too_long(rng)
    scene.hold(seconds, node.firewall(f"ip saddr {head.address} drop"), head.firewall(f"ip saddr {node.address} drop"))
    return [node]
