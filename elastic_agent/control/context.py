"""What a policy may do while one event is handled: change the state, and ask for actions."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from elastic_agent.control.actions import Action, Record, ReleaseWorker, Send
from elastic_agent.control.state import Closing, Phase, State, Worker
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.status import Outcome, Topic


@dataclass
class Context:
    state: State
    now: float
    actions: list[Action] = field(default_factory=list)

    def send(self, workers: Iterable[Worker], message: m.Message) -> None:
        if ids := tuple(worker.id for worker in workers):
            self.actions.append(Send(ids, message))

    def record(self, topic: Topic, text: str) -> None:
        self.actions.append(Record(topic, _sentence(text)))

    def warn_once(self, text: str) -> None:
        if text not in self.state.said:
            self.state.said.add(text)
            self.record("warning", text)

    def move(self, worker: Worker, phase: Phase) -> None:
        worker.phase, worker.since = phase, self.now
        if phase is not Phase.MEMBER and worker.id in self.state.generations.roster:
            self.state.generations.roster.remove(worker.id)

    def kill_scripts(self, workers: list[Worker], show_stack: bool = False) -> None:
        self.send([worker for worker in workers if not worker.script.exited], m.Kill(show_stack=show_stack))
        for worker in workers:
            self.move(worker, Phase.IDLE if worker.script.exited else Phase.KILLING)

    def release(self, worker: Worker) -> None:
        if self.state.workers.pop(worker.id, None):
            self.move(worker, Phase.DONE)
            self.actions.append(ReleaseWorker(worker.id))

    def finish(self, outcome: Outcome, reason: str | None = None) -> None:
        """Every way out of a job comes through here. Its workers are then closing.py's to release."""
        if self.state.outcome is None:
            if outcome == "cancelled":
                reason = " ".join(filter(None, [self.state.cancelled_for, reason])) or None
            self.state.outcome = outcome, reason and _sentence(reason)
            self.state.closing = Closing(self.now, dict(self.state.workers))
            self.state.workers.clear()
            self.state.generations.roster.clear()


def _sentence(text: str) -> str:
    return text[0].upper() + text[1:]
