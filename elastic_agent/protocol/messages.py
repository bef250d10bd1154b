"""The messages between a worker, its agent and the driver. Each travels as one line of JSON."""

from __future__ import annotations

import errno
import json
from collections.abc import Collection
from typing import Literal

from pydantic import Field

from elastic_agent.protocol.arithmetic import Arithmetic
from elastic_agent.protocol.base import Frozen
from elastic_agent.protocol.batches import BatchPlan, DataDigest
from elastic_agent.protocol.manifest import CheckpointId, Layout, Marks, Shard
from elastic_agent.protocol.packages import PackageLock
from elastic_agent.protocol.versions import Tree

# Rank 0's report of a checkpoint holds all tracked state that is not a tensor.
MAX_MESSAGE_BYTES = 256 * 2**20

# In a launch: the arguments to add to the script's own, as JSON.
RESUME_ARGS_VARIABLE = "ELASTIC_TRAIN_RESUME_ARGS"
# In a launch: the job's generation, for the debug log.
GENERATION_VARIABLE = "ELASTIC_TRAIN_GENERATION"
# The folders of the final checkpoints of the loops that the job has left behind.
LOOP_ENDS_VARIABLE = "ELASTIC_TRAIN_LOOP_ENDS"
# The text of each `Note`, as JSON, and "1" if no stored file has been restored.
NOTES_VARIABLE, AS_SUBMITTED_VARIABLE = "ELASTIC_TRAIN_NOTES", "ELASTIC_TRAIN_AS_SUBMITTED"
# In a launch: the folder of the adapter's checkpoint whose files have been restored, or "".
CHECKPOINT_VARIABLE = "ELASTIC_TRAIN_CHECKPOINT"
# In a launch: "1" if the worker is to set up alone, and then join a framework's training in place.
JOINING_VARIABLE = "ELASTIC_TRAIN_JOINING"
# How the reason of a `Broken` begins if NCCL is what failed.
NCCL_FAILED = "An NCCL collective failed: "

Purpose = Literal["at rest", "last"]
# A node's stream of change sets, and the number of one of them.
Position = tuple[int, int]


class Message(Frozen):
    def encode(self) -> bytes:
        return b'["%s",%s]\n' % (type(self).__name__.encode(), self.to_json())


# From an agent to the driver.


class NoticeReport(Message):
    """What the node's notice watcher sees, or that the worker has had SIGTERM. See control/notices.py."""

    seconds_left: float | None = None
    source: str | None = None
    rebalance: bool = False  # The node is at risk, with no deadline yet.
    blind: str | None = None  # Why the watcher cannot see notices.


class Hello(Message):
    agent: int
    pid: int
    torch: str = ""
    device: str | None = None
    free_port: int = 0
    probe_port: int = 0
    problem: str | None = None
    notice: NoticeReport | None = None


class Beat(Message):
    script_pid: int | None = None
    received: int = 0  # How many of the driver's messages the agent has had.
    idle: float = 0.0  # For so many seconds, the worker's processes have shown no sign of work.


class Warm(Message):
    """A process is waiting to run the script, with torch imported."""


class Output(Message):
    lines: tuple[str, ...]
    from_agent: bool = False  # The agent's own debug lines, which are no sign that its worker makes progress.


class FilesStored(Message):
    """Storage has the stream's change sets up to this one."""

    stream: int
    number: int


class TreeWanted(Message):
    request: int


class LastStored(Message):
    files: Position


class Stacks(Message):
    request: int
    text: str


class Exited(Message):
    """`detail` is the error file's traceback, or else the last output. If `tidy`, no file is half-written."""

    code: int
    tidy: bool = True
    detail: str = ""
    free_port: int = 0


class Restored(Message):
    """A `Restore` has ended. `damage` is a fault of the stored version, and `problem` one of the node."""

    number: int
    latest_save: str | None = None
    damage: str | None = None
    problem: str | None = None


class Activity(Message):
    """What is happening to one node's files. They are "settled" once their changes look like a finished save."""

    state: Literal["clean", "writing", "settled"]


class Captured(Message):
    """If `whole`, the node has a copy of its changes. `saved` names some changed files but no logs, oldest first."""

    number: int
    whole: bool
    changed: bool = False
    saved: tuple[str, ...] = ()
    has_save: bool = False


class Uploaded(Message):
    number: int
    files: Position


class Probed(Message):
    number: int
    unreached: tuple[int, ...]


class DataProgress(Message):
    """How far the node has come with one --data source. Sizes are in bytes, and come with the listing's `digest`."""

    url: str
    digest: str = ""
    files: int = 0
    size: int = 0
    done: int = 0
    whole: bool = False
    trouble: str | None = None  # Why a request is being repeated.


class DataFailed(Message):
    url: str
    reason: str


class DataReady(Message):
    """The node has all of the job's --data."""


class Installing(Message):
    doing: str  # A line of uv's.


class Installed(Message):
    lock: PackageLock
    count: int | None  # How many packages the node lacked, or None if workers run in the node's own Python.
    unmet: tuple[str, ...] = ()


class InstallFailed(Message):
    reason: str


# From a worker to the driver, through its agent.


class Initialized(Message):
    """The script called `init()`, or a `framework` is about to train in place."""

    framework: bool = False
    joinable: bool = True  # The framework's training is the script's first, so a new worker can come to it alone.


class Fallback(Message):
    """A framework's training cannot go on in place, or with `joins_only` cannot admit new workers there."""

    reason: str
    joins_only: bool = False
    own_set_up: bool = False  # The sender is a new worker, and its set-up has failed.


class HasGpu(Message):
    memory: int  # Bytes.


class GpuChecked(Message):
    """A `problem` that is not `certain` may do the job no harm, if all of its nodes have it."""

    problem: str | None = None
    certain: bool = True


class Ready(Message):
    """Set-up is over and the process is warm. A Horovod script has no plan.

    A member sends it again when its script comes to another loop.
    If `sharded`, each rank holds only its part of the state. `group_size` is the script's, or 0 if it names none.
    """

    plan: BatchPlan | None = None
    data: DataDigest | None = None
    total_steps: int | None = None
    sharded: bool = False
    untracked: str | None = None  # A digest of the frozen parameters that are replicated and not tracked.
    group_size: int = 0
    bitwise: Arithmetic | None = None  # Given if the script asks for `init(bitwise=True)`.


class OtherLoop(Message):
    """The newest checkpoint belongs to the loop after those that ended with these checkpoints."""

    loop_ends: tuple[CheckpointId, ...]


class Arrived(Message):
    """The training loop is waiting for its peers in this generation."""

    generation: int


class Entered(Message):
    """The worker holds the job's state and trains in this generation."""

    generation: int
    step: int
    source: Literal["kept", "peer", "checkpoint", "set-up"]
    checkpoint: CheckpointId | None = None  # The checkpoint that it has loaded, if that is the source.
    commits: int = 0  # How many commit points it has passed since the state was loaded.


class Broken(Message):
    """A collective failed."""

    generation: int
    reason: str


class Progress(Message):
    """`step` steps are finished, and the next one's inner loop has or has not started."""

    step: int
    started: bool = False
    spared: bool = False  # The worker's only finished step, if any, is the one in which it joined with no micro-batch.
    metrics: dict[str, float | None] = Field(default_factory=dict, exclude=True)  # They travel in `Logged`.

    def describe(self, total: int | None = None) -> str:
        values = (f"{name} {'not finite' if value is None else f'{value:.5g}'}" for name, value in self.metrics.items())
        return "  ".join([f"step {self.step}" + (f"/{total}" if total else ""), *values])


class Stalled(Message):
    """The worker has started no collective for `seconds`, and shown no sign of work for `idle`.

    It is `excused` while it waits for the driver, for storage or for a regroup.
    """

    collectives: int
    seconds: float
    idle: float
    excused: bool = False
    summing: bool = False  # The last collective was one of the job's own small all-reduces.
    gpu_stuck_after: int | None = None  # If its GPU stands still, how many of those collectives the GPU has reached.
    # The other fields are for restart mode, in which an optimizer's step counts as progress too.
    groups: dict[str, int] = {}  # noqa: RUF012 (the collectives that it has started in each process group)
    training: bool = False  # Its set-up is over.
    in_step: bool = False  # It is idle in a loader, a module, a backward pass or an optimizer.
    gpu_stuck_for: float = 0.0  # How long its GPU has stood still, by its own fault or waiting for a peer's.
    step_time: float | None = None
    since_step: float | None = None


class ShardSaved(Message):
    checkpoint: CheckpointId
    request: int
    rank: int
    world_size: int
    shard: Shard
    layout_digest: int
    layout: Layout | None
    pause: float = 0.0
    marks: Marks = Marks()
    files: Position | None = None  # Where its node's files stood at that step. The agent fills it in.
    fingerprint: int = 0  # Of its replica, unless the ranks have compared theirs.


def replicas_agree(shards: Collection[ShardSaved], group_size: int) -> bool:
    """Whether the shards come from one state. With shard groups, only ranks with the same place hold equal values."""
    size = group_size or 1
    return len({(each.rank % size, each.fingerprint) for each in shards}) <= size


class SaveDropped(Message):
    """The snapshot that was copied in the background may be torn or not finite, so no shard will come."""

    request: int
    reason: str


class StorageFailed(Message):
    reason: str
    own_disk: bool = False  # The node's disk fails, and not the job's storage.

    @classmethod
    def of_own_disk(cls, error: OSError) -> StorageFailed:
        reason = f"cannot use {error.filename} ({error.strerror})"
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            reason = "has a full disk. Files are copied on it before they are stored, so enlarge it or use --exclude"
        return cls(reason=reason, own_disk=True)


class Writing(Message):
    """The script is opening a file outside its working folder, on a disk that other nodes may see."""

    path: str
    creates: bool


class MainEnded(Message):
    """The script's main module has returned. Threads and exit handlers may keep its process alive."""


class Returned(Message):
    """The checksum of the file that holds what the job's function returned."""

    checksum: str


class Replaying(Message):
    """The script reads its data again, to reach the place where it was saved."""

    done: int
    total: int | None = None


class Left(Message):
    """The script left the steps loop early, by `break` or by an exception. The worker cannot tell which."""

    step: int
    started: bool


class Ended(Message):
    """The loop is over. `saved` is None if the final checkpoint is the one that was just loaded."""

    generation: int
    world_size: int
    step: int
    saved: ShardSaved | None


class Failing(Message):
    """The script is ending with an exception, perhaps only because the group in `broken` failed under it."""

    traceback: str
    broken: int | None  # The generation of that group, 0 if a peer was lost in an unknown one, or None if none was.
    exhausted: Literal["GPU", "host"] | None = None  # The memory that ran out.


class Refused(Message):
    """The script is about to exit with an error that a retry cannot mend."""

    reason: str


class Warn(Message):
    text: str
    once: bool = False  # The job's log gets the text only once, however many send it, and does not name the sender.


class Row(Frozen):
    """Numbers that were logged together, once `step` of `total` steps were finished."""

    step: int
    values: dict[str, float | None]
    total: int | None = None


class Logged(Message):
    rows: tuple[Row, ...]


# From a worker in restart mode.


class Started(Message):
    """It has formed a process group, or is at its first step. Until then, an adapter may yet attach."""

    distributed: bool
    may_attach: bool


class Attached(Message):
    """Whether an adapter is in the training loop, where it saves on request."""

    attached: bool
    generation: int = 0


class FirstStep(Message):
    """Rank 0 is at its first optimizer step. `weights` is a checksum of some of those that it trains."""

    weights: int | None
    loaded_a_save: bool


class WorldSizes(Message):
    """The script suits only these world sizes."""

    sizes: tuple[int, ...]
    reason: str = ""


class Note(Message):
    """Text for the run's later workers, which find the newest of each name in their environment."""

    name: str
    text: str


class StartOver(Message):
    """The script begins at step 0, so it needs the folder as it was submitted. It waits to be restarted."""


class Damaged(Message):
    """The worker cannot read the checkpoint that it was launched from. It waits to be restarted."""

    checkpoint: CheckpointId
    reason: str


# Between a worker and its agent.


class StoreFiles(Message):
    """Capture the script's changes. With a `label` or a `call`, the node does so once for all of its ranks.

    The answer comes when they are "copied" aside, "stored", or "noted" by the driver unless that takes too long.
    """

    number: int = 0
    until: Literal["copied", "stored", "noted"]
    label: str = ""
    call: tuple[int, int] | None = None  # The generation and commit point of a call that is about to begin.


class FetchFiles(Message):
    """The worker has entered a generation, perhaps `moved` to another rank, or has come to the end of its loop."""

    number: int = 0
    generation: int
    rank: int
    moved: bool = False
    undo: bool = False  # Its last call is to run again.
    everything: bool = False


class FilesDone(Message):
    number: int


class Keep(Message):
    """Store what the script writes in these folders, wherever they are. The answer is `Proceed`."""

    folders: tuple[str, ...]


class UndoSetUp(Message):
    """An adapter is about to train. The answer is `Proceed`, once stored files that the set-up changed are back."""


# Between the workers of one generation, through the driver.


class StoreEntries(Message):
    """Entries of a generation's rendezvous store, which the driver relays to all ranks. See store_codec.py."""

    generation: int
    values: dict[str, str]


# From the driver to an agent.


class Confirm(Message):
    """The driver lives, and its journal holds so many of the agent's messages."""

    received: int


class Dismiss(Message):
    """The agent is no longer part of the job, and is to end."""


class Install(Message):
    """Give the node the job's packages. Unless `settled`, the lock is an earlier run's, and may no longer fit."""

    lines: tuple[str, ...]
    lock: PackageLock | None
    settled: bool


class Launch(Message):
    env: dict[str, str]


class Kill(Message):
    """End the worker's process. The agent stays."""

    show_stack: bool = False
    as_finished: bool = False  # It then counts as having exited with code 0.


class ShowStacks(Message):
    """Answer the `request` with the script's stacks. With none, add them to its output."""

    request: int = 0


class Terminate(Message):
    """Send the worker SIGTERM, after waiting up to `timeout` seconds for it to finish a save."""

    timeout: float


class Probe(Message):
    """Try for `timeout` seconds to connect to each of these agents."""

    number: int
    peers: dict[int, tuple[str, int]]
    timeout: float


class Restore(Message):
    """Put the tree in place before a launch. The first of a node's agents to get this number does it for all."""

    number: int
    tree: Tree
    trained: bool = False
    rewinds: bool = True  # No worker holds a later state than the tree's.
    wrote: dict[str, bool] = {}  # noqa: RUF012 (see Writing)
    # The other fields are for restart mode.
    stream: int = 0
    watch: bool = False
    cuts_logs: bool = False
    node_rank: int = 0


class Capture(Message):
    """Copy the node's changes aside: "at rest", all of them or none, and otherwise those that are finished.

    One agent on each node does the work, and is told the node's `rank`.
    """

    number: int
    purpose: Purpose
    rank: int | None
    datasets_too: bool = False


class StoreLast(Message):
    """The job is over. End the worker, and store the files that it has finished."""

    stream: int
    round: int = 0
    datasets_too: bool = False


class TreeGiven(Message):
    request: int
    tree: Tree
    stream: int


class FilesNoted(Message):
    """The tree as it is now. With `prefetch`, this node would take over from rank 0."""

    tree: Tree
    prefetch: bool = False


class Verdict(Message):
    """Whether the captured changes are to be uploaded."""

    number: int
    accepted: bool


# From the driver to a worker, through its agent.


class Generation(Message):
    """A planned generation begins at an agreed step boundary. Any other aborts the old generation at once."""

    number: int
    rank: int
    world_size: int
    planned: bool
    group_size: int = 0  # If given, each run of so many ranks holds one copy of a sharded state.


class Depart(Message):
    """This planned generation goes on without the worker, which still helps to agree on when it begins."""

    generation: int


class Suspend(Message):
    """The generation is over, and too few workers are left for another."""


class Save(Message):
    """Take a checkpoint at the next step boundary. With `halt`, stand still after it."""

    request: int
    halt: bool
    at_boundary: bool = False  # Copy and check the state before training goes on, as a halt does too.


class CheckpointStored(Message):
    """Tells the workers that the driver has committed this checkpoint."""

    checkpoint: CheckpointId


class NextLoop(Message):
    """All members are `Ready` for another loop. A new generation follows."""

    loop_ends: tuple[CheckpointId, ...]


class Proceed(Message):
    """What the script waits for is done: its final checkpoint, a `Keep` or an `UndoSetUp`."""


_KINDS = {kind.__name__: kind for kind in Message.__subclasses__()}


def decode(line: bytes) -> Message:
    kind, fields = json.loads(line)
    return _KINDS[kind].model_validate(fields)
