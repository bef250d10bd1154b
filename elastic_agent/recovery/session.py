"""A worker's part in a submitted job. It carries out what `protocol.py` decides, and saves the checkpoints."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import threading
from collections.abc import Callable, Collection
from typing import Protocol

import torch

from elastic_agent import debug, waits
from elastic_agent.checkpoint.lending import Loan, Torn
from elastic_agent.checkpoint.shards import Snapshot
from elastic_agent.checkpoint.tree import FlatState
from elastic_agent.comm import default_group
from elastic_agent.comm.process_group import Group
from elastic_agent.comm.rendezvous import Rendezvous
from elastic_agent.data.load_balance import Portion
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.errors import STATE_TORN, PeerLost
from elastic_agent.protocol.manifest import CheckpointId, Layout
from elastic_agent.recovery import gpu_check, protocol, resume
from elastic_agent.recovery.agent_client import AgentClient
from elastic_agent.recovery.checkpointer import Checkpointer
from elastic_agent.recovery.lent_snapshot import DeferredChecks
from elastic_agent.recovery.protocol import Boundary, BoundaryReport, CommitPoint, Overlap, RankPosition, StateKind
from elastic_agent.recovery.room import Room
from elastic_agent.recovery.state_transfer import Transfer

_log = logging.getLogger(__name__)


class JobState(Protocol):
    """The tensors and plain values that newcomers receive and checkpoints hold."""

    @property
    def step(self) -> int: ...

    def capture(self) -> FlatState: ...

    def allocate(self, layout: Layout) -> list[torch.Tensor]: ...

    def load(self, state: FlatState, /) -> None: ...


class Shards(Protocol):
    """The part of a sharded state that each rank holds. `group_size` ranks hold a copy together, or all if it is 0."""

    def prepare(self, everyone: Group, group_size: int) -> None:
        """Called before a generation meets. A newcomer that will be sent its shards makes room for them."""

    def use(self, group: Group) -> None:
        """The model's collectives go to this rank's part of `group` from now on."""

    def transfer(self, group: Group, holders: list[int]) -> FlatState | None:
        """Collective. Returns this rank's shards as the holders have them, or None on a holder."""


class Session:
    """Keeps one rank in step with the others through losses and joins.

    `read` gives the newest checkpoint's state where each rank must read its own part. `install` is handed each group
    that the script's own collectives may use. `shards` is given with a sharded state.
    """

    group: Group
    rank: int
    world_size: int

    def __init__(
        self,
        state: JobState,
        client: AgentClient,
        kind: StateKind = StateKind.REPLICATED,
        read: Callable[[Checkpointer, Group], FlatState | None] | None = None,
        install: Callable[[Group], None] = default_group.install,
        shards: Shards | None = None,
    ) -> None:
        self._shards, self.group_size = shards, 0
        self.client, self.kind, self.checkpointer = client, kind, Checkpointer(client)
        self._state, self._install = state, install
        self._read, self._room = read, Room(state.allocate)
        self._claim_frozen: Callable[[Room], None] = lambda room: None
        # A loop that has a `Lender` serving, and that follows `portion`, may raise this.
        self.overlap = Overlap.NONE
        self._overlapping: tuple[Group, int, protocol.Admit] | None = None  # With the step that the transfer overlaps.
        # Whether this rank, and whether any, had no micro-batch in the last step. It misses what forward passes write.
        self.idle = self.someone_idle = False
        self._spared_in: int | None = None  # The step in which this rank joined with no micro-batch.
        self._most_overlap = Overlap.NO_MICRO_BATCH
        self._smooth: Group | None = None
        self._me = protocol.Participant()
        self._last_sum = torch.zeros(0, dtype=torch.float64, device="cpu")
        self._rendezvous: Rendezvous | None = None
        self._published: tuple[int, Group] | None = None
        # Called in each process that begins the job's state, with the checkpoint that it has loaded, if any.
        self.on_restore: Callable[[CheckpointId | None], None] = lambda checkpoint: None
        client.broken_generation = self.broken_generation

    @property
    def generation(self) -> int:
        return self._rendezvous.number if self._rendezvous else 0

    def prepare(self, modules: Collection[torch.nn.Module], optimizers: Collection[torch.optim.Optimizer]) -> None:
        """Digests the frozen weights and touches memory, which shortens the admission. Call it just before `Ready`."""
        state = self._state
        self._claim_frozen = lambda room: room.claim_frozen(state.capture(), modules, optimizers)
        if self.kind is StateKind.ROLLED_BACK:
            self._claim_frozen = lambda room: room.claim_committed(state.capture())
        self._claim_frozen(self._room)
        self._room.touch_for(optimizers)

    def began_smoothly(self, group: Group) -> bool:
        """Whether training never stood still for the group: workers only left, or joined during a step."""
        return group is self._smooth

    def portion(self) -> Portion | None:
        """Returns this rank's portion of a step during which newcomers receive the state, and None for other steps."""
        if not self._overlapping or self._overlapping[:2] != (self.group, self._state.step):
            self.client.spared = False
            return None
        plan = self._overlapping[2]
        return Portion.sparing(self.rank, self.world_size, plan.holders, plan.overlap is Overlap.ONE_MICRO_BATCH)

    def _doubt_sparing(self) -> None:
        """A loss or a repair right after a join may show that the script needs a micro-batch on every worker."""
        if self._overlapping and self._state.step <= self._overlapping[1] + 1:
            self._most_overlap = Overlap.ONE_MICRO_BATCH

    # Commit points and regrouping.

    def agree(self, point: CommitPoint, values: torch.Tensor) -> torch.Tensor | None:
        """Passes a commit point, and returns the sum of all ranks' float64 values. None means: redo the work."""
        try:
            self.group.confirm()
            self._last_sum = self.group.sum(values)
        except PeerLost as error:
            _log.debug("The commit point of a %s was interrupted.", point)
            return self.recover(error)
        self._me.commit()
        return self._last_sum

    def recover(self, error: Exception) -> torch.Tensor | None:
        """Regroups after a loss. Returns the interrupted commit point's sum if a survivor has it, or else None."""
        _log.debug("Regrouping after a %s.", type(error).__name__)
        self._doubt_sparing()
        return self._regroup(admitting=False)

    def run_once(self, collective: Callable[[], None]) -> None:
        """Makes a commit point of a collective outside a pass. A loss repeats only that, among the survivors."""
        while True:
            try:
                collective()
            except PeerLost as error:
                self.recover(error)
                continue
            if self.agree("call", torch.zeros(1, dtype=torch.float64, device="cpu")) is not None:
                return

    def admit(self, generation: int = 0) -> None:
        """At a step boundary, moves to a planned generation if one is given, and shares the state with newcomers."""
        self.client.adopt(generation)
        self._regroup(admitting=True)

    def follow(self, earlier: Session, ready: m.Ready) -> None:
        """Takes the place of an earlier loop's session. Until all members have come this far, a loss restarts them."""
        self._me = earlier._me
        self.client.store_outputs(earlier.group, insist=True)
        self.client.begin_next_loop(ready)

    @waits.declared("waiting")
    def _regroup(self, admitting: bool) -> torch.Tensor | None:
        me = self._me
        while True:
            rendezvous = self.client.rendezvous()
            overlap = min(self.overlap, self._most_overlap) if self.checkpointer.lender.lends else Overlap.NONE
            everyone = rendezvous.everyone
            self.client.send(m.Arrived(generation=rendezvous.number))
            if self._shards:
                self.group_size = rendezvous.group_size
                self._shards.prepare(everyone, self.group_size)
            try:
                rows = everyone.gather_rows([*me.position(admitting, self._state.step, overlap)])
                self.client.retire_before(rendezvous)
                plan = protocol.plan_regroup([RankPosition(*row) for row in rows], self.kind, self.group_size)
                _log.debug("Generation %d has met: %s", rendezvous.number, plan)
                match plan:
                    case protocol.LoadCheckpoint():
                        self._restore(rendezvous, plan)
                    case protocol.Reinstate() if everyone.rank() == plan.rank:
                        me.reinstate()
                    case protocol.Admit():
                        self._hand_over(rendezvous, plan)
                        return None
                    case protocol.CatchUp():
                        shared_sum = everyone.broadcast_vector(self._last_sum, plan.ahead)
            except PeerLost:
                continue  # The driver orders another generation.
            if isinstance(plan, protocol.CatchUp) and (verdict := me.catch_up(plan, admitting)) != "wait":
                self._last_sum = shared_sum
                self._enter(rendezvous, plan.holders)
                return shared_sum if verdict == "finish" else None

    def _restore(self, rendezvous: Rendezvous, plan: protocol.LoadCheckpoint) -> None:
        everyone, loads = rendezvous.everyone, rendezvous.everyone.rank() in plan.ranks
        self.checkpointer.lender.recall()
        if self.kind is StateKind.SHARDED:  # The ranks read together, with collectives on the default group.
            self._use(rendezvous, everyone)
        if self._read:
            state = self._read(self.checkpointer, everyone) if loads else None
        else:
            state = resume.read_replicated(self.checkpointer, everyone, self._room)
        if not loads:
            return self._room.claim_all(state) if state else None
        if self._room.is_spoiled(replaced_by=state):
            gpu_check.restart(self.client.send, "Its state was half overwritten, and none is left to replace it")
        if state:
            self._state.load(state)
        self.on_restore(self.checkpointer.loaded if state else None)
        # Only rank 0 tells the driver where the state came from, so that the log says it once.
        self._me.load("peer" if everyone.rank() else "checkpoint" if state else "set-up")

    def _hand_over(self, rendezvous: Rendezvous, plan: protocol.Admit) -> None:
        everyone = rendezvous.everyone
        rendezvous.abort_subgroups()
        if self._shards:
            self._hand_over_shards(self._shards, everyone, plan.holders)
        elif everyone.rank() not in plan.holders:
            if self.kind is StateKind.ROLLED_BACK and not self._room.claims:  # A survivor takes the newest commit too.
                self._claim_frozen(self._room)
            self._receive(Transfer(everyone, plan.holders, None, self._room.claims))
            self.client.spared = plan.overlap is Overlap.NO_MICRO_BATCH
            self._spared_in = self._state.step if self.client.spared else None
        elif len(plan.holders) < everyone.size():
            # Other holders may get through and go on, so this one does too. It regroups at its next commit point.
            with contextlib.suppress(PeerLost):
                self._send(rendezvous, plan)
        self._overlapping = (everyone, self._state.step, plan) if plan.overlap else None
        only_left = plan.commits > 0 and len(plan.holders) == everyone.size()
        self._smooth = everyone if plan.overlap or only_left else None
        self._me.admit(plan)
        self._enter(rendezvous, list(range(everyone.size())))

    def _hand_over_shards(self, shards: Shards, everyone: Group, holders: list[int]) -> None:
        try:
            if received := shards.transfer(everyone, holders):
                self._state.load(received)
        except PeerLost:
            if everyone.rank() not in holders:  # A holder goes on, since the other holders may have got through.
                raise

    def _receive(self, transfer: Transfer) -> None:
        def overwrite() -> None:
            self._me.overwrite()
            self._room.note_writes(transfer.layout)

        self.checkpointer.lender.recall()
        transfer.use(tensors := self._room.allocate(transfer.layout))
        transfer.run(on_write=functools.cache(overwrite), on_refuted=self._room.withdraw)
        self._state.load(FlatState(transfer.layout, tensors))

    def _send(self, rendezvous: Rendezvous, plan: protocol.Admit) -> None:
        layout, tensors = self._state.capture()
        transfer = Transfer(rendezvous.everyone, plan.holders, layout, {})
        transfer.use(tensors)
        if not plan.overlap:
            return transfer.run()
        arguments = transfer, transfer.borrow(self.checkpointer.lender), rendezvous, threading.get_ident()
        threading.Thread(target=_send_aside, args=arguments, daemon=True).start()

    def _enter(self, rendezvous: Rendezvous, holders: list[int]) -> None:
        """While newcomers wait for a step boundary, the holders train in a group of their own."""
        whole = len(holders) == rendezvous.everyone.size()
        self._room = Room(self._state.allocate)
        self._use(rendezvous, rendezvous.everyone if whole else rendezvous.subgroup(holders))
        entered = m.Entered(
            generation=self.generation,
            step=self._state.step,
            source=self._me.enter(),
            checkpoint=self.checkpointer.loaded,
            commits=self._me.commits,
        )
        self.client.enter(entered, self.group)

    def _use(self, rendezvous: Rendezvous, group: Group) -> None:
        self._rendezvous, self.group = rendezvous, group
        if self._shards:
            self._shards.use(group)
        if group is rendezvous.everyone:
            self.publish()
        else:
            self._show(rendezvous.everyone.size())

    def publish(self) -> None:
        """Lets the script's own collectives use the current group."""
        self._install(self.group)
        self._show(self.group.size())
        self._published = self.generation, self.group

    def _show(self, world_size: int) -> None:
        self.rank, self.world_size = self.group.rank(), world_size
        debug.set_context(generation=self.generation, rank=self.rank)
        os.environ.update(RANK=str(self.rank), WORLD_SIZE=str(world_size))

    def broken_generation(self) -> int | None:
        """Returns the generation of the published group if that group has been aborted."""
        return self._published[0] if self._published and self._published[1].aborted else None

    # Step boundaries.

    def boundary_report(self) -> BoundaryReport:
        """Says which of the driver's orders this rank is ready to carry out."""
        order = self.checkpointer.open_order()
        newcomers_wait = self._rendezvous and self.group is not self._rendezvous.everyone
        generation = self.generation if newcomers_wait else self.client.prepared()
        request, halt = (order.request, order.halt) if order else (0, False)
        return BoundaryReport(generation, request, halt, spared=self.idle)

    def carry_out(
        self,
        boundary: Boundary,
        group: Group,
        over: bool,
        on_save: Callable[[CheckpointId], None],
        deferred: DeferredChecks | None = None,
    ) -> bool:
        """Acts on what the ranks of `group` have decided. Returns False if they must sync again.

        With `deferred`, a checkpoint is copied and checked in the background.
        """
        if boundary.repair and self._shards:
            self._repair_shards(self._shards, boundary.repair, group)
            return False
        if boundary.repair:
            self._doubt_sparing()
            if group.rank() in boundary.repair:
                if not self.idle:  # It has only missed what a forward pass does to the weights.
                    self.warn(repair_report(self._state.step, len(boundary.repair), group.size()))
                self._me.discard()
                self._claim_frozen(self._room)
            self.admit()
        boundary = boundary.after_repair(regrouped=self.group is not group, over=over)
        if boundary.request:
            on_save(self.save(boundary.request, self._state.step, self._state.capture(), deferred))
        if boundary.halt:
            group.wait_until_aborted()
        if boundary.generation:
            self.admit(boundary.generation)
        return not boundary.halt

    def _repair_shards(self, shards: Shards, odd: tuple[int, ...], group: Group) -> None:
        """Nobody gives its shards up, since a group must stay whole. After a loss, the next sync compares again."""
        received = None
        with contextlib.suppress(PeerLost):
            received = shards.transfer(group, [rank for rank in range(group.size()) if rank not in odd])
        if received:
            self._state.load(received)
            self.warn(repair_report(self._state.step, len(odd), group.size()))

    # Checkpoints.

    def checkpoint_id(self, step: int, final: bool = False) -> CheckpointId:
        return CheckpointId(run=self.client.setup.run.number, generation=self.generation, step=step, final=final)

    def snapshot(self, state: FlatState) -> Snapshot:
        """Copies this rank's share of the state to host memory."""
        return self.checkpointer.snapshot(state, self.group.rank(), self.group.size())

    def save(self, request: int, step: int, state: FlatState, deferred: DeferredChecks | None = None) -> CheckpointId:
        """Uploads this rank's share in the background. The driver commits the checkpoint once it has every share."""
        checkpoint, place = self.checkpoint_id(step), (self.group.rank(), self.group.size())
        if deferred:
            self.checkpointer.lend_and_save(checkpoint, request, state, place, deferred)
        else:
            self.checkpointer.save_in_background(checkpoint, request, self.snapshot(state))
        return checkpoint

    def save_and_wait(self) -> CheckpointId:
        """Collective. Returns once this very step is in storage. Going on sooner would lose it with any one rank."""
        while True:
            self.checkpointer.wait_for_upload()
            checkpoint = self.save(0, self._state.step, self._state.capture())
            self.client.wait_for_commit(checkpoint, self.group)
            if self.agree("boundary", torch.zeros(1, dtype=torch.float64, device="cpu")) is not None:
                return checkpoint

    def finish(self, step: int, snapshot: Snapshot | None) -> bool:
        """Stores the final checkpoint, if given a snapshot, and waits for its commit. False means a peer was lost."""
        self.client.spared = False
        if self.client.progress:
            self.client.send(self.client.progress)
        saved = self.checkpointer.save_final(self.checkpoint_id(step, final=True), snapshot) if snapshot else None
        self.client.send(m.Ended(generation=self.generation, world_size=self.group.size(), step=step, saved=saved))
        return self.client.wait_to_proceed(self.group)

    # Reports to the driver.

    def report(self, progress: m.Progress) -> None:
        spared = self._spared_in is not None and progress.step <= self._spared_in + 1
        self.client.progress = progress.model_copy(update={"spared": True}) if spared else progress

    def warn(self, text: str) -> None:
        self.client.send(m.Warn(text=text))

    def before_call(self) -> None:
        """Marks the files, so that what a function of the script's writes is undone if the function must run again."""
        self.client.before_call(self.generation, self._me.commits, self.group)


def _send_aside(transfer: Transfer, loan: Loan, rendezvous: Rendezvous, training_thread: int) -> None:
    """If this fails, the generation ends, and the holders redo their pass without the newcomers."""
    try:
        with waits.declared("waiting", training_thread), loan.reading():
            transfer.run()
    except PeerLost:
        pass
    except Torn:
        rendezvous.fail(STATE_TORN)
    except Exception as error:
        rendezvous.fail(f"Sending the state failed: {error!r}.")


def repair_report(step: int, odd: int, world_size: int) -> str:
    """The warning that each of the `odd` repaired ranks sends."""
    return (
        f"Its parameters or optimizer state differed from {'most' if 2 * odd < world_size else 'some'} others' at "
        f"step {step}, and were replaced with theirs. Either the script changes them on some ranks only, or hardware "
        "differs or is faulty."
    )
