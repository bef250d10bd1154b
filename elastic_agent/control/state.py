"""What the driver knows about its job in either mode. What only one mode needs is in that mode's object."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING

from autoscaler.demand import Grant
from elastic_agent.control.events import Node
from elastic_agent.control.network.state import Network
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.arithmetic import Pin
from elastic_agent.protocol.manifest import KEPT, CheckpointId
from elastic_agent.protocol.packages import PackageLock
from elastic_agent.protocol.spec import JobSpec
from elastic_agent.protocol.status import Outcome
from elastic_agent.protocol.versions import Tree, VersionInfo, resumable

if TYPE_CHECKING:
    from elastic_agent.control.mode import Mode


class JobPhase(Enum):
    """The job's states. A cancel is not one: it is a request (`cancelled_at`) that leads to CLOSING from any other."""

    FORMING = auto()  # No generation trains yet, or the last one has ended.
    TRAINING = auto()
    FINISHING = auto()  # The training loop is over, and the script's code after it runs.
    CLOSING = auto()  # The outcome is known, and the last files are being stored.
    ENDED = auto()


# Only a failure of the driver itself skips CLOSING.
_TRANSITIONS = {
    JobPhase.FORMING: {JobPhase.TRAINING, JobPhase.FINISHING, JobPhase.CLOSING, JobPhase.ENDED},
    JobPhase.TRAINING: {JobPhase.FORMING, JobPhase.FINISHING, JobPhase.CLOSING, JobPhase.ENDED},
    JobPhase.FINISHING: {JobPhase.FORMING, JobPhase.CLOSING, JobPhase.ENDED},
    JobPhase.CLOSING: {JobPhase.ENDED},
    JobPhase.ENDED: set(),
}


class Phase(Enum):
    """The states of one agent and its worker. The values are what `status` shows."""

    REQUESTED = "starting"  # The agent has not connected yet.
    PREPARING = "preparing"  # The agent waits for its node's `Need`s, which `status` shows instead.
    IDLE = "idle"  # The agent has no worker.
    SETTING_UP = "setting up"
    READY = "ready"  # The worker waits to be admitted to a generation.
    MEMBER = "training"
    LEAVING = "leaving"  # The worker trains until the next generation begins without it.
    KILLING = "restarting"
    DONE = "done"


class Need(Enum):
    """What a node must have before its agents get workers. The values are what `status` shows meanwhile."""

    PACKAGES = "installing"
    DATA = "copying data"


UNPREPARED = (Phase.PREPARING, Phase.REQUESTED)  # These agents cannot be given a worker yet.
RUNNING = (Phase.SETTING_UP, Phase.READY, Phase.MEMBER, Phase.LEAVING)
# Stands in for "as many as the cluster allows".
_UNLIMITED = 100_000
# Above this many agents, their reports are acted on together, at the next tick.
LARGE_JOB = 8


@dataclass
class Worker:
    """One process that runs the user's script. A restart makes a new one."""

    launched: bool = False
    pid: int | None = None
    rank: int | None = None
    generation: int | None = None
    stream: int = 0  # The number of its node's stream of file changes.
    heard: float = 0.0  # When the worker itself last reported. Heartbeats come from its agent.
    progressed_at: float = 0.0
    idle: float = 0.0  # Seconds with no sign of work, as its agent measures them.
    stall: m.Stalled | None = None
    stalled_at: float = -math.inf
    stacks_asked_at: float | None = None
    replaying: m.Replaying | None = None
    returned: bool = False  # The script's main module has returned.
    failing: m.Failing | None = None
    exited: m.Exited | None = None
    # In-place mode:
    arrived: int = 0  # The newest generation in which it has waited for its peers.
    entered: int = 0  # The newest generation in which it has held the training state.
    group: tuple[int, int] | None = None  # In a job with shard groups, the generation and place that its own began at.
    misplaced: bool = False  # Its group spans nodes, and is to leave so that one can be made within a node.
    entered_at: int = 0  # The step at which it first held the state.
    position: tuple[int, bool] = (0, False)  # Its finished steps, and whether it has started the next.
    left: bool = False  # It has left the training loop early.
    ended: m.Ended | None = None
    next_loop: m.Ready | None = None  # It has come to another loop, and waits for the other members.
    early_logs: list[m.Logged] | None = None  # A newcomer's rows, held until its peers' earlier rows have come.
    tree_wanted: int = 0  # The number of a request for the file tree that has not been answered.
    gpu_memory: int = 0
    # Restart mode:
    group_launch: int = 0  # Which launch of a whole worker group started it.
    initialized: m.Initialized | None = None  # A framework's adapter waits to train in place.
    attached: bool = False  # A framework's adapter is in the training loop, and saves on request.

    @property
    def raised(self) -> bool:
        """Whether the worker raised an exception by its own fault, and not because a peer was lost."""
        return bool(self.failing and self.failing.broken is None)


@dataclass(eq=False)  # Lists of agents are searched after every event, so they compare by identity.
class Agent:
    """One actor, which holds a GPU or some CPUs and runs one worker at a time. Users see both as "worker N"."""

    id: int
    node: Node
    cpus: float
    since: float  # When it entered its phase.
    phase: Phase = Phase.REQUESTED
    heard: float = 0.0  # When its last heartbeat came.
    hello: m.Hello | None = None
    blind: str | None = None  # Why its node cannot see preemption notices.
    needs: list[Need] = field(default_factory=list)
    installing: str | None = None  # What uv last said, once the agent has been told to install.
    copying: m.DataProgress | None = None  # Only the agent that does its node's copying reports this.
    warm: bool = False  # It has a spare process that has imported torch.
    was_member: bool = False
    has_stepped: bool = False  # One of its workers has finished a step in place, so it is no newcomer.
    activity: str = "clean"  # What is happening to its node's files: see `m.Activity`.
    restore: int = 0  # The number of the last restore of files that it was ordered to do.
    worker: Worker = field(default_factory=Worker)

    def __str__(self) -> str:
        rank = "" if self.worker.rank is None else f"rank {self.worker.rank}, "
        return f"worker {self.id} ({rank}node {self.node.address})"


def without(agents: list[Agent], others: list[Agent]) -> list[Agent]:
    excluded = set(others)
    return [agent for agent in agents if agent not in excluded]


@dataclass
class Preemption:
    deadline: float
    slack: float  # The last seconds before the deadline, which the job does not count on.


@dataclass(frozen=True)
class StorageTrouble:
    first: float
    last: float
    reason: str
    what: str = "Storage"


@dataclass
class Checkpoints:
    """Requests for checkpoints, and the shards that answer them. See checkpointing.py."""

    requests: int = 0
    open: m.Save | None = None
    asked_at: float = 0.0
    asked: set[int] = field(default_factory=set)  # The agents that have been sent the open request.
    due: float | None = None
    duration: float = 0.0  # Of the last checkpoint, from its request to its commit.
    pause: float = 0.0  # How long training stood still for it.
    at_boundary: bool = False  # A snapshot that was copied in the background has had to be dropped.
    shards: dict[tuple[CheckpointId, int], dict[int, m.ShardSaved]] = field(default_factory=dict)
    committing: dict[CheckpointId, int] = field(default_factory=dict)  # With the request that each answers.
    newest: CheckpointId | None = None
    step: int | None = None
    committed_at: float | None = None
    failing: StorageTrouble | None = None
    listing: bool = False  # The driver is looking in storage for a checkpoint that cut-off agents have committed.

    def resume_from(self, step: int | None) -> None:
        if step != self.step:  # This is an older checkpoint, whose age is not known.
            self.step, self.committed_at = step, None


@dataclass
class JobFiles:
    """Where the job's files are in storage. See files.py."""

    tree: Tree = field(default_factory=Tree)
    versions: list[VersionInfo] = field(default_factory=list)  # Newest first.
    checkpoint: CheckpointId | None = None  # The checkpoint that the job would resume from.
    older: tuple[CheckpointId, ...] = ()  # The checkpoints to fall back on if it is damaged, newest first.
    # Each version stores these three: see `VersionInfo`.
    adapted: bool = False
    trained: bool = False
    first_weights: int | None = None
    current: bool = False  # Workers have trained on from this tree, so it is not to be rewound.
    wrote: dict[str, bool] = field(default_factory=dict)  # The newest of the workers' `Writing` messages.
    listed: tuple[int, float] = (0, -math.inf)  # Which tree the last version was made from, and when.
    unlisted: bool = False  # A checkpoint has changes that no version has.
    first_steps: dict[int, int] = field(default_factory=dict)  # The step at which each stream's first worker joined.
    streams: int = 0
    restores: int = 0
    commits: int = 0
    committing: int = 0

    def add_checkpoint(self, newest: CheckpointId) -> None:
        self.checkpoint, self.older = newest, (*filter(None, [self.checkpoint]), *self.older)[: KEPT - 1]

    @property
    def adapter_checkpoint(self) -> CheckpointId | None:
        """The checkpoint that the job would resume from, if a framework's adapter has made it."""
        return self.checkpoint if self.checkpoint and self.checkpoint.serial else None

    @property
    def has_save(self) -> bool:
        return bool(self.adapter_checkpoint) or any(version.has_save for version in resumable(self.versions))


@dataclass
class GpuHealth:
    """What the job has learnt of its nodes' GPUs. See gpus.py."""

    proven: bool = False  # Some node has passed its check.
    doubts: dict[int, str] = field(default_factory=dict)  # By agent, the problems that are not certain to matter.
    bad_nodes: list[float] = field(default_factory=list)  # `trained_for` at each exclusion since the last good node.
    enough_tried: bool = False  # The job asks for no more nodes than it has.
    hopeless: str | None = None  # Why it cannot get back to its minimum.


@dataclass(frozen=True)
class Incident:
    time: float
    trained_for: float
    step: int


@dataclass
class Packages:
    """The Python packages that the job's nodes install. See preparing/installs.py."""

    source: str  # The file or the option that names them.
    lines: tuple[str, ...]
    optional: bool = False  # They were only found, and the job has never had any.
    lock: PackageLock | None = None
    settled: bool = False  # A node of this run has installed the lock.
    failures: int = 0  # In a row, since it was settled.
    failed_at: float = -math.inf
    failed_nodes: set[str] = field(default_factory=set)


@dataclass
class Closing:
    """The job has its outcome, and these agents are kept until their last files are stored."""

    since: float
    agents: dict[int, Agent]
    lost: bool = False
    listed: bool = False
    trouble: str | None = None


@dataclass
class State:
    """`machine.new_state` makes one, with the mode that every job begins in."""

    spec: JobSpec
    run: int
    mode: Mode = field(init=False)
    phase: JobPhase = JobPhase.FORMING
    checkpoints: Checkpoints = field(default_factory=Checkpoints)
    files: JobFiles = field(default_factory=JobFiles)
    last_tick: float | None = None
    stalled_since_tick: bool = False
    said: set[str] = field(default_factory=set)  # Texts that are logged only once.

    # The cluster:
    surveyed: bool = False
    nodes: dict[str, Node] = field(default_factory=dict)
    grant: Grant = field(default_factory=Grant)
    network: Network = field(default_factory=Network)
    agents: dict[int, Agent] = field(default_factory=dict)
    last_agent: int = 0
    gpus_per_worker: int | None = None
    packages: Packages | None = None
    not_installed: str | None = None  # Why the job runs without the packages that its folder names.
    data_digests: dict[str, str] = field(default_factory=dict)  # Each --data source as the first node listed it.

    # Nodes in trouble, by their ids:
    notices: dict[str, Preemption] = field(default_factory=dict)
    at_risk: dict[str, float] = field(default_factory=dict)  # When the cloud advised moving off the node.
    unconfirmed_nodes: set[str] = field(default_factory=set)  # They have lost an agent, though Ray still lists them.
    retry_at: dict[str, float] = field(default_factory=dict)  # No agent is started on the node before then.
    excluded_until: dict[str, float] = field(default_factory=dict)  # Likewise, and the fleet replaces the node.
    gpus: GpuHealth = field(default_factory=GpuHealth)
    strikes: list[tuple[str, float]] = field(default_factory=list)  # Where and when workers hung or were killed.

    # What the script has told of itself:
    reference: m.Ready | None = None  # The first worker's data and batch plan, which all others must match.
    pin: Pin | None = None  # See inplace/one_device.py. Until there is a `reference`, it is the run before's.
    default_group_size: int = 0  # What the driver has chosen for a sharded script that names none.
    suited_sizes: tuple[int, ...] = ()  # If any, the script suits no other world size.
    distributed: bool = False  # The script has shown that it can use several workers.
    returned: str | None = None  # The checksum of what the job's function returned.

    # Progress:
    has_trained: bool = False
    retrying: bool = False  # The workers are restarting after a failure of the script.
    announced_size: int = 0  # The world size that the log gave last.
    step: int = 0
    total_steps: int | None = None
    furthest_step: int = 0
    stepped_at: float | None = None
    step_time: float | None = None
    timed_from: tuple[int, float] | None = None  # A step, and when it was reported.
    trained_for: float = 0.0
    logged: dict[str, int] = field(default_factory=dict)  # The last step that each metric was reported for.
    metrics: dict[str, float | None] = field(default_factory=dict)

    # Faults:
    failures: int = 0
    recent_failures: list[Incident] = field(default_factory=list)  # These count toward --max-failures.
    recent_hangs: list[Incident] = field(default_factory=list)
    restarts: int = 0
    failed_starts: int = 0  # In a row.
    failed_start_at: float = -math.inf  # When the last of those was counted.
    setbacks: int = 0  # Unexplained interruptions since the job last got further than before.
    total_losses: int = 0  # How often the state was lost with no notice.

    # The end:
    given_up: tuple[float, str] | None = None  # When and why, while the workers' stacks are on their way.
    unpriced_since: float | None = None
    cancelled_at: float | None = None
    cancelled_for: str | None = None  # The reason, unless the user asked.
    outcome: tuple[Outcome, str | None] | None = None
    closing: Closing | None = None

    def enter(self, phase: JobPhase) -> None:
        # The policy that ended the job may run on for the rest of that event, which must not revive the job.
        if phase is not self.phase and not (self.phase is JobPhase.CLOSING and phase is not JobPhase.ENDED):
            assert phase in _TRANSITIONS[self.phase], f"A job cannot go from {self.phase.name} to {phase.name}."
            self.phase = phase

    @property
    def loop_over(self) -> bool:
        return self.phase is JobPhase.FINISHING

    @property
    def over(self) -> bool:
        return self.phase is JobPhase.ENDED

    def in_phase(self, *phases: Phase) -> list[Agent]:
        return [agent for agent in self.agents.values() if agent.phase in phases]

    @property
    def sharded(self) -> bool:
        return bool(self.reference and self.reference.sharded)

    @property
    def group_size(self) -> int:
        """How many workers hold one copy of a sharded state, or 0 if the job has no such groups."""
        return (self.reference and self.reference.group_size) or self.default_group_size

    @property
    def fully_sharded(self) -> bool:
        """Whether the state lives only while all members do, so that it reaches the next generation by a checkpoint."""
        return self.sharded and not self.group_size

    @property
    def hopeless(self) -> str | None:
        """Why the job cannot get back to its minimum, however long it waits."""
        return self.gpus.hopeless or self.grant.hopeless

    @property
    def large(self) -> bool:
        return len(self.agents) > LARGE_JOB

    @property
    def gpu_model(self) -> str | None:
        """The only model that a bitwise job may use. A changed script must first show that it is still bitwise."""
        return self.pin.gpu_model if self.pin and self.pin.revision == self.spec.revision else None

    @property
    def most_workers(self) -> int:
        useful = self.reference.plan.most_micro_batches if self.reference and self.reference.plan else _UNLIMITED
        return max(self.group_size, self.allowed(min(self.spec.max_workers or useful, useful)))

    @property
    def fewest_workers(self) -> int:
        if step := self.group_size:
            return min(min(self.world_sizes, default=-(-self.spec.min_workers // step) * step), self.most_workers)
        suited = (size for size in self.world_sizes if self.suited_sizes and size >= self.spec.min_workers)
        return min(min(suited, default=self.spec.min_workers), self.most_workers)

    @property
    def world_sizes(self) -> tuple[int, ...]:
        """The only world sizes that the job may use. Empty if any will do."""
        listed = self.spec.world_sizes
        if step := self.group_size:
            return tuple(size for size in listed if size % step == 0)
        return tuple(size for size in self.suited_sizes if size in listed or not listed) or self.suited_sizes or listed

    def expects(self, agent: Agent) -> bool:
        """Whether an agent is worth waiting for. On a node that may be dead, it must have connected first."""
        return bool(agent.hello) or agent.node.id not in self.unconfirmed_nodes

    def allowed(self, workers: int) -> int:
        """The largest world size that so many workers may form."""
        whole = workers - workers % (self.group_size or 1)
        return max((size for size in self.world_sizes if size <= workers), default=whole)
