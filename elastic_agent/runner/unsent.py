"""Fails a script that looks for a file which `submit` left behind, and would go on training without it.

Looking is no fault in itself, since a script may then download the file, or be about to write it. Each lookup is
therefore recorded, and judged at the next optimizer step and at the script's end. By then the file must exist.
"""

from __future__ import annotations

import fnmatch
import functools
import glob
import json
import os
import re
import shlex
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any

from torch.optim.optimizer import register_optimizer_step_pre_hook

from elastic_agent.data import streams
from elastic_agent.filesync.inventory import Inventory
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.errors import ElasticError

_GLOBS = {"glob.glob/2", "pathlib.Path.glob", "pathlib.Path.rglob"}
_REMOVALS = {"os.remove", "shutil.rmtree"}
_EVENTS = {"open", "os.listdir", "os.scandir", "os.walk", *_GLOBS, *_REMOVALS}
# These modules look at paths for their own purposes, and not for the script.
_BYSTANDERS = re.compile(r"pkgutil|pkg_resources|linecache|_?(frozen_)?importlib.*")
# These libraries list an output folder only to name their own files in it, or to warn that it is not empty.
_WRITERS = re.compile(r"(wandb|tensorboard|.*\.tensorboard|.*lightning.*\.loggers)[.:].*|.*:__warn_if_dir_not_empty")
_BYSTANDER_FUNCTIONS = {"resolve", "realpath", "_joinrealpath", "_scandir", "makedirs", "mkdir"}
_OWN_MODULES = __name__.partition(".")[0] + "."
_ANY = "\0"  # This name stands for whatever is in a folder that was too large to list.


class UnsentFileGuard:
    def __init__(self, root: str, inventory: Inventory, send: Callable[[m.Message], None]) -> None:
        self._roots = {os.path.join(each, "") for each in (os.path.abspath(root), os.path.realpath(root))}
        self._root, self._inventory, self._send = os.path.realpath(root), inventory, send
        left = inventory.left_out
        self._unlisted = {folder: top for top, entry in left.items() for folder in entry.unlisted}
        self._left = {name: top for top, entry in left.items() for name in entry.contents}
        self._left |= {f"{folder}/{_ANY}": top for folder, top in self._unlisted.items()}
        self._sent = {*inventory.public, *inventory.private, *inventory.folders}
        self._own: set[str] = set()  # The paths that the script has written or removed.
        self._seen: set[tuple[str, str]] = set()
        # The lookups are kept in a file, so that the processes which a DataLoader forks can add to it.
        self._notes, self._judged = tempfile.TemporaryFile("ab+", buffering=0), 0  # noqa: SIM115

    def install(self) -> None:
        sys.addaudithook(self._audit)
        register_optimizer_step_pre_hook(lambda *_: self.check())
        for name in ("stat", "lstat", "access"):  # Python has no audit events for these.
            setattr(os, name, wrapper := self._watched(original := getattr(os, name)))
            for abilities in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
                if original in abilities:
                    abilities.add(wrapper)

    def check(self) -> None:
        if (size := os.fstat(self._notes.fileno()).st_size) == self._judged:
            return
        lines, self._judged = os.pread(self._notes.fileno(), size - self._judged, self._judged).splitlines(), size
        notes = [json.loads(line) for line in lines]
        self._own |= {name for kind, name in notes if kind == "write"}
        for kind, name in notes:
            if kind == "path" and not self._is_own(name) and not os.access(f"{self._root}/{name}", os.F_OK):
                self._refuse(name)
            elif kind in ("glob", "list") and (missed := self._missed_by(name, kind)):
                self._refuse(missed)

    def _refuse(self, name: str) -> None:
        top = self._top_of(name) or name
        reason = (
            f"The script looked for {name.removesuffix(_ANY)}, which is in the submitted folder and not on the "
            f"workers: {top} was left out as {self._inventory.left_out[top].reason}. Put it where the workers can read "
            f"it, and give the script that path. To run without it, add --without {shlex.quote('/' + top)}."
        )
        self._send(m.Refused(reason=reason))  # The script may catch the exception.
        raise ElasticError(reason)

    def _missed_by(self, pattern: str, kind: str) -> str | None:
        """Returns a file that a listing lacked, unless the script has since made others like it, as its outputs."""
        parts = pattern.split("/")
        lacking = [name for name in self._left if _matches(parts, name.split("/")) and name not in self._sent]
        if lacking and self._own:
            lacking = [name for name in lacking if not self._is_own(name)]
        if kind == "list" and pattern == "*":  # Scripts list their own folder for many reasons, and walk it for data.
            lacking = [name for name in lacking if name in self._inventory.left_out and self._is_file(name)]
        found = glob.iglob(pattern, root_dir=self._root, recursive=True, include_hidden=True) if lacking else ()
        made = {_suffix(name) for name in found if name not in self._sent}
        if any(_suffix(name) in made or (made and name.endswith(_ANY)) for name in lacking):
            return None
        return next(iter(lacking), None)

    def _is_own(self, name: str) -> bool:
        return name in self._own or not self._own.isdisjoint(map(str, Path(name).parents))

    def _is_file(self, top: str) -> bool:
        return len(self._inventory.left_out[top].contents) == 1

    def _watched(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def watched(path: Any, *args: Any, **kwargs: Any) -> Any:
            result = False
            try:
                return (result := original(path, *args, **kwargs))
            finally:
                if result is False and kwargs.get("dir_fd") is None:
                    self._note_path("path", path, sys._getframe(1))

        return watched

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if event not in _EVENTS:
            return
        caller = sys._getframe().f_back
        if event == "open":
            if args[2] & os.O_CREAT:
                self._note_path("write", args[0], None)
            else:
                self._note_path("path", args[0], caller)
        elif event in _REMOVALS:  # The script would not have seen these on the submitting machine either.
            self._note_path("write", args[0], None)
        elif event in _GLOBS:
            if event == "glob.glob/2":
                pattern = os.path.join(os.fsdecode(args[2] or ""), os.fsdecode(args[0]))
            else:
                pattern = os.path.join(glob.escape(str(args[0])), "**" * event.endswith("rglob"), str(args[1]))
            if name := self._name(pattern):
                self._note("glob", name, caller and caller.f_back)
        elif (name := self._name(args[0] or ".")) is not None:
            kind, ending = ("glob", "**") if event == "os.walk" else ("list", "*")
            self._note(kind, os.path.join(glob.escape(name), ending), caller)

    def _note_path(self, kind: str, path: object, caller: FrameType | None) -> None:
        if (name := self._name(path)) and name not in self._sent and self._top_of(name):
            self._note(kind, name, caller)

    def _note(self, kind: str, name: str, caller: FrameType | None) -> None:
        if (kind, name) in self._seen or any(map(_is_bystander, _library_frames(caller))):
            return
        if caller and any(_WRITERS.fullmatch(_title(frame)) for frame, _ in traceback.walk_stack(caller)):
            return
        self._seen.add((kind, name))
        self._notes.write(json.dumps([kind, name]).encode() + b"\n")

    def _top_of(self, name: str) -> str | None:
        """Returns the left-out file or folder that held this path on the submitting machine, or may have."""
        if name in self._left or not self._unlisted:
            return self._left.get(name)
        return next((self._unlisted[str(up)] for up in Path(name).parents if str(up) in self._unlisted), None)

    def _name(self, path: object) -> str | None:
        """Returns the path from the working folder, or None for a path outside it."""
        if not isinstance(path, str | bytes | os.PathLike):
            return None
        try:
            full = os.path.join(os.path.abspath(os.fsdecode(path)), "")
        except FileNotFoundError:  # The script has deleted its current folder.
            return None
        return next((full[len(root) : -1] for root in self._roots if full.startswith(root)), None)


_watch: UnsentFileGuard | None = None


def watch(working_dir: str, send: Callable[[m.Message], None]) -> None:
    """Starts the guard, unless the whole folder was sent."""
    global _watch
    if (inventory := Inventory.read(Path(working_dir))) and inventory.left_out:
        _watch = UnsentFileGuard(working_dir, inventory, send)
        _watch.install()


def check() -> None:
    """Judges the lookups since the last optimizer step. It is called when the script ends."""
    if _watch:
        _watch.check()


def _library_frames(frame: FrameType | None) -> Iterator[FrameType]:
    """Yields the standard library's frames that led to an event, and the first frame of other code."""
    while frame:
        yield frame
        module = frame.f_globals.get("__name__") or ""
        frame = frame.f_back if module.partition(".")[0] in ("os", "pathlib", "genericpath", "posixpath") else None


def _title(frame: FrameType) -> str:
    return f"{frame.f_globals.get('__name__')}:{frame.f_code.co_name}"


def _is_bystander(frame: FrameType) -> bool:
    module, function = frame.f_globals.get("__name__") or "", frame.f_code.co_name
    if module == "glob":  # A glob is judged by its pattern, and not by the listings that it makes.
        return function != "glob"
    if module == "shutil":  # A copy reads for the script, and a removal does not.
        return "rmtree" in function
    if module.startswith(_OWN_MODULES):  # Of our own code, only streams read files for the script.
        return not module.startswith(streams.__name__)
    if _BYSTANDERS.fullmatch(module):
        return True
    return function in _BYSTANDER_FUNCTIONS and module.partition(".")[0] in sys.stdlib_module_names


def _matches(globs: list[str], parts: list[str]) -> bool:
    if parts == [_ANY]:
        return bool(globs)
    if not (globs and parts):
        return not (globs or parts)
    if globs[0] == "**":
        return len(globs) == 1 or any(_matches(globs[1:], parts[skip:]) for skip in range(len(parts)))
    return fnmatch.fnmatchcase(parts[0], globs[0]) and _matches(globs[1:], parts[1:])


def _suffix(name: str) -> str:
    return os.path.splitext(name)[1].strip(".0123456789")
