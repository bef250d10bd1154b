"""Puts our code around a framework's method. The wrapper's first argument is the method that it replaces."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

Method = Callable[..., Any]


def around(owner: object, name: str, wrapper: Method) -> None:
    """In a class or a module, and for good."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, method)


@contextlib.contextmanager
def wrapped(instance: object, **wrappers: Method) -> Iterator[None]:
    """For one instance, and so outside whatever its subclass overrides."""
    own = {name: vars(instance)[name] for name in wrappers if name in vars(instance)}
    for name, wrapper in wrappers.items():
        setattr(instance, name, functools.partial(wrapper, getattr(instance, name)))
    try:
        yield
    finally:
        for name in wrappers:
            delattr(instance, name)
        vars(instance).update(own)


@contextlib.contextmanager
def changed(instance: object, **values: object) -> Iterator[None]:
    before = {name: getattr(instance, name) for name in values}
    for name, value in values.items():
        setattr(instance, name, value)
    try:
        yield
    finally:
        for name, value in before.items():
            setattr(instance, name, value)
