"""Watches what the script opens, renames and saves, and records that in the node's log of writes."""

from __future__ import annotations

import ast
import contextlib
import errno
import functools
import inspect
import io
import os
import shutil
import sys
import threading
import time
from collections.abc import Callable
from traceback import walk_tb
from typing import Any

import torch

from elastic_agent.filesync import writes
from elastic_agent.filesync.scope import in_a_cache, is_inside
from elastic_agent.integrations.patching import Call, Framework
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.file_kinds import named_like_a_log, named_like_a_save
from elastic_agent.protocol.spec import ScriptSetup
from elastic_agent.recovery import agent_client, files

_MOVES = ("os.rename", "os.link")
_NEARLY_FULL = 2**20
# A path that is opened again within this many seconds is not noted again.
_REPEAT_AFTER = 1.0
# Writes to files directly in these folders are not the script's. `verify` keeps its records there.
unwatched_folders: set[str] = set()

# With a job's packages, the worker's Python lies on top of the node's.
_PYTHONS = (sys.prefix, *(folder for folder in sys.path if folder.endswith("-packages")))


class FileHooks:
    def __init__(self, setup: ScriptSetup, send: Callable[[m.Message], None]) -> None:
        self._root, self._send, self._pid = setup.working_dir, send, os.getpid()
        self._not_the_scripts = (os.path.dirname(self._root), os.path.realpath(setup.run.storage), "/dev", "/proc")
        self._synced = [os.path.realpath(os.path.expanduser(path)) for path in setup.run.spec.sync_paths]
        self._noted: dict[str, float] = {}
        self._models: set[str] = set()
        self._created: set[str] = set()  # Paths outside the working folder that this process has created.
        self._logs = LogSizes() if os.environ.get("RANK") == "0" else None
        self._busy = threading.local()
        self.has_read_a_checkpoint = False
        files.record_in(self._root, send)
        _at_next_backward(files.begin_training)
        sys.addaudithook(self._audit)
        Framework("torch", "").install(
            {
                ".nn:Module.load_state_dict": self._load,
                ":save": self._save,
                ".jit:save": self._save,
                "safetensors.torch:save_file": self._save,
            }
        )
        os.mkdir = _excusing_restored_folders(os.mkdir, self._root)

    def note_exception(self, error: BaseException) -> None:
        """Records the files that the exception has closed or left open as torn, since each may be half written."""
        opened = [path for _, path, appends in writes.descriptors(self._pid) if not appends]
        for path in [*opened, *_closed_by(error)]:
            files.record("torn", os.path.realpath(path))

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if (event != "open" and event not in _MOVES) or getattr(self._busy, "now", False):
            return
        self._busy.now = True
        try:
            if event in _MOVES:
                source, target = map(_real_path, arguments[:2])
                # What was there before the job must never count as the job's own, under whatever name.
                theirs = event == "os.rename" and source not in self._created and not is_inside(source, self._root)
                self._note_write(target, appends=False, is_model=source in self._models, may_create=not theirs)
            elif isinstance(arguments[0], int):
                return
            elif arguments[2] & (os.O_WRONLY | os.O_RDWR):
                self._note_write(_real_path(arguments[0]), appends=bool(arguments[2] & os.O_APPEND))
            elif not self.has_read_a_checkpoint and not (name := os.fsdecode(arguments[0])).startswith(_PYTHONS):
                name = name.removeprefix(self._root)
                in_a_checkpoint = name.endswith(".json") and named_like_a_save(os.path.dirname(name))
                self.has_read_a_checkpoint = in_a_checkpoint or (named_like_a_save(name) and not in_a_cache(name))
        except (OSError, TypeError, ValueError):  # The script's own call is about to raise the same error.
            return
        finally:
            self._busy.now = False

    def _note_write(self, path: str, appends: bool, is_model: bool = False, may_create: bool = True) -> None:
        if os.path.dirname(path) in unwatched_folders:
            return
        inside = is_inside(path, self._root)
        if in_a_cache(path) or (not inside and any(is_inside(path, other) for other in self._not_the_scripts)):
            return
        if self._logs and not agent_client.current:
            self._logs.note_write(path, appends, is_model or named_like_a_save(path.removeprefix(self._root)), inside)
        files.note_opened(path)
        last = self._noted.get(path)
        if last is not None and time.monotonic() - last < _REPEAT_AFTER and not is_model:
            return
        self._noted[path], exists = time.monotonic(), os.path.lexists(path) or not may_create
        if not (exists or inside):
            self._created.add(path)
        files.record("changes" if exists else "creates", path)
        if is_model:
            self._models.add(path)
            files.record("model", path)
        stored = is_model or named_like_a_save(path) or any(is_inside(path, folder) for folder in self._synced)
        if stored and not inside and last is None and os.getpid() == self._pid:
            # The driver must know, since the disk may outlive this node. A thread sends, because this may be a
            # signal handler that has interrupted another send.
            telling = threading.Thread(target=self._send, args=(m.Writing(path=path, creates=not exists),), daemon=True)
            telling.start()
            telling.join(1)

    def _load(self, load: Call, /, *arguments: Any, **options: Any) -> object:
        self.has_read_a_checkpoint = True
        return load(*arguments, **options)

    def _save(self, save: Call, /, *arguments: Any, **options: Any) -> None:
        """Wraps the functions that save tensors. They open their files in native code, which no audit hook sees."""
        target = arguments[1] if len(arguments) > 1 else options.get("f", options.get("filename"))
        name = target if isinstance(target, str | os.PathLike) else getattr(target, "name", None)
        path = _real_path(name) if isinstance(name, str | os.PathLike) else None
        if path and in_a_cache(path) and files.is_training() and arguments and _holds_weights(arguments[0]):
            files.record("keeps", path)  # Unlike the rest of a cache, a trained model cannot be made again.
        if path:
            self._note_write(path, appends=False, is_model=True)
        elif self._logs and not agent_client.current:
            self._logs.note_checkpoint()
        try:
            save(*arguments, **options)
        except BaseException as error:
            if path and os.path.isdir(folder := os.path.dirname(path)):
                files.record("torn", path)
                if isinstance(error, Exception) and shutil.disk_usage(folder).free < _NEARLY_FULL:
                    raise OSError(errno.ENOSPC, "This worker's disk is full", path) from error
            raise


class LogSizes:
    """Notes how long rank 0's logs are when training goes on after a checkpoint, which is at the next backward pass.

    A script that resumes from that checkpoint writes the later rows again, so a restore cuts them off.
    """

    def __init__(self) -> None:
        self._paths: set[str] = set()
        self._saves_tensors = False
        self._saving = False
        self.note_checkpoint(certain=False)

    def note_write(self, path: str, appends: bool, is_checkpoint: bool, inside: bool) -> None:
        if not (appends or named_like_a_log(path)):
            # Until a script is seen to save tensors, any of its files may be what it resumes from.
            if is_checkpoint or (inside and not self._saves_tensors):
                self.note_checkpoint(certain=is_checkpoint)
        elif "tfevents" not in path and (path not in self._paths or not appends):
            # A log that is rewritten does not begin with its old rows, so it has no size to go back to.
            size = _size(path) if appends or not os.path.exists(path) else None
            self._paths.add(path)
            files.record("size", path, None if self._saving else size)

    def note_checkpoint(self, certain: bool = True) -> None:
        self._saves_tensors |= certain
        if not self._saving:
            self._saving = True
            files.record("saves")
            _at_next_backward(self._note_sizes)

    def _note_sizes(self) -> None:
        self._saving = False
        if self._paths:
            files.flush()
        for path in list(self._paths):
            files.record("size", path, _size(path))


def _at_next_backward(action: Callable[[], None]) -> None:
    """Calls `action` once, before the next backward pass. The wrapper then removes itself, so steps pay nothing."""
    backward, waiting = torch.autograd.backward, [action]

    @functools.wraps(backward)
    def hooked(*arguments: Any, **options: Any) -> None:
        if waiting and not torch.compiler.is_compiling():
            if torch.autograd.backward is hooked:
                torch.autograd.backward = backward
            waiting.pop()()
        backward(*arguments, **options)

    torch.autograd.backward = hooked


def _excusing_restored_folders(mkdir: Callable[..., None], root: str) -> Any:
    """A script that makes its output folder without `exist_ok` must not fail because a restore has made it."""
    launched = writes.launch_stamp_of(root).stat().st_mtime_ns
    excused: set[str] = set()

    @functools.wraps(mkdir)
    def hooked(path: Any, *arguments: Any, **options: Any) -> None:
        try:
            mkdir(path, *arguments, **options)
        except FileExistsError:
            folder = _real_path(path)
            restored = is_inside(folder, root) and os.path.isdir(folder) and os.stat(folder).st_mtime_ns < launched
            if not restored or folder in excused or folder[-1].isdigit():  # Scripts try for a free number.
                raise
            excused.add(folder)

    os.supports_dir_fd.add(hooked)
    return hooked


def _closed_by(error: BaseException) -> list[str]:
    """Returns the files that were written in the `with` blocks that the exception came out of."""
    paths = []
    for frame, line in walk_tb(error.__traceback__):
        handles = {
            name: value
            for name, value in frame.f_locals.items()
            if issubclass(type(value), io.IOBase) and isinstance(getattr(value, "name", None), str)
        }
        if handles:
            with contextlib.suppress(OSError, SyntaxError, TypeError):
                for node in ast.walk(ast.parse("".join(inspect.findsource(frame)[0]))):
                    if isinstance(node, ast.With) and node.body[0].lineno <= line <= (node.end_lineno or 0):
                        named = [handles.get(getattr(item.optional_vars, "id", "")) for item in node.items]
                        paths += [
                            each.name for each in named if each and {"w", "x", "+"} & {*getattr(each, "mode", "")}
                        ]
    return paths


def _holds_weights(value: object, depth: int = 2) -> bool:
    if isinstance(value, torch.nn.Module) or not (depth and isinstance(value, dict)):
        return isinstance(value, torch.nn.Module)
    return any(str(key).endswith("weight") or _holds_weights(each, depth - 1) for key, each in value.items())


def _real_path(path: Any) -> str:
    folder, name = os.path.split(os.path.abspath(os.fsdecode(path)))
    return os.path.join(os.path.realpath(folder), name)


def _size(path: str) -> int:
    try:
        return os.path.getsize(path)
    except OSError:
        return 0
