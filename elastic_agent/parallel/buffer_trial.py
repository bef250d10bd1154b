"""Finds out which buffers with `persistent=False` are trained by the forward pass, and which are only caches.

A trained buffer is combined over the workers like a persistent one. That would spoil a cache, which is filled once and
must not be rolled back. So when such a buffer first changes, the inner loop runs again: the same micro-batches change a
trained buffer again, and leave a cache as it is.
"""

from __future__ import annotations

from collections.abc import Iterable

import torch

from elastic_agent import torch_private
from elastic_agent.checkpoint.fingerprint import fingerprint, is_plain, sample

_SMALL = 4096


def saved_ids(modules: Iterable[torch.nn.Module]) -> set[int]:
    """Returns the ids of the modules' parameters and persistent buffers."""
    return {id(value) for module in modules for value in module.state_dict(keep_vars=True).values()}


def unsaved_buffers(modules: list[torch.nn.Module]) -> dict[str, tuple[torch.nn.Module, str]]:
    """Maps a path that is the same in every process to the module and name of each non-persistent buffer."""
    seen, found = saved_ids(modules), {}
    for number, module in enumerate(modules):
        for path, part in module.named_modules(prefix=str(number)):
            for name, buffer in part.named_buffers(recurse=False):
                if id(buffer) not in seen:
                    seen.add(id(buffer))
                    found[f"{path}.{name}"] = part, name
    return found


class BufferTrial:
    """Classifies the buffers. It decides from all-reduced flags and the job's state, so all ranks decide alike."""

    def __init__(self, slots: dict[str, tuple[torch.nn.Module, str]]) -> None:
        self._slots = slots
        self._open: list[str] = []
        self._suspects: list[str] = []  # The buffers that have changed once in this step.
        self._originals: dict[str, tuple[object, torch.Tensor]] = {}
        self._marks: dict[str, object] = {}

    def begin_step(self, judged: list[str]) -> None:
        """Keeps a copy of each buffer that is not in `judged`, and copies it again only if it has changed."""
        known, earlier = set(judged), self._originals
        self._open, self._suspects, self._originals = [path for path in self._slots if path not in known], [], {}
        self._marks = {path: self._mark(path) for path in self._open}
        for path, mark in self._marks.items():
            if path in earlier and earlier[path][0] == mark:
                self._originals[path] = earlier[path]
            elif mark is not None:
                self._originals[path] = mark, self._value(path).detach().to("cpu", copy=True)

    def begin_again(self) -> None:
        self._marks = {path: self._mark(path) for path in self._open}

    def changes(self) -> torch.Tensor:
        """Returns flags to all-reduce for each unclassified buffer: whether it changed, and whether its shape did."""
        flags = [[self._mark(path) != self._marks[path], not self._fits(path)] for path in self._open]
        return torch.tensor(flags, dtype=torch.float64, device="cpu").flatten()

    def is_over(self, changes: torch.Tensor, trained: list[str], caches: list[str]) -> bool:
        """Adds newly classified buffers to `trained` or `caches`. Returns False if the inner loop must run again."""
        earlier, self._suspects, again = self._suspects, [], False
        for path, (changed, resized) in zip(list(self._open), changes.view(-1, 2).tolist(), strict=True):
            if resized or (path in earlier and not changed):
                caches.append(path)
                self._open.remove(path)
            elif changed and path in earlier:
                setattr(*self._slots[path], self._value(path).detach().copy_(self._originals[path][1]))
                trained.append(path)
                self._open.remove(path)
                again = True
            elif changed:
                self._suspects.append(path)
        return not (again or self._suspects)

    def _value(self, path: str) -> torch.Tensor:
        value: torch.Tensor = getattr(*self._slots[path], None)  # type: ignore[assignment]
        return value

    def _fits(self, path: str) -> bool:
        return path in self._originals and getattr(self._value(path), "shape", None) == self._originals[path][1].shape

    def _mark(self, path: str) -> object:
        """Returns a value that changes with the buffer. A large buffer is only sampled until it has changed once."""
        value = self._value(path)
        if not (isinstance(value, torch.Tensor) and is_plain(value)):
            return None
        if path in self._suspects or value.numel() <= _SMALL or value.is_inference():
            return value.shape, fingerprint([value], ())
        return value.shape, value.data_ptr(), torch_private.write_count(value), fingerprint([sample(value)], ())
