"""Installs a framework's adapter at the moment when the script has imported that framework."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

# Each adapter has a function `adapt(module)`, which is called once with the framework's module.
_ADAPTERS = {
    "lightning.pytorch": "elastic_agent.integrations.lightning",
    "pytorch_lightning": "elastic_agent.integrations.lightning",
    "lightning_fabric": "elastic_agent.integrations.lightning",
    "transformers.trainer_utils": "elastic_agent.integrations.huggingface",
    "transformers.trainer": "elastic_agent.integrations.huggingface",
    "accelerate": "elastic_agent.integrations.accelerate",
}
# The script's set-up is seeded as soon as it imports one of these, which may be long before it imports a Trainer.
_SEEDING = ("accelerate", "datasets", "transformers")

adapted: set[str] = set()
_listeners: list[Callable[[str], None]] = []
_seeded = False


class _Finder:
    def __init__(self) -> None:
        self._finding: set[str] = set()

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if (name not in _ADAPTERS and name not in _SEEDING) or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec = find_spec(name)
        finally:
            self._finding.remove(name)
        if spec and spec.loader:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_adapt(module: ModuleType) -> None:
                execute(module)
                _adapt(name)

            loader.exec_module = execute_and_adapt
        return spec


_finder = _Finder()


def install() -> None:
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    for name in (*_ADAPTERS, *_SEEDING):
        if name in sys.modules:
            _adapt(name)


def when_adapted(listener: Callable[[str], None]) -> None:
    """Calls the listener with the name of each module that has been adapted, now and later."""
    _listeners.append(listener)
    for name in list(adapted):
        listener(name)


def _adapt(name: str) -> None:
    global _seeded
    # Many projects have a `datasets` of their own.
    if name in _SEEDING and not _seeded and (name != "datasets" or hasattr(sys.modules[name], "DatasetDict")):
        _seeded = True
        importlib.import_module("elastic_agent.integrations.accelerate.seeding").seed_set_up()
    if name in _ADAPTERS and name not in adapted:
        adapted.add(name)
        importlib.import_module(_ADAPTERS[name]).adapt(sys.modules[name])
        for listener in _listeners:
            listener(name)
