"""The interface between the shared policies and the job's mode, which is how the job recovers.

Every job begins in restart mode (restart/mode.py), where any change restarts all workers. It switches to in-place mode
(inplace/mode.py), where the survivors keep their processes, when its script calls `init()`. Shared policies call
`state.mode` and never ask which mode it is.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from elastic_agent.control.context import Context
from elastic_agent.control.state import RUNNING, Agent, Phase, State
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.manifest import CheckpointId

# Where the workers are, in the words of the error for --idle-timeout.
Place = Literal["before its loop", "in its loop", "after its loop", "on any worker"]


class HangWatch(NamedTuple):
    """What hangs.py needs to know of the workers that should be making progress."""

    ranks: list[Agent]
    step_time: float
    shortest_timeout: float
    since: float = -math.inf  # Reports from before this time are about an earlier generation.
    regrouping: bool = False  # Some rank may still be waiting for a lost peer.
    opaque: bool = False  # The driver knows nothing of the script's loop, and a hang restarts every worker.
    in_lockstep: Sequence[Agent] = ()  # These ranks must all start the same collectives in the same order.


class LastFiles(NamedTuple):
    """How closing.py is to store the job's last files."""

    stored_on_success: bool  # Workers that succeed have stored their files by then.
    resumable: bool = False  # A later run may resume from the files alone.
    mid_save: bool = False  # The nodes hold only part of one of the script's saves.
    round: int = 0
    generation: int = 0


class Mode(ABC):
    unneeded_phases: tuple[Phase, ...]  # Agents in these can be released with no harm to the others, the last first.
    acts_at_ticks = False  # In a large job, what agents report may wait for the next tick.
    reports_steps = False  # The workers always say which step they are at.
    broken_at: float | None = None  # When a collective failed that no loss has explained yet.

    def __init__(self, state: State) -> None:
        self.state, self.generation = state, 0

    # Who trains.

    @property
    def may_grow(self) -> bool:
        """Whether more workers are worth what a change of workers costs this script."""
        return True

    @property
    @abstractmethod
    def members(self) -> list[Agent]:
        """The agents of the newest generation, in rank order."""

    @property
    @abstractmethod
    def holders(self) -> list[Agent]:
        """The members whose workers have the training state."""

    @property
    @abstractmethod
    def connected(self) -> list[Agent]:
        """The agents whose workers may be waiting for each other in a collective."""

    @property
    def world_size(self) -> int:
        return self.state.announced_size

    @property
    def logged_generation(self) -> int:
        """The number that the job's log gives its events. It never goes down, even when the mode changes."""
        return self.generation

    # Events. Each records what has happened, and the policies below act on it.

    @abstractmethod
    def on_message(self, context: Context, agent: Agent, message: m.Message) -> None:
        """Handles a message that the shared policies do not."""

    @abstractmethod
    def on_tick(self, context: Context) -> None: ...

    @abstractmethod
    def on_loss(self, context: Context, phase: Phase) -> None:
        """A worker that was in `phase` is gone, with or without its agent."""

    def on_failure(self, context: Context, phase: Phase) -> None:
        """A worker in `phase` has failed by its own fault, and --max-failures allows a retry."""
        self.state.retrying = True
        self.restart_all(context)

    def on_scale(self, context: Context) -> None:  # noqa: B027 (`drain` is enough for most changes)
        """The user has changed the range of workers."""

    @abstractmethod
    def on_partition(self, context: Context, excluded: list[Agent], move_state: bool) -> None:
        """These agents are cut off. With `move_state`, they outnumber those that have the state."""

    # Policies. machine.py runs them after each event, in this order.

    @abstractmethod
    def recover(self, context: Context) -> None:
        """Deals with workers that have failed or ended."""

    @abstractmethod
    def drain(self, context: Context) -> None:
        """Answers notices, and any other reason for workers to leave, before their time is up."""

    @abstractmethod
    def store_files(self, context: Context) -> None: ...

    @abstractmethod
    def admit(self, context: Context) -> None:
        """Answers joins: launches workers on idle agents, and forms the next generation."""

    # Checkpoints.

    @property
    @abstractmethod
    def checkpoint_writers(self) -> list[Agent]:
        """The agents that would answer a request for a checkpoint now. Empty if none can be taken."""

    @property
    @abstractmethod
    def halting(self) -> bool:
        """Whether the members are to save a checkpoint at the next step boundary, and then stand still."""

    @abstractmethod
    def on_committed(self, context: Context, checkpoint: CheckpointId, halted: bool) -> None: ...

    @property
    @abstractmethod
    def has_unsaved_work(self) -> bool:
        """Whether a cancelled job has a last checkpoint to wait for."""

    # Ending a generation.

    @abstractmethod
    def interrupt(self, context: Context) -> None:
        """Recovers from a generation that cannot go on, as cheaply as the mode allows."""

    @abstractmethod
    def end_generation(self, context: Context) -> None: ...

    def restart_all(self, context: Context) -> None:
        """The fallback in both modes: every worker starts again, from the newest checkpoint."""
        context.kill_workers(self.state.in_phase(*RUNNING))
        for agent in self.state.in_phase(Phase.DONE):
            context.move(agent, Phase.IDLE)
        self.end_generation(context)
        self.state.restarts += 1

    # What the timeouts, closing.py and `status` ask.

    @abstractmethod
    def postpone(self, later: Callable[[float], float]) -> None:
        """Applies `later` to the times that the mode's timeouts count from, after a stall of the driver."""

    @abstractmethod
    def hang_watch(self) -> HangWatch: ...

    @abstractmethod
    def awaited(self) -> tuple[list[Agent], Place]:
        """The agents whose workers the job is waiting for, and where in the script those are."""

    @abstractmethod
    def last_files(self) -> LastFiles: ...

    @abstractmethod
    def describe(self, now: float) -> str | None:
        """A sentence on what the mode is waiting for, if anything."""

    @property
    def forming_since(self) -> float:
        """When the members began a rendezvous that is not complete yet, or else infinity."""
        return math.inf

    @property
    def nodes_with_state(self) -> set[str]:
        """The nodes to keep in a partition, since the state would otherwise have to move by a checkpoint."""
        return set()

    @property
    def memory_advice(self) -> str:
        return "Lower the micro-batch size, the samples in one forward pass, or use nodes with more memory."
