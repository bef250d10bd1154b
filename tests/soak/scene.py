"""The soak job and its cluster. Whenever the test waits, the scene ends faults, replaces nodes and checks the job."""

import contextlib
import math
import time

from elastic_agent.jobstore import runs
from elastic_agent.storage import job_storage
from tests.rig.ray_stage import Background
from tests.soak.cluster import Cluster
from tests.soak.evidence import SCRIPT, TRAINER_SCRIPT, Log, Trace
from tests.soak.usage import Usage

NAME, BUCKET = "soak", "soak"
STORAGE = f"s3://{BUCKET}/jobs"
NODES, HEARTBEAT_TIMEOUT = 3, 4
_OPTIONS = [
    *("--name", NAME, "--storage", STORAGE, "--checkpoint-every", "3s"),
    *("--heartbeat-timeout", f"{HEARTBEAT_TIMEOUT}s", "--step-timeout", "12s"),
]
_TIMEOUT = 240
_UNUSED_FOR = 100  # Longer than the job excludes a node after a problem.
_INSPECT_EVERY = 3


class Scene:
    def __init__(self, folder, proxy, variant):
        """`variant` is "bitwise", "sharded", "trainer" or None."""
        self.variant, self.group_size = variant, 2 if variant == "sharded" else 1
        self.script = TRAINER_SCRIPT if variant == "trainer" else SCRIPT
        self.folder, self.proxy, self._began = folder, proxy, time.time()
        self.storage = job_storage(STORAGE, NAME)  # The test reaches storage directly, without the faulty proxy.
        self.trace, self.log, self.usage = Trace(folder / "trace.jsonl"), Log(folder, self.clock), Usage()
        self.cluster = self.status = None
        self.tended = False  # Whether the job should be running on `cluster`.
        self.alone = False  # Whether the current fault overlaps with no other.
        self._lasting, self._used_at, self._inspected_at = [], {}, -math.inf

    def clock(self, at):
        return f"[{time.strftime('%H:%M:%S', time.localtime(at))} {at - self._began:6.1f} s]"

    def note(self, text):
        line = f"{self.clock(time.time())} step {self.trace.steps} on {len(self.trace.scripts())}: {text}"
        print(line)
        for path in (self.folder / "faults.log", self.log.path):
            with path.open("a") as file:
                print(line, file=file)

    def new_cluster(self):
        cluster = Cluster(self.folder, self.proxy.url, self.group_size)
        self.until(cluster.is_up, f"Ray on {cluster.head}")
        for _ in range(NODES):
            cluster.add_node()
        return cluster

    def submit(self):
        self.cluster = self.new_cluster()
        workers = f"{self.group_size}:{self.group_size * (NODES + 1)}"
        args = [self.folder, *[f"--{self.variant}"] * (self.variant in ("bitwise", "sharded"))]
        self.cli("submit", self.script, *_OPTIONS, "--workers", workers, "--detach", "--", *args)
        self.tended = True

    def resume_on(self, cluster):
        self.cluster, self.tended = cluster, False
        self.cli("resume", NAME, "--storage", STORAGE, "--detach")
        self.tended = True

    def cli(self, *args):
        command = Background(self.folder, *args, env=self.cluster.client_env)
        self.until(lambda: command.process.poll() is not None, f"`elastic-train {args[0]}`")
        assert command.process.returncode == 0, f"`elastic-train {args[0]}` failed:\n{command.screen}"
        return command.screen

    def training(self):
        """Returns the healthy nodes that took part in the last steps, oldest first."""
        names = {name for name, _ in self.trace.scripts()}
        return [node for node in self.cluster.live_nodes() if node.name in names and not (node.frozen or node.warned)]

    def process(self, role):
        return self.until(lambda: self.cluster.head.find(role), f"a {role} process")

    def hold(self, seconds, *faults, may_stall=False):
        """Keeps `faults`, which are context managers, for `seconds`. If no other overlaps, the job must train on."""
        stack = contextlib.ExitStack()
        for fault in faults:
            stack.enter_context(fault)
        if self.alone:
            self.wait(seconds)
            if not may_stall:
                self.await_steps("steps while the fault lasts")
            stack.close()
        else:
            self._lasting.append((time.monotonic() + seconds, stack))

    def settle(self):
        """Ends all faults, and waits until every node trains and the driver commits."""

        def whole():
            nodes = len(self.cluster.live_nodes())
            return len(self.training()) == nodes >= NODES and len(self.trace.scripts()) >= nodes * self.group_size

        def steady():
            self.until(whole, "every node to train")
            scripts = self.trace.scripts()
            self.await_checkpoint()
            self.await_steps("steps with no fault")
            return whole() and self.trace.scripts() == scripts

        self._end_faults(math.inf)
        self.until(steady, "the job to settle")

    def await_steps(self, what, workers=1):
        """Waits for several steps, since one may be almost over, and a lost script is noticed only after two."""
        self._pulse()
        before = self.trace.steps + self.trace.redone
        self.until(lambda: self.trace.steps + self.trace.redone > before + 3 and len(self.training()) >= workers, what)

    def await_checkpoint(self):
        now = time.time()
        self.until(lambda: self.log.since(now, topic="checkpoint"), "a checkpoint")

    def wait(self, seconds):
        end = time.monotonic() + seconds
        self.until(lambda: time.monotonic() >= end, "time to pass")

    def until(self, condition, what):
        deadline = time.monotonic() + _TIMEOUT
        while True:
            self._pulse()
            if value := condition():
                return value
            assert time.monotonic() < deadline, f"Gave up waiting for {what}."
            time.sleep(0.1)

    def _pulse(self):
        self.trace.read({node.name for node in self.cluster.nodes} if self.cluster else ())
        self.log.read()
        self._end_faults(time.monotonic())
        if self.tended:
            self._replace_nodes()
            if time.monotonic() > self._inspected_at + _INSPECT_EVERY:
                self._inspect()

    def _end_faults(self, now):
        due = [stack for end, stack in self._lasting if end <= now]
        self._lasting = [(end, stack) for end, stack in self._lasting if end > now]
        for stack in due:
            stack.close()

    def _replace_nodes(self):
        """Replaces dead, unused and excluded nodes, as an autoscaler would."""
        now, training = time.monotonic(), self.training()
        for node in self.cluster.live_nodes():
            if node in training or not training or node not in self._used_at:
                self._used_at[node] = now
            if not node.running:
                why = "Ray has exited"
            elif now - self._used_at[node] > _UNUSED_FOR:
                why = f"it has not trained for {_UNUSED_FOR} s"
            elif self.log.since(0, f"Node {node.address} keeps failing"):
                why = "the job avoids it"
            else:
                continue
            self.note(f"    {node} is given up: {why}")
            node.power_off()
        while sum(not node.warned for node in self.cluster.live_nodes()) < NODES:
            self.note(f"    {self.cluster.add_node()} boots")

    def _inspect(self):
        self._inspected_at = time.monotonic()
        assert self.cluster.head.running, f"Ray has exited on the head:\n{self.cluster.head.screen}"
        self.status = runs.read_status(self.storage)
        assert not self.status.ended, f"The job has {self.status.state}: {self.status.reason}"
        self.usage.sample(self.cluster.hosts(), self.storage, {(row["host"], row["pid"]) for row in self.trace.rows})
