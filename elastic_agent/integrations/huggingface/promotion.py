"""Gives a new rank 0 what the Trainer's callbacks make on rank 0 only, such as a progress bar or a tracker's run."""

from __future__ import annotations

from collections import deque
from types import SimpleNamespace
from typing import Any

from elastic_agent.checkpoint.fingerprint import fingerprint, is_plain
from elastic_agent.integrations.huggingface import callbacks
from elastic_agent.integrations.in_place.live import InPlace
from elastic_agent.integrations.in_place.rollback import Rollback
from elastic_agent.recovery.restart_client import RestartClient
from elastic_agent.training.changes import holds_array


def begin_again(trainer: Any, job: RestartClient, live: InPlace) -> None:
    """Runs `on_train_begin` for the callbacks that ask for the rank in it. What they have collected stays."""
    handler, event = trainer.callback_handler, "on_train_begin"
    for callback in [each for each in handler.callbacks if callbacks.asks_for_rank(each, event)]:
        own = callbacks.is_of_script(callback)
        kept = {name: each for name, each in vars(callback).items() if own and _is_state(each)}
        contents, weights = Rollback([SimpleNamespace(**kept)], random=False), own and _weights(trainer)
        if hasattr(callback, "_initialized"):
            callback._initialized = False
            kept.pop("_initialized", None)
        with live.alone():
            callbacks.call_only(handler, callback, event, trainer.args, trainer.state, trainer.control)
        contents.restore()
        vars(callback).update(kept)
        if own and _weights(trainer) != weights:
            name = f"{type(callback).__name__}.{event}"
            job.restart(f"{name} changes the model, and so cannot run again for a new rank 0", for_good=True)


def _is_state(value: object) -> bool:
    """Tells a count, a history or a copy of the model from a file, a bar or a tracker's run."""
    if isinstance(value, list | dict | set | deque):
        return bool(value)
    if isinstance(value, int | float) or hasattr(type(value), "state_dict"):
        return True
    return holds_array(value) or holds_array(dict(getattr(value, "__dict__", {})))


def _weights(trainer: Any) -> int:
    return fingerprint([each for each in trainer.model.parameters() if each.requires_grad and is_plain(each)], ())
