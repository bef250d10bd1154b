"""Protects the files of a running job from the set-up of a worker that joins it later on the same node.

A script's set-up does not know its rank, so every process may open a log with "w" or clear the output folder. That is
harmless at the job's start. Later it would wipe out what another worker on the node has written since.
"""

from __future__ import annotations

import builtins
import contextlib
import io
import os
import shutil
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from elastic_agent.filesync import writes
from elastic_agent.filesync.scope import is_inside
from elastic_agent.integrations import patching
from elastic_agent.recovery import files


def guard(working_dir: str) -> None:
    (log := writes.Writes(writes.log_of(working_dir))).catch_up()
    if os.environ["WORLD_SIZE"] == "1" and log.training_since:  # Only a script that recovers in place starts alone.
        files.before_training.append(_Guard(working_dir, log.training_since).end)


@contextlib.contextmanager
def guarded(working_dir: str) -> Iterator[None]:
    """Surrounds a piece of set-up that a worker runs in mid-training, when any file may be in use."""
    active = _Guard(working_dir, training_since=0)
    try:
        yield
    finally:
        active.end()


class _Guard:
    def __init__(self, root: str, training_since: int) -> None:
        self._root, self._since, self._active = root, training_since, True
        self._diverted: list[tuple[weakref.ref[Any], str]] = []
        self._patches = contextlib.ExitStack()
        for module in (builtins, io):
            self._replace(module, "open", self._open)
        for module, name in ((os, "remove"), (os, "unlink"), (shutil, "rmtree"), (os, "mkdir")):
            self._replace(module, name, self._unless_in_use)
        self._replace(torch, "save", self._save)

    def _replace(self, module: object, name: str, hook: Callable[..., Any]) -> None:
        original = getattr(module, name)
        # Like the builtin that it replaces, a static method is not bound when a class holds it.
        hooked = staticmethod(lambda *a, **k: hook(original, *a, **k) if self._active else original(*a, **k))
        self._patches.enter_context(patching.changed(module, **{name: hooked}))

    def _is_in_use(self, path: object) -> bool:
        """Tells whether training has written the file, or a file in the folder."""
        if not isinstance(path, str | os.PathLike) or not is_inside(real := os.path.realpath(path), self._root):
            return False
        with contextlib.suppress(OSError):
            inside = Path(real).rglob("*") if os.path.isdir(real) else [Path(real)]
            return any(each.is_file() and each.stat().st_ctime_ns >= self._since for each in inside)
        return False

    def _open(self, original: Callable[..., Any], file: Any, mode: str = "r", *arguments: Any, **options: Any) -> Any:
        if not ("w" in mode and self._is_in_use(file)):
            return original(file, mode, *arguments, **options)
        handle = original(os.devnull, mode, *arguments, **options)
        self._diverted.append((weakref.ref(handle), os.path.realpath(file)))
        return handle

    def _unless_in_use(self, original: Callable[..., Any], path: Any, *arguments: Any, **options: Any) -> None:
        if options.get("dir_fd") is not None or not self._is_in_use(path):
            original(path, *arguments, **options)

    def _save(self, original: Callable[..., Any], obj: object, f: Any, *arguments: Any, **options: Any) -> None:
        if not self._is_in_use(f):
            original(obj, f, *arguments, **options)

    def end(self) -> None:
        """Removes the patches, and points each diverted handle that the script has kept at the end of its real file."""
        self._active = False
        self._patches.close()
        for reference, path in self._diverted:
            if (handle := reference()) and not handle.closed:
                handle.flush()
                os.dup2(real := os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666), handle.fileno(), False)
                os.close(real)
