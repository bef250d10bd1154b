"""Calls the Trainer's callbacks so that a loss neither repeats a call nor drops what rank 0 does in one."""

from __future__ import annotations

import contextlib
import functools
import inspect
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from transformers import TrainerCallback

from elastic_agent.comm.process_group import Group
from elastic_agent.integrations.in_place.lead import Lead
from elastic_agent.integrations.in_place.live import InPlace
from elastic_agent.integrations.in_place.rank_0_copy import Rank0Copy
from elastic_agent.integrations.in_place.rollback import Rollback, Weights
from elastic_agent.recovery.restart_client import RestartClient

_ASKS_FOR_RANK = re.compile(r"process_zero|main_process|process_index|should_(save|log)|save_(model|state)|rank|RANK")
_USES_PEERS = re.compile(r"gather|reduce|broadcast|barrier|wait_for_everyone|split_between")
_PROSE = re.compile(r'""".*?"""|#[^\n]*', re.DOTALL)
_EVENTS = [name for name in vars(TrainerCallback) if name.startswith("on_")]
# These are rare enough for the agent to mark the files before a call, which it then undoes if the call runs again.
_RARE = {"on_evaluate", "on_save", "on_epoch_begin", "on_epoch_end"}

_Key = tuple[int, str]  # A callback's id and an event.


def of_script(trainer: Any) -> list[Any]:
    return [each for each in trainer.callback_handler.callbacks if is_of_script(each)]


def is_of_script(callback: object) -> bool:
    return not type(callback).__module__.startswith(("transformers.", "elastic_agent."))


def kinds(trainer: Any) -> str:
    return " ".join(type(each).__name__ for each in trainer.callback_handler.callbacks)


def asks_for_rank(callback: Any, event: str) -> bool:
    is_ours = type(callback).__module__.startswith("elastic_agent.")
    return not is_ours and _mentions(callback.__class__, event, _ASKS_FOR_RANK)


def call_only(handler: Any, callback: Any, *args: Any, **kwargs: Any) -> Any:
    """The handler keeps its list, since a callback may read it or start another event."""
    view = object.__new__(type(handler))
    vars(view).update(vars(handler), callbacks=[callback])
    return type(handler).call_event(view, *args, **kwargs)


@dataclass
class _Piece:
    """The calls that were made within a piece of work, in any attempt at it and in the present one."""

    made: Counter[_Key] = field(default_factory=Counter)
    reached: Counter[_Key] = field(default_factory=Counter)
    before: dict[_Key, Rollback] = field(default_factory=dict)
    with_peers: set[_Key] = field(default_factory=set)

    def is_repeat(self, key: _Key, before: Rollback) -> bool:
        """Counts a call. One with a collective is never left out, since the ranks may have made different numbers."""
        self.before.setdefault(key, before)
        self.reached[key] += 1
        made, self.made[key] = self.made[key], max(self.made[key], self.reached[key])
        return self.reached[key] <= made and key not in self.with_peers

    def begin_again(self) -> None:
        self.reached.clear()
        for key in self.with_peers:
            self.before[key].restore()


class Callbacks:
    def __init__(self, trainer: Any, job: RestartClient, live: InPlace) -> None:
        self._trainer, self._handler, self._job, self._live = trainer, trainer.callback_handler, job, live
        self._pieces: list[_Piece] = []
        self._in_section = False
        self._led = {event for event in _EVENTS for each in self._handler.callbacks if _acts_on_rank_0(each, event)}
        self.rank_0_copy = Rank0Copy(of_script(trainer) if self._led else [], trainer.model)
        self.lead = Lead(live, self.rank_0_copy)

    def call_event(self, event: str, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        """Calls the callbacks one by one, so that only one whose own collective is interrupted runs again."""
        # Only the loop's own events are sure to come on every rank. A script may log on rank 0 alone.
        with contextlib.nullcontext() if self._pieces or self._in_section else self.rank_0_first(event):
            for callback in list(self._handler.callbacks):
                if _listens(callback, event):
                    call = functools.partial(call_only, self._handler, callback, event, args, state, control, **kwargs)
                    control = self._call(callback, event, call, control)
        return control

    def _call(self, callback: Any, event: str, call: Callable[[], Any], control: Any) -> Any:
        key, around = (id(callback), event), [*self._pieces]
        before = Rollback([callback] if is_of_script(callback) else [], random=False)
        if sum(piece.is_repeat(key, before) for piece in around):
            return control
        if uses_peers := is_of_script(callback) and _mentions(callback.__class__, event, _USES_PEERS):
            self.lead.release()  # The others would otherwise begin their part only once rank 0 had done its own.
        writes = uses_peers and event in _RARE and asks_for_rank(callback, event)
        weights = Weights(callback if is_of_script(callback) else None, self._trainer.model, self._trainer, uses_peers)
        position, flags = Group.position, dict(vars(control))

        def undo() -> None:
            if name := weights.changed():
                self._job.restart(f"a collective in {event} was interrupted, which may have changed {name} already")
            before.restore()
            vars(control).update(flags)

        try:
            with self.piece(f"{type(callback).__name__}.{event}", undo) as again:
                return self._live.run(call, again, files=writes)
        finally:
            for piece in around if Group.position != position else ():
                piece.with_peers.add(key)

    @contextlib.contextmanager
    def piece(self, name: str, undo: Callable[[], None]) -> Iterator[Callable[[], None]]:
        """Surrounds work that may call callbacks, and yields what must be called before it runs again."""
        piece, passed, rows = _Piece(), self._live.calls_passed, len(self._trainer.state.log_history)

        def again() -> None:
            # Another rank may be going on from that commit point, and what came before it cannot be undone.
            if self._live.calls_passed != passed:
                self._job.restart(f"a collective in {name} was interrupted after an evaluation or a save within it")
            piece.begin_again()
            del self._trainer.state.log_history[rows:]
            undo()

        self._pieces.append(piece)
        try:
            yield again
        finally:
            self._pieces.pop()

    @contextlib.contextmanager
    def rank_0_first(self, *events: str) -> Iterator[None]:
        """Collective. Surrounds a section of the loop that begins with these events."""
        self._in_section = True
        self.let_rank_0_lead(*events)
        yield
        self.lead.end()
        self._in_section = False

    def let_rank_0_lead(self, *events: str) -> None:
        """Collective. Within a section, lets rank 0 go ahead if a callback may act on it alone in these events."""
        if self._in_section and self._led.intersection(events):
            self.lead.begin()


def _listens(callback: object, event: str) -> bool:
    return getattr(getattr(callback, event, None), "__func__", None) is not getattr(TrainerCallback, event, False)


def _acts_on_rank_0(callback: object, event: str) -> bool:
    if is_of_script(callback):  # It may use what it has opened at the start, without asking again.
        return _listens(callback, event) and any(asks_for_rank(callback, each) for each in (event, "on_train_begin"))
    # The Trainer's own flow and progress bar ask for the rank too, but unlike a tracker they leave nothing behind.
    return type(callback).__module__.startswith("transformers.integrations") and asks_for_rank(callback, event)


@functools.cache
def _mentions(kind: type, event: str, pattern: re.Pattern[str]) -> bool:
    """Searches the source of a callback's method, and of the methods and its module's functions that it names."""
    methods = [vars(each).get(event) for each in kind.__mro__ if each is not TrainerCallback]
    waiting, texts = list(filter(inspect.isfunction, methods)), dict[object, str]()
    while waiting:
        if (function := waiting.pop()) not in texts:
            texts[function] = ""
            with contextlib.suppress(OSError, TypeError):
                texts[function] = _PROSE.sub("", inspect.getsource(function))
            scope = getattr(inspect.unwrap(function), "__globals__", {})
            named = (getattr(kind, word, scope.get(word)) for word in re.findall(r"(\w+)\(", texts[function]))
            if not function.__module__.startswith(("torch", "accelerate")):
                waiting += filter(inspect.isfunction, named)
    return any(map(pattern.search, texts.values()))
