"""Patches a framework where it has no public hook that serves. All adapters patch through this module."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from elastic_agent.protocol.errors import UsageError

Call = Callable[..., Any]
# Maps "root:attribute.attribute" to a wrapper, which is called with the original and then the call's arguments.
# The root is a module's name, or the name of an object that is given with the patches.
# With None for a wrapper, the attribute is left alone and only has to exist.
Patches = Mapping[str, Call | None]


@dataclass
class Framework:
    package: str  # A root that is empty or begins with a dot is relative to this package.
    supported: str  # What the refusal tells the user to install, such as "lightning>=2.5,<2.7".
    _missing: list[str] = field(default_factory=list)

    def install(self, patches: Patches) -> None:
        """Patches for good, as the framework is imported. It never fails: `patched` refuses what was missing."""
        for target, wrapper in patches.items():
            if place := self._find(target, {}):
                _wrap(*place, wrapper)
            else:
                self._missing.append(target)

    @contextlib.contextmanager
    def patched(self, patches: Patches, **objects: object) -> Iterator[None]:
        """Patches until the block ends. If any hook is missing, it patches nothing and refuses by name."""
        places = {target: place for target in patches if (place := self._find(target, objects))}
        self._refuse([*self._missing, *(target for target in patches if target not in places)])
        with contextlib.ExitStack() as undo:
            for target, place in places.items():
                undo.callback(_wrap(*place, patches[target]))
            yield

    def check(self) -> None:
        """Refuses by name what `install` did not find."""
        self._refuse(self._missing)

    def get(self, target: str) -> Any:
        place = self._find(target, {})
        self._refuse([] if place else [target])
        return place and getattr(*place)

    def _find(self, target: str, objects: Mapping[str, object]) -> tuple[Any, str] | None:
        root, path = target.split(":")
        *owners, name = path.split(".")
        try:
            module = objects[root] if root in objects else importlib.import_module(root or ".", self.package)
            owner = functools.reduce(getattr, owners, module)
        except (ImportError, AttributeError):
            return None
        return (owner, name) if hasattr(owner, name) else None

    def _refuse(self, missing: list[str]) -> None:
        if missing:
            version = getattr(sys.modules.get(self.package), "__version__", "")
            names = ", ".join(target.split(":")[1] for target in missing)
            raise UsageError(
                f"{self.package} {version} has no {names}, which elastic-train needs. Install '{self.supported}'."
            )


def _wrap(owner: Any, name: str, wrapper: Call | None) -> Callable[[], None]:
    """Returns a function that undoes the patch. On a class, the wrapper gets the unbound original and then `self`."""
    if wrapper is None:
        return lambda: None
    found, own, declared = getattr(owner, name), name in vars(owner), inspect.getattr_static(owner, name, None)
    original: Any = found.fget if isinstance(found, property) else found

    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    if isinstance(found, property):
        setattr(owner, name, found.getter(call))
    else:
        static = isinstance(owner, type) and isinstance(declared, staticmethod | classmethod)
        setattr(owner, name, staticmethod(call) if static else call)
    return lambda: setattr(owner, name, declared) if own else delattr(owner, name)


@contextlib.contextmanager
def changed(instance: object, **values: object) -> Iterator[None]:
    """Gives attributes other values until the block ends."""
    before = {name: getattr(instance, name) for name in values}
    for name, value in values.items():
        setattr(instance, name, value)
    try:
        yield
    finally:
        for name, value in before.items():
            setattr(instance, name, value)
