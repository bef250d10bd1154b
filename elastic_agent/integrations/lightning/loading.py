"""Has a resumed fit make its loader, and run the hooks for an epoch's start, from what the first run had then.

Both may draw random numbers and change the datamodule, as a curriculum or a resampled dataset does.
"""

from __future__ import annotations

import contextlib
import copy
from typing import Any

from elastic_agent.data import generators
from elastic_agent.integrations.patching import Call


class Loading:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._first_numbers: dict[str, Any] | None = None
        self._moments: dict[str, dict[str, Any]] = {}  # The state before the epoch's "loader", and before its "hooks".

    def set_up_data(self, set_up: Call, loop: Any, earlier: dict[str, Any]) -> None:
        """Lightning calls this before each epoch. `earlier` is what `collect` gave inside the epoch, if it resumes."""
        if self._first_numbers is None:
            self._first_numbers = self._numbers()
        due = loop._combined_loader is None or loop._should_reload_train_dl
        if due and self._trainer.reload_dataloaders_every_n_epochs:
            self._note("loader", earlier)
        set_up(loop)
        self._note("hooks", earlier)

    def collect(self) -> dict[str, Any]:
        return self._moments | {"now": self._read()}

    def put_back(self, saved: dict[str, Any]) -> None:
        self._restore(saved.get("now", {}))

    def load_again(self) -> None:
        """Has the first epoch of this process begin with a new loader, if the script makes one for each epoch."""
        if self._trainer.reload_dataloaders_every_n_epochs == 1:
            self._trainer.fit_loop._last_train_dl_reload_epoch = self._trainer.current_epoch - 1

    def _note(self, name: str, earlier: dict[str, Any]) -> None:
        self._restore(earlier.get(name, {}))
        self._moments[name] = self._read() | {"random": generators.get_state()}

    def _read(self) -> dict[str, Any]:
        first = self._first_numbers or {}
        read = {"numbers": {name: value for name, value in self._numbers().items() if first.get(name) != value}}
        # A `state_dict` may ask a loader that does not exist yet. Any other error shows in Lightning's own call of it.
        with contextlib.suppress(Exception):
            read["state"] = copy.deepcopy(self._trainer.datamodule.state_dict())
        return read

    def _restore(self, saved: dict[str, Any]) -> None:
        generators.set_state(saved.get("random"))
        if saved and (module := self._trainer.datamodule):
            vars(module).update((self._first_numbers or {}) | saved["numbers"])
            if saved.get("state"):
                module.load_state_dict(copy.deepcopy(saved["state"]))

    def _numbers(self) -> dict[str, Any]:
        attributes = getattr(self._trainer.datamodule, "__dict__", {})
        return {name: value for name, value in attributes.items() if type(value) in (bool, int, float)}
