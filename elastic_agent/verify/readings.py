"""Turns values into readings: small summaries that can be compared without torch."""

from __future__ import annotations

import hashlib
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy
import torch

from elastic_agent.checkpoint import tree
from elastic_agent.verify.records import Reading

_SAMPLES, _DIGESTED = 64, 4096
_PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.dtype)
_LONGEST_SHOWN = 40


def read_tracked(objects: Mapping[str, Any]) -> dict[str, Reading]:
    """Reads every value in the objects' state dicts. If any is sharded, all ranks must call this together."""
    states = {name: value.state_dict() for name, value in objects.items()}
    return {name: read(whole(value)) for root, state in states.items() for name, value in _leaves(root, state)}


def whole(value: Any) -> Any:
    return value.detach().full_tensor() if tree.is_sharded(value) else value


def read(value: Any) -> Reading:
    """Returns a reading whose digest covers every bit of the value."""
    if isinstance(value, numpy.ndarray | numpy.generic):
        value = torch.from_numpy(numpy.array(value))
    if not isinstance(value, torch.Tensor):
        return _read_plain(value)
    flat = value.detach().reshape(-1)
    shown = repr(flat.item()) if flat.numel() == 1 else ""
    if not flat.is_floating_point():
        return Reading(digest=_digest(flat), shown=shown)
    samples = tuple(_spread(flat, _SAMPLES).tolist())
    return Reading(digest=_digest(flat), shown=shown, samples=samples, epsilon=torch.finfo(flat.dtype).eps)


def read_sample(value: Any) -> Reading:
    """Returns a reading of only a sample of the value or container, since an untracked value may be a whole dataset."""
    digests = (f"{name}={_digest_sample(leaf)}" for name, leaf in _leaves("", value))
    return Reading(digest=_hash(" ".join(digests).encode(errors="replace")))


def _digest_sample(value: Any) -> str:
    if isinstance(value, numpy.ndarray) and value.dtype.kind in "biufc":
        return _hash(value.flat[:: max(1, value.size // _DIGESTED)].tobytes())
    if isinstance(value, torch.Tensor):
        return _digest(_spread(tree.local_part(value).detach(), _DIGESTED))
    # Any other object's repr might hold its address.
    return repr(value) if isinstance(value, (*_PLAIN, list, numpy.generic)) else type(value).__name__


def _read_plain(value: Any) -> Reading:
    text = repr(value)
    shown = text if len(text) <= _LONGEST_SHOWN else ""
    if isinstance(value, float):  # Most come from float32 tensors.
        return Reading(digest=text, shown=shown, samples=(value,), epsilon=torch.finfo(torch.float32).eps)
    return Reading(digest=_hash(text.encode(errors="replace")), shown=shown)


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        for key in value:
            yield from _leaves(f"{name}.{key}", value[key])
    elif isinstance(value, set | frozenset):
        yield name, sorted(map(repr, value))
    elif not isinstance(value, list | tuple | deque):
        yield name, value
    elif all(type(item) is int for item in value):
        yield name, list(value)
    else:
        for index, item in enumerate(value):
            yield from _leaves(f"{name}.{index}", item)


def _spread(tensor: torch.Tensor, count: int) -> torch.Tensor:
    """Picks `count` evenly spaced elements, without copying the rest of the tensor."""
    if tensor.numel() <= count:
        return tensor.reshape(-1)
    places = torch.arange(count, device=tensor.device) * (tensor.numel() - 1) // (count - 1)
    return tensor[torch.unravel_index(places, tensor.shape)]


def _digest(flat: torch.Tensor) -> str:
    host = torch.empty(flat.shape, dtype=flat.dtype, device="cpu").copy_(flat)
    return _hash(host.view(torch.uint8).numpy().data)


def _hash(data: bytes | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
