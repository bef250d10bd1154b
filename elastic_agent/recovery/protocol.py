"""A rank's decisions in recovery: who has the state, whether to finish or redo, when to admit, and whom to repair.

Nothing here does I/O. `session.py` carries the decisions out, and the simulation in tests/simulation runs them too.

A job is a sequence of commit points: the end of each pass over a step, of an `every` call, and of a step-boundary sync.
Each is a small all-reduce, which no rank gets past until every rank has done the work before it. So after a peer is
lost, the survivors are at most one commit point apart. If one of them got past it, the others take its sum and go on.
If none did, all of them redo the work.

Every rank decides from the same gathered rows, so all ranks decide alike without a leader.
"""

from __future__ import annotations

import enum
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from elastic_agent.protocol.errors import PeerLost

NO_STATE = -1
# Replicas are compared at every multiple of this many steps, and also after a regroup and before a checkpoint.
COMPARE_EVERY = 100

CommitPoint = Literal["step", "call", "boundary"]
StateSource = Literal["kept", "peer", "checkpoint", "set-up"]


class StateKind(enum.Enum):
    """How the ranks hold the job's state."""

    REPLICATED = enum.auto()  # Every rank has an equal copy.
    SHARDED = enum.auto()  # Every rank of a group has a different part, and every group has an equal copy.
    ROLLED_BACK = enum.auto()  # Every rank keeps a copy to go back to after a loss, as Horovod's `commit()` does.


class Overlap(enum.IntEnum):
    """Whether the holders go on with the next step while they send the state, and what a newcomer does in it."""

    NONE = 0
    ONE_MICRO_BATCH = 1
    NO_MICRO_BATCH = 2


class RankPosition(NamedTuple):
    """What a rank tells the others when a new generation meets."""

    commits: int  # How many commit points it has passed since the state was loaded, or NO_STATE.
    discarded: int  # What `commits` was when it gave its state up for a repair, or NO_STATE.
    admitting: int  # Whether it is at a step boundary, where it can hand the state to newcomers.
    step: int
    overlap: int = Overlap.NONE  # The most that it allows, if it is a holder.


@dataclass(frozen=True)
class LoadCheckpoint:
    """Nobody has the state. These ranks load the newest checkpoint, or keep their set-up's, and all meet again.

    The other ranks help to read it.
    """

    ranks: Sequence[int]


@dataclass(frozen=True)
class Reinstate:
    """The only states left were given up for a repair. This rank takes its own back, and all meet again."""

    rank: int


@dataclass(frozen=True)
class Admit:
    """The holders send the state to every other rank. Every rank then counts one more commit point.

    A newcomer counts it only once it has all of the state. Until then the holders cannot pass their next commit point,
    so after a loss they find it either level with them or with no state, even if they have gone on with an `overlap`.
    """

    holders: list[int]
    commits: int
    overlap: Overlap = Overlap.NONE


@dataclass(frozen=True)
class CatchUp:
    """A loss came in mid-work. The rank that is `ahead` shares the sum of its last commit point."""

    holders: list[int]
    ahead: int
    commits: int


def plan_regroup(
    positions: Sequence[RankPosition], kind: StateKind, group_size: int = 0
) -> LoadCheckpoint | Reinstate | Admit | CatchUp:
    """Decides what the ranks of a new generation do. `positions` has one entry for each rank.

    The driver keeps only whole groups, so either all ranks of a group have their shards or none has.
    """
    ranks = range(len(positions))
    holders = [rank for rank in ranks if positions[rank].commits != NO_STATE]
    if kind is StateKind.SHARDED and len(holders) < (group_size or len(ranks)):
        return LoadCheckpoint(range(group_size or len(ranks)))
    if not holders:
        # A replica that merely differed from its lost peers is a better start than an older checkpoint.
        newest = max(ranks, key=lambda rank: positions[rank].discarded)
        return Reinstate(newest) if positions[newest].discarded != NO_STATE else LoadCheckpoint([0])
    ahead = max(holders, key=lambda rank: positions[rank].commits)
    commits = positions[ahead].commits
    if kind is StateKind.ROLLED_BACK:
        # Any copy can be continued from, but their buffers differ. So everyone takes the newest one.
        return Admit([max(holders, key=lambda rank: positions[rank].step)], commits)
    if all(positions[rank].commits == commits and positions[rank].admitting for rank in holders):
        # A repair may come at a loop's last boundary, which no step follows.
        joining = len(holders) < len(ranks) and all(each.discarded == NO_STATE for each in positions)
        overlap = min(positions[rank].overlap for rank in holders) if joining else Overlap.NONE
        return Admit(holders, commits, Overlap(overlap))
    return CatchUp(holders, ahead, commits)


def plan_routes(nodes: Sequence[int], holders: Sequence[int], claims: Sequence[int]) -> list[list[list[int]]]:
    """Chains the newcomers, each of which passes on what it gets, so that the state enters a node at most once.

    Returns a list of paths for each chain. A path is a holder and then the chain, and carries an equal part of the
    state. Newcomers share a chain only if they have equal `claims`, and so need the same tensors.
    """
    local: dict[int | None, list[int]] = {}
    for rank in holders:
        local.setdefault(nodes[rank], []).append(rank)
    chains: dict[tuple[int | None, int], list[int]] = {}
    for rank in sorted(set(range(len(nodes))) - set(holders), key=lambda rank: (nodes[rank], rank)):
        chains.setdefault((nodes[rank] if nodes[rank] in local else None, claims[rank]), []).append(rank)
    return [[[holder, *chain] for holder in local.get(node, holders)] for (node, _), chain in chains.items()]


def plan_ring(nodes: Sequence[int]) -> list[list[int]]:
    """Returns the path along which each rank gives its part of a checkpoint to all others, node after node."""
    ring = sorted(range(len(nodes)), key=nodes.__getitem__)
    return [ring[start:] + ring[:start] for start in range(len(ring))]


@dataclass
class Participant:
    """One rank's place in the sequence of commit points."""

    commits: int = NO_STATE
    discarded: int = NO_STATE
    source: StateSource = "peer"

    def position(self, admitting: bool, step: int, overlap: Overlap = Overlap.NONE) -> RankPosition:
        return RankPosition(self.commits, self.discarded, admitting, step, overlap)

    def commit(self) -> None:
        self.commits += 1

    def discard(self) -> None:
        """Gives up a state that differs from the other replicas, so that the next admission replaces it."""
        self.discarded, self.commits = self.commits, NO_STATE

    def overwrite(self) -> None:
        """Another state is being received into this rank's tensors, so a discarded one cannot be taken back."""
        self.discarded = NO_STATE

    def reinstate(self) -> None:
        self.commits = self.discarded

    def load(self, source: StateSource) -> None:
        self.source, self.commits = source, 0

    def admit(self, plan: Admit) -> None:
        self.commits = plan.commits + 1

    def catch_up(self, plan: CatchUp, admitting: bool) -> Literal["wait", "finish", "redo"]:
        """Says whether to finish the interrupted work with the shared sum, to redo it, or to meet again.

        A newcomer waits until the holders reach a step boundary. The script's code before the inner loop may have
        changed their state already, so the newcomer could not take up the step in progress exactly.
        """
        if self.commits == NO_STATE or (admitting and self.commits == plan.commits):
            return "wait"
        if self.commits < plan.commits - 1:
            raise PeerLost("This worker had left the job, and its state is out of date.")
        if self.commits == plan.commits:
            return "redo"
        self.commit()
        return "finish"

    def enter(self) -> StateSource:
        """The rank starts to train in the new generation. Returns where its state came from."""
        source, self.source, self.discarded = self.source, "kept", NO_STATE
        return source


class BoundaryReport(NamedTuple):
    """What a rank tells the others at a step boundary. Zero always means that it has nothing to say."""

    generation: int = 0  # The planned generation that it is ready to move to.
    request: int = 0  # The driver's request for a checkpoint, if the rank can serve it now.
    halt: int = 0  # Whether training must stop after that checkpoint.
    stop: int = 0  # Whether the script has called `job.stop()`.
    fingerprint: int = 0  # A checksum of its replica, which is negative if the replica is not finite.
    spared: int = 0  # Whether it had no micro-batch in the last step. If so, it has no say in which replica is right.


@dataclass(frozen=True)
class Boundary:
    """What happens at a step boundary, in the order of the fields."""

    stop: bool = False
    repair: tuple[int, ...] = ()  # These ranks are given their peers' state.
    request: int = 0  # A checkpoint is saved for this request.
    halt: bool = False  # The ranks wait until the driver ends the generation, and then sync again.
    generation: int = 0  # The ranks move to this generation.

    def after_repair(self, regrouped: bool, over: bool) -> Boundary:
        """Returns what is still to do. `regrouped` says that the group has changed since the ranks reported.

        The driver asks again for whatever is dropped here.
        """
        if over or (regrouped and self.repair):  # A repair admits waiting newcomers, and they go on to a step.
            return Boundary()
        return replace(self, request=0) if regrouped else self


def decide_boundary(reports: Sequence[BoundaryReport], group_size: int = 0) -> Boundary:
    """The driver's orders reach the ranks at different times, so one takes effect only once every rank has it."""
    request = _unanimous([report.request for report in reports])
    halt = bool(request) and all(report.halt for report in reports)
    return Boundary(
        stop=any(report.stop for report in reports),
        repair=_odd_groups_out(reports, group_size or 1),
        request=request,
        halt=halt,
        generation=0 if halt else _unanimous([report.generation for report in reports]),
    )


def is_beyond_repair(not_finite: Sequence[bool], kind: StateKind, group_size: int = 0) -> bool:
    """One finite copy of the state can repair the others. A sharded copy is finite only if all its shards are."""
    size = (group_size or len(not_finite)) if kind is StateKind.SHARDED else 1
    return all(any(not_finite[first : first + size]) for first in range(0, len(not_finite), size))


def odd_ones_out(fingerprints: Sequence[int], by_majority: bool = True, doubted: Collection[int] = ()) -> list[int]:
    """Returns the ranks that differ from the right replica, or none unless every rank has taken a fingerprint.

    A finite replica always beats one that is not. Then the most common one wins, and in a tie the lowest rank's.
    The `doubted` ranks count only if no other has a finite replica.
    """
    if not all(fingerprints):
        return []
    finite = {rank: value for rank, value in enumerate(fingerprints) if value > 0}
    candidates = [value for rank, value in finite.items() if rank not in doubted] or [*finite.values()] or fingerprints
    right = Counter(candidates).most_common(1)[0][0] if by_majority else candidates[0]
    return [rank for rank, value in enumerate(fingerprints) if value != right]


def _odd_groups_out(reports: Sequence[BoundaryReport], size: int) -> tuple[int, ...]:
    """Returns all ranks of the groups whose copy differs from the right one."""
    fingerprints = [report.fingerprint for report in reports]
    doubted = {rank // size for rank, report in enumerate(reports) if report.spared}
    groups = [fingerprints[first : first + size] for first in range(0, len(fingerprints), size)]
    joined = [sum(abs(value) << 32 * place for place, value in enumerate(group)) for group in groups]
    signed = [value * (min(group) > 0 or -1) * all(group) for value, group in zip(joined, groups, strict=True)]
    return tuple(group * size + place for group in odd_ones_out(signed, doubted=doubted) for place in range(size))


def _unanimous(values: Sequence[int]) -> int:
    return values[0] if len(set(values)) == 1 else 0
