"""Finds the values that a script holds: in its globals, its running functions, and the containers and objects in them.

The guards and `verify` use this to find state that is not tracked. Nothing here assigns to a script's variable.
"""

from __future__ import annotations

import argparse
import ast
import contextlib
import functools
import gc
import inspect
import linecache
import operator
import os
import re
import sys
import traceback
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

SEQUENCES = (list, tuple, deque)
_MOST_HELD = 200_000
_MODULE_INTERNALS = frozenset(vars(torch.nn.Module()))
_PACKAGE = f"{os.path.dirname(os.path.dirname(__file__))}/"


@dataclass(frozen=True)
class Place:
    """Where a value was found. `name` is how the script would spell it, and begins with the variable `root`."""

    name: str
    root: str
    key: str  # Like `name`, but it changes when a list along the path changes its length.
    in_module: bool
    get: Callable[[], Any]  # Returns what the script holds there now, and raises if the place is gone.
    # For a number or None inside an object or a container, these get that holder and write to it.
    holder: Callable[[], Any] | None = None
    put: Callable[[Any], None] | None = None

    @property
    def spelling(self) -> str:
        """The name without the " in FUNCTION" that tells two variables of one name apart."""
        return self.name.partition(" in ")[0]

    @property
    def last_word(self) -> str:
        """The variable, attribute or key that the name ends with."""
        return self.spelling if self.name == self.root else re.findall(r"\w+", self.name)[-1]


class ScriptVariables:
    """Walks a script's variables. Code counts as the script's if it was loaded from one of `folders`."""

    most_values = 200_000
    most_items = 2000  # A larger container is taken for data.
    hidden: Mapping[str, int] = {}  # A variable is not walked while it holds the object with this id.

    def __init__(self, *folders: str | os.PathLike[str]) -> None:
        self._folders = tuple(f"{os.fspath(folder).rstrip('/')}/" for folder in folders)
        self._imported: tuple[list[str], list[str]] = [], []  # The names of all modules, and of the script's own.

    @classmethod
    def running(cls) -> ScriptVariables:
        main = getattr(sys.modules["__main__"], "__file__", None)
        return cls(os.getcwd(), *([os.path.dirname(os.path.abspath(main))] if main else []))

    def walk(
        self, closed: Callable[[Any], bool] = lambda value: False, first: Mapping[str, Any] | None = None
    ) -> Iterator[tuple[Place, Any]]:
        """Yields each value, breadth first so that it gets its shortest name. Values that are `closed` are not entered.

        The objects in `first` are walked too, under the names given there, unless a variable has the same name.
        """
        given = {name: (value, functools.partial(_same, value)) for name, value in (first or {}).items()}
        seen: dict[int, object] = {}
        waiting = deque(
            (Place(name, name, name, False, get), value) for name, (value, get) in (given | self._roots()).items()
        )
        for _ in range(self.most_values):
            if not waiting:
                break
            place, value = waiting.popleft()
            if id(value) in seen:
                continue
            # Any object may be here, even a half-built one. Skip those that cannot be read.
            try:
                if not isinstance(value, int | float | str | torch.Tensor | None):
                    seen[id(value)] = value
                    if len(waiting) < self.most_values and not closed(value):
                        waiting += self._below(place, value)
            except Exception:
                continue
            yield place, value

    def identities(self) -> dict[str, int]:
        """Returns the id of each variable's value, other than a plain number."""
        return {
            name: id(value) for name, (value, _) in self._roots().items() if not isinstance(value, int | float | None)
        }

    def mentions(self, word: str) -> bool:
        """Whether the source of one of the script's modules holds the word."""
        return any(word in line for file in self.files() for line in linecache.getlines(file))

    def files(self) -> list[str]:
        return [str(module.__file__) for module in list(sys.modules.values()) if self._is_own(module)]

    def stack(self) -> list[tuple[str, int]]:
        """Returns the file and line of each of the script's running frames, innermost first."""
        lines = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(inspect.currentframe()))
        return [(file, line) for file, line in lines if self._is_own_file(file)]

    def _below(self, place: Place, value: Any) -> Iterator[tuple[Place, Any]]:
        # When a list drops its oldest items, the same indices hold other items, so the length is part of the key.
        key = place.key + (f"#{len(value)}" if isinstance(value, SEQUENCES) else "")
        for at, pick in self._parts(value):
            with contextlib.suppress(AttributeError, ValueError):  # A slot or a closure's cell may be empty.
                get = functools.partial(_picked, pick, place.get)
                below = place.name + at, place.root, key + at, isinstance(value, torch.nn.Module), get
                if isinstance(part := pick(value), int | float | None) and not isinstance(value, tuple):
                    yield Place(*below, place.get, functools.partial(_put, place.get, at)), part
                else:
                    yield Place(*below), part

    def _roots(self) -> dict[str, tuple[Any, Callable[[], Any]]]:
        roots: dict[str, tuple[Any, Callable[[], Any]]] = {}
        frame = inspect.currentframe()
        while frame := frame and frame.f_back:
            if self._is_own_file(frame.f_code.co_filename):
                for name, value in _variables_of(frame).items():
                    taken = name in roots and roots[name][0] is not value
                    get = functools.partial(_picked, operator.itemgetter(name), functools.partial(_variables_of, frame))
                    roots.setdefault(f"{name} in {frame.f_code.co_name}" if taken else name, (value, get))
        # Training waits for this at every checkpoint and resize, so thousands of modules are not judged each time.
        if (titles := list(sys.modules)) != self._imported[0]:
            self._imported = titles, [title for title in titles if self._is_own(sys.modules.get(title))]
        for title in self._imported[1]:
            if title != "__main__" and self._is_own(module := sys.modules.get(title)):
                for name, value in vars(module).items():
                    roots[f"{title}.{name}"] = value, functools.partial(getattr, module, name)
        return {
            name: root
            for name, root in roots.items()
            if not name.endswith("__") and self.hidden.get(name) != id(root[0])
        }

    def _is_own_file(self, file: str) -> bool:
        # A virtual environment may lie in the script's folder.
        inside = (file.removeprefix(folder) for folder in self._folders if file.startswith(folder))
        return any("-packages/" not in path for path in inside) and not file.startswith(_PACKAGE)

    def _is_own(self, module: object) -> bool:
        return self._is_own_file(str(getattr(module, "__dict__", {}).get("__file__")))

    def _parts(self, value: Any) -> Iterator[tuple[str, Callable[[Any], Any]]]:
        names: Iterable[str] = ()
        if isinstance(value, dict) and len(value) <= self.most_items:
            yield from ((f"[{key!r}]", operator.itemgetter(key)) for key in value if isinstance(key, str | int))
        elif isinstance(value, SEQUENCES) and len(value) <= self.most_items:
            yield from ((f"[{index}]", operator.itemgetter(index)) for index in range(len(value)))
        elif isinstance(value, torch.nn.Module):
            own = (*value.named_children(), *value.named_parameters(recurse=False), *value.named_buffers(recurse=False))
            names = [*dict(own), *(name for name in vars(value) if name not in _MODULE_INTERNALS)]
        elif isinstance(value, types.FunctionType):
            if self._is_own_file(value.__code__.co_filename):
                for at, name in enumerate(value.__code__.co_freevars):
                    yield f".{name}", functools.partial(_in_closure, at)
                names = list(vars(value))
        elif isinstance(value, types.SimpleNamespace | argparse.Namespace) or self._has_own_class(value):
            names = [*getattr(value, "__dict__", ()), *getattr(value, "__slots__", ())]
        yield from ((f".{name}", operator.attrgetter(name)) for name in names if not name.endswith("__"))

    def _has_own_class(self, value: object) -> bool:
        return self._is_own(sys.modules.get((value if isinstance(value, type) else type(value)).__module__))


def held_by(holders: Iterable[object]) -> set[int]:
    """Returns the ids of all objects reachable from `holders`. A scheduler does not count as holding its optimizer."""
    waiting = deque(holders)
    seen = {id(each): each for each in waiting}
    while waiting and len(seen) < _MOST_HELD:
        holder = waiting.popleft()
        if isinstance(holder, torch.optim.lr_scheduler.LRScheduler):
            parts = [part for name, part in vars(holder).items() if name != "optimizer"]
        else:
            parts = gc.get_referents(holder)
        for part in parts:
            # Classes, functions and modules lead to the script's globals, and so to everything.
            if id(part) not in seen and not issubclass(type(part), type | types.FunctionType | types.ModuleType):
                seen[id(part)] = part
                waiting.append(part)
    return set(seen)


def is_data(value: object) -> bool:
    """Whether `value` is a long list of samples or numbers, which is not worth walking."""
    return (
        isinstance(value, SEQUENCES) and len(value) > 100 and not isinstance(value[0], torch.Tensor | torch.nn.Module)
    )


def _variables_of(frame: types.FrameType) -> dict[str, Any]:
    variables = dict(cached := frame.f_locals)
    # Before Python 3.13 the frame caches this copy of its locals, which would keep the step's activations alive.
    if isinstance(cached, dict) and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        arguments = frame.f_code.co_varnames[: frame.f_code.co_argcount + frame.f_code.co_kwonlyargcount]
        for name, value in variables.items():
            if name not in arguments and not issubclass(type(value), int | float | str) and sys.gettrace() is None:
                del cached[name]
    return variables


def _same(value: Any) -> Any:
    return value


def _picked(pick: Callable[[Any], Any], holder: Callable[[], Any]) -> Any:
    return pick(holder())


def _put(get_holder: Callable[[], Any], at: str, value: Any) -> None:
    holder = get_holder()
    if at.startswith("["):
        holder[ast.literal_eval(at[1:-1])] = value
    elif isinstance(holder, types.FunctionType) and holder.__closure__ and at[1:] in holder.__code__.co_freevars:
        holder.__closure__[holder.__code__.co_freevars.index(at[1:])].cell_contents = value
    else:
        setattr(holder, at[1:], value)


def _in_closure(at: int, function: Any) -> Any:
    return function.__closure__[at].cell_contents
