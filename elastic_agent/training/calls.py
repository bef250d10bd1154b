"""Runs the functions given to `job.every` and `job.at_end`, and runs one again if a loss interrupts it."""

from __future__ import annotations

import contextlib
import math
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal, cast

import torch

from elastic_agent import waits
from elastic_agent.comm.process_group import own_row
from elastic_agent.recovery.session import Session
from elastic_agent.recovery.state import RollbackPoint
from elastic_agent.training.best import BestWatch
from elastic_agent.training.guards import Safeguards
from elastic_agent.training.step import StepParts

_POLL_PERIOD = 0.5

Period = int | Literal["epoch"] | None


@dataclass(frozen=True)
class Call:
    """A function of the script's, run after every `period` steps or every epoch, or at the end if that is None."""

    period: Period
    function: Callable[[], object]

    def is_like(self, other: Call) -> bool:
        """Whether both have the same code and the same kind of period, whatever their closures hold."""
        mine, theirs = (
            (getattr(each.function, "__code__", each.function), id(getattr(each.function, "__self__", None)))
            for each in (self, other)
        )
        return type(self.period) is type(other.period) and mine == theirs


class Calls:
    def __init__(self, calls: list[Call], parts: StepParts, best: BestWatch) -> None:
        self.all, self._parts, self.best = calls, parts, best
        self.guards: Safeguards | None = None
        # Set by `job.stop()`. It is kept here because a call that runs again must take back the stop that it asked for.
        self.stop_wanted = False

    def run(self, due: Callable[[Period], bool]) -> None:
        """Runs the calls whose period is due, beginning with the one that a checkpoint interrupted."""
        tracked = self._parts.tracked
        for number, call in list(enumerate(self.all))[tracked.next_call :]:
            if due(call.period):
                tracked.next_call = number
                self._run_one(number, call)
        tracked.next_call = None

    @waits.declared("long work")
    def _run_one(self, number: int, call: Call) -> None:
        tracked, stop_wanted, score = self._parts.tracked, self.stop_wanted, self.best.pending
        modes = [(part, part.training) for root in tracked.of_type(torch.nn.Module) for part in root.modules()]
        while not self._attempt(number, call, before := tracked.remember()):
            tracked.put_back(before)
            self.stop_wanted, self.best.pending = stop_wanted, score
        for module, training in modes:
            module.training = training

    def _attempt(self, number: int, call: Call, before: RollbackPoint) -> bool:
        session = self._parts.session
        if isinstance(session, Session):
            session.before_call()
        session.publish()
        self._parts.seed(self._parts.tracked.step, "call", number)
        # The ranks have not agreed on a wanted stop or a pending score, so a checkpoint now would lose it.
        saves = isinstance(session, Session) and not self.stop_wanted and math.isnan(self.best.pending)
        with self._saving_on_a_halt(number, before) if saves else contextlib.nullcontext():
            try:
                with self._parts.replicas.during("call"):
                    call.function()
            except Exception as error:
                if not session.group.aborted:
                    raise
                return session.recover(error) is not None
            if isinstance(session, Session):
                # This comes before the commit point, so that a call whose files are lost with a node runs again.
                session.client.store_outputs(session.group, insist=call.period is None)
            if (scores := session.agree("call", own_row(session.group, [self.best.pending], 1))) is not None:
                self.best.settle(self._parts.tracked, scores.tolist())
            return scores is not None

    @contextlib.contextmanager
    def _saving_on_a_halt(self, number: int, before: RollbackPoint) -> Iterator[None]:
        """A notice cannot wait for a long call. If the job must halt, this saves the state from before the call."""
        session = cast(Session, self._parts.session)
        group, checkpointer, guards = session.group, session.checkpointer, self.guards
        checkpoint = session.checkpoint_id(self._parts.tracked.step).model_copy(update={"call": number})
        complete = guards is None or guards.is_complete()
        over, copying = threading.Event(), threading.Lock()

        def watch() -> None:
            while not over.wait(_POLL_PERIOD):
                if (order := checkpointer.open_order()) and order.halt:
                    with copying:
                        if over.is_set():  # The loop may have put a newer snapshot in the same memory.
                            return
                        snapshot = checkpointer.snapshot(before.state, group.rank(), group.size())
                        sound = complete and not (guards and guards.finite.problem())
                        usable = sound and before.intact() and not group.aborted
                    if usable:
                        checkpointer.save_aside(checkpoint, order.request, snapshot, over)
                    return

        threading.Thread(target=watch, daemon=True).start()
        try:
            yield
        finally:
            with copying:  # Training must not change the tensors while they are being copied.
                over.set()
