"""Finds out, in a job's first step, which buffers with `persistent=False` the forward pass trains.

Those are combined over the workers like persistent ones. That would spoil a cache, which is filled once and must not
be set back. So if one changes, the inner loop runs again: the same micro-batches leave a cache as it is.
"""

from __future__ import annotations

import torch

from elastic_agent.training.fingerprint import fingerprint, is_plain


def unsaved_buffers(modules: list[torch.nn.Module]) -> dict[str, tuple[torch.nn.Module, str]]:
    """Each one's module and its name there, by a path that is the same in every process."""
    seen = {id(value) for module in modules for value in module.state_dict(keep_vars=True).values()}
    found = {}
    for number, module in enumerate(modules):
        for path, part in module.named_modules(prefix=str(number)):
            for name, buffer in part.named_buffers(recurse=False):
                if id(buffer) not in seen:
                    seen.add(id(buffer))
                    found[f"{path}.{name}"] = part, name
    return found


class BufferTrial:
    def __init__(self, slots: dict[str, tuple[torch.nn.Module, str]]) -> None:
        self._slots, self._again = slots, False
        values = {path: self._value(path) for path in slots}
        self._originals = {
            path: value.detach().to("cpu", copy=True)
            for path, value in values.items()
            if value is not None and is_plain(value)
        }
        self._marks: dict[str, int | None] = {}
        self.trained: list[str] = []

    def begin(self) -> None:
        self._marks = {path: self._mark(path) for path in self._originals}

    def changes(self) -> torch.Tensor:
        """To be summed over the ranks: for each buffer, whether it changed, and whether its shape did."""
        marks = {path: self._mark(path) for path in self._originals}
        flags = [[mark != self._marks[path], mark is None] for path, mark in marks.items()]
        return torch.tensor(flags, dtype=torch.float64, device="cpu").flatten()

    def is_over(self, changes: torch.Tensor) -> bool:
        """False if the inner loop must run again."""
        rows = zip(self._originals.items(), changes.view(-1, 2).tolist(), strict=True)
        self._originals = {path: original for (path, original), (changed, resized) in rows if changed and not resized}
        if not self._originals:
            return True
        if self._again:
            for path, original in self._originals.items():
                setattr(*self._slots[path], self._value(path).detach().copy_(original))
            self.trained, self._originals = list(self._originals), {}
        self._again = True
        return False

    def _value(self, path: str) -> torch.Tensor:
        value: torch.Tensor = getattr(*self._slots[path])
        return value

    def _mark(self, path: str) -> int | None:
        value = self._value(path)
        return fingerprint([value], ()) if getattr(value, "shape", None) == self._originals[path].shape else None
