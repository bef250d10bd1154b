"""Wraps Lightning's methods. Its callbacks see no point between two steps at which all of a step's work is done."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any

from elastic_agent.integrations import batches
from elastic_agent.protocol.errors import UsageError
from elastic_agent.training import resumable

Call = Callable[..., Any]


def submitted() -> bool:
    return resumable.current() is not None


def exact() -> bool:
    return batches.wanted is not None


def either() -> bool:
    return submitted() or exact()


class Package:
    """One of Lightning's packages, which each exist under two names."""

    def __init__(self, name: str) -> None:
        self._name = name

    def get(self, path: str) -> Any:
        """`path` is "module:attribute", within the package."""
        module, attributes = path.split(":")
        try:
            return functools.reduce(getattr, attributes.split("."), importlib.import_module(f"{self._name}.{module}"))
        except (ImportError, AttributeError):
            raise UsageError(
                f"This release of Lightning has no {self._name}.{path}, which elastic-train needs. "
                "Install Lightning 2.6."
            ) from None

    def around(self, path: str, when: Callable[[], bool]) -> Callable[[Call], None]:
        """While `when()`, the decorated function runs instead, given the bound method, its object and its arguments.

        Classes are changed rather than objects, so that a Trainer can still be pickled for a loader's processes.
        """
        owner, name = path.rsplit(".", 1)
        found = self.get(path)
        original: Any = found.fget if isinstance(found, property) else found

        def install(replacement: Call) -> None:
            @functools.wraps(original)
            def method(this: Any, /, *args: Any, **kwargs: Any) -> Any:
                bound = functools.partial(original, this)
                return replacement(bound, this, *args, **kwargs) if when() else bound(*args, **kwargs)

            setattr(self.get(owner), name, property(method) if isinstance(found, property) else method)

        return install
