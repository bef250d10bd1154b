"""Everything that the driver knows about its job."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum

from autoscaler.demand import Grant
from elastic_agent.control.events import Node
from elastic_agent.control.network.state import Network
from elastic_agent.control.restart.state import Gang, Starts, Sync
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.manifest import CheckpointId
from elastic_agent.protocol.spec import JobSpec
from elastic_agent.protocol.status import Outcome


class Phase(Enum):
    REQUESTED = "starting"
    IDLE = "idle"
    SETTING_UP = "setting up"
    READY = "ready"
    MEMBER = "training"
    LEAVING = "leaving"
    KILLING = "restarting"
    DONE = "done"


RUNNING = (Phase.SETTING_UP, Phase.READY, Phase.MEMBER, Phase.LEAVING)
# Stands in for "as many as the cluster allows".
_UNLIMITED = 100_000
# Above this many workers, what they report is acted on together, at the next tick.
LARGE_JOB = 8


@dataclass
class Worker:
    """One process of the script. A restart makes a new one."""

    launched: bool = False
    stream: int = 0  # Of its node's change sets.
    tree_wanted: int = 0  # A request that waits for its answer.
    entered_at: int = 0  # The step at which it first held the state.
    pid: int | None = None
    rank: int | None = None
    generation: int | None = None
    arrived: int = 0
    entered: int = 0
    early_logs: list[m.Logged] | None = None  # A newcomer's, until its peers have been heard up to where it came in.
    position: tuple[int, bool] = (0, False)
    left: bool = False
    ended: m.Ended | None = None
    failing: m.Failing | None = None
    gpu_memory: int = 0
    save_request: int = 0
    heard: float = 0.0  # From the script itself, unlike a heartbeat.
    stall: tuple[float, m.Stalled] | None = None
    idle: float = 0.0  # As its worker measures it.
    progressed_at: float = 0.0
    returned: bool = False  # From its main module.
    given_up_at: float | None = None
    attached: bool = False
    saved: m.Saved | None = None  # It waits for the answer.
    replaying: m.Replaying | None = None
    exited: m.Exited | None = None

    @property
    def raised(self) -> bool:
        """By its own fault, and not because a peer went."""
        return bool(self.failing and self.failing.broken is None)


@dataclass(eq=False)  # Lists of workers are searched after every event.
class Agent:
    id: int
    node: Node
    cpus: float
    since: float  # When it entered its phase.
    phase: Phase = Phase.REQUESTED
    heard: float = 0.0
    hello: m.Hello | None = None
    blind: str | None = None
    warm: bool = False
    was_member: bool = False
    activity: str = "clean"
    restore: int = 0  # The last that it was ordered to do.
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
    slack: float


@dataclass
class Generations:
    number: int = 0
    # Generations below this were ended by a loss. Above `number`, there is no live one.
    floor: int = 1
    roster: list[int] = field(default_factory=list)
    ordered_at: float = 0.0
    announced: tuple[int, int] = (0, 0)  # The last generation that all members entered, and its size.
    broken: tuple[float, str] | None = None  # A failed collective that no loss has explained yet.
    posts: dict[int, dict[str, str]] = field(default_factory=dict)  # By generation, until they are passed on.
    suspended: bool = False
    outgrown: bool = False  # The job is sharded, and needs other members than these.

    @property
    def live(self) -> bool:
        return self.number >= self.floor


@dataclass(frozen=True)
class StorageTrouble:
    first: float
    last: float
    reason: str
    what: str = "Storage"


@dataclass
class Saves:
    requests: int = 0
    open: m.Save | None = None
    asked_at: float = 0.0
    asked: set[int] = field(default_factory=set)  # Workers whose shard the open request may still need.
    due: float | None = None
    duration: float = 0.0
    pause: float = 0.0
    shards: dict[tuple[CheckpointId, int], dict[int, m.ShardSaved]] = field(default_factory=dict)
    committing: dict[CheckpointId, int] = field(default_factory=dict)  # With the request that each answers.
    newest: CheckpointId | None = None
    step: int | None = None
    committed_at: float | None = None
    failing: StorageTrouble | None = None

    def resume_from(self, step: int | None) -> None:
        if step != self.step:  # An older checkpoint, whose age is not known.
            self.step, self.committed_at = step, None


@dataclass(frozen=True)
class Incident:
    time: float
    trained_for: float
    step: int


@dataclass
class Closing:
    """The job has its outcome, and these workers are kept until their last files are stored."""

    since: float
    agents: dict[int, Agent]
    lost: bool = False
    listed: bool = False
    trouble: str | None = None


@dataclass
class State:
    spec: JobSpec
    run: int = 1
    gang: Gang | None = None
    sync: Sync = field(default_factory=Sync)
    starts: Starts = field(default_factory=Starts)
    notes: dict[str, str] = field(default_factory=dict)
    suited_sizes: tuple[int, ...] = ()  # If any, the script suits no other world size.
    launches: int = 0  # Of gangs.
    distributed: bool = False  # A gang has shown that it can use several workers.
    nodes: dict[str, Node] = field(default_factory=dict)
    agents: dict[int, Agent] = field(default_factory=dict)
    generations: Generations = field(default_factory=Generations)
    saves: Saves = field(default_factory=Saves)
    network: Network = field(default_factory=Network)
    surveyed: bool = False
    last_agent: int = 0
    gpus_per_worker: int | None = None
    unconfirmed_nodes: set[str] = field(default_factory=set)
    retry_at: dict[str, float] = field(default_factory=dict)
    strikes: list[tuple[str, float]] = field(default_factory=list)  # Where and when scripts hung or were killed.
    excluded_until: dict[str, float] = field(default_factory=dict)
    recent_hangs: list[Incident] = field(default_factory=list)
    last_tick: float | None = None
    elastic: bool = False  # The script calls init().
    reference: m.Ready | None = None
    longest_set_up: float = 0.0
    step: int = 0
    total_steps: int | None = None
    furthest_step: int = 0
    logged: dict[str, int] = field(default_factory=dict)  # The last step that each metric was reported for.
    metrics: dict[str, float | None] = field(default_factory=dict)
    failures: int = 0
    recent_failures: list[Incident] = field(default_factory=list)  # These count toward --max-failures.
    given_up: tuple[float, str] | None = None  # When and why, while the scripts' stacks are on their way.
    stepped_at: float | None = None
    retrying: bool = False
    restarts: int = 0
    failed_starts: int = 0  # In a row.
    setbacks: int = 0  # Unexplained interruptions since the job last got further than before.
    diverged_at: float | None = None
    final: CheckpointId | None = None  # Being committed while the scripts wait.
    loop_over: bool = False
    cancelled_at: float | None = None
    cancelled_for: str | None = None  # Unless the user asked.
    unpriced_since: float | None = None
    said: set[str] = field(default_factory=set)
    grant: Grant = field(default_factory=Grant)
    notices: dict[str, Preemption] = field(default_factory=dict)  # By node.
    at_risk: dict[str, float] = field(default_factory=dict)
    evacuees: set[int] = field(default_factory=set)  # They leave once a checkpoint is committed.
    step_time: float | None = None
    timed_from: tuple[int, float] | None = None  # A step, and when it was reported.
    trained_for: float = 0.0
    total_losses: int = 0  # Unwarned ones.
    outcome: tuple[Outcome, str | None] | None = None
    closing: Closing | None = None
    returned: str | None = None  # The checksum of what the job's function returned.

    @property
    def over(self) -> bool:
        return bool(self.outcome) and not self.closing

    def in_phase(self, *phases: Phase) -> list[Agent]:
        return [agent for agent in self.agents.values() if agent.phase in phases]

    @property
    def members(self) -> list[Agent]:
        """In rank order."""
        return [self.agents[agent] for agent in self.generations.roster]

    @property
    def gang_members(self) -> list[Agent]:
        """In rank order."""
        return [self.agents[agent] for agent in self.gang.agents if agent in self.agents] if self.gang else []

    @property
    def gang_attached(self) -> bool:
        return all(agent.worker.attached and agent.phase is Phase.SETTING_UP for agent in self.gang_members)

    @property
    def holders(self) -> list[Agent]:
        return [agent for agent in self.members if agent.worker.entered]

    @property
    def sharded(self) -> bool:
        """The state lives only while all members do, so it reaches the next generation by a checkpoint."""
        return bool(self.reference and self.reference.sharded)

    @property
    def halting(self) -> bool:
        """The members are to save at the next step boundary, and then stand still."""
        ordered = self.saves.open and self.saves.open.halt
        return self.cancelled_at is not None or bool(self.evacuees or self.generations.outgrown or ordered)

    @property
    def large(self) -> bool:
        return len(self.agents) > LARGE_JOB

    @property
    def has_trained(self) -> bool:
        return self.generations.number > 0 or self.generations.announced[0] > 0

    @property
    def most_workers(self) -> int:
        useful = self.reference.plan.most_micro_batches if self.reference and self.reference.plan else _UNLIMITED
        return self.allowed(min(self.spec.max_workers or useful, useful))

    @property
    def fewest_workers(self) -> int:
        suited = (size for size in self.world_sizes if self.suited_sizes and size >= self.spec.min_workers)
        return min(min(suited, default=self.spec.min_workers), self.most_workers)

    @property
    def world_sizes(self) -> tuple[int, ...]:
        """If any, no others are used."""
        listed = self.spec.world_sizes
        return tuple(size for size in self.suited_sizes if size in listed or not listed) or self.suited_sizes or listed

    def expects(self, agent: Agent) -> bool:
        """On a node that has just lost a worker, which Ray may go on listing, it must have been heard from."""
        return bool(agent.hello) or agent.node.id not in self.unconfirmed_nodes

    def allowed(self, agents: int) -> int:
        """The largest world size that so many workers may form."""
        return max((size for size in self.world_sizes if size <= agents), default=agents)
