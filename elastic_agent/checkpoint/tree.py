"""Splits a state into its tensors and a JSON tree, and joins them again.

The tree is JSON rather than a pickle, so that loading it runs no code. Each container is encoded as a list that starts
with a type tag, which preserves integer keys, tuples and the like.
"""

from __future__ import annotations

import json
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from elastic_agent.protocol.errors import UsageError
from elastic_agent.protocol.manifest import Layout, Role, TensorEntry

_SEQUENCES: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset, torch.Size)}
_MAPPINGS: dict[str, Any] = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}
_FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (int, float, str, list, set, dict)}
_DEEPEST = 100


class FlatState(NamedTuple):
    layout: Layout
    tensors: list[torch.Tensor]


def split(state: Any, role: Callable[[str, torch.Tensor], Role] = lambda *_: "trained") -> FlatState:
    """Separates a state's structure from its tensors. The returned tensors share their memory with the state."""
    splitter = _Splitter()
    tree = json.dumps(splitter.encode(state, ()), separators=(",", ":"))
    entries = tuple(
        TensorEntry(
            name=name,
            dtype=_dtype_name(tensor.dtype),
            shape=tuple(tensor.shape),
            on_gpu=tensor.is_cuda,
            sharded=is_sharded(tensor),
            role=role(name, tensor),
        )
        for name, tensor in splitter.tensors.items()
    )
    return FlatState(Layout(tree=tree, tensors=entries), list(splitter.tensors.values()))


def join(layout: Layout, tensors: Sequence[torch.Tensor]) -> Any:
    return _decode(json.loads(layout.tree), tensors)


def allocate(layout: Layout) -> list[torch.Tensor]:
    return [empty(entry, entry.shape) for entry in layout.tensors]


def empty(entry: TensorEntry, shape: Sequence[int]) -> torch.Tensor:
    """Returns an uninitialized CPU tensor of the entry's dtype."""
    return torch.empty(shape, dtype=dtype_named(entry.dtype), device="cpu")


def is_numpy(value: object, kinds: tuple[str, ...] = ("ndarray", "generic")) -> bool:
    """Whether `value` is a NumPy array or scalar. NumPy is optional, so this does not import it."""
    numpy = sys.modules.get("numpy")
    return bool(numpy and isinstance(value, tuple(getattr(numpy, kind) for kind in kinds)))


def is_sharded(value: object) -> bool:
    """Whether `value` is a DTensor that is sharded by rows, as FSDP's parameters are."""
    module = sys.modules.get("torch.distributed.tensor")  # Importing it here would take a second.
    return bool(module and isinstance(value, module.DTensor) and tuple(value.placements) == (module.Shard(0),))


def local_part(tensor: Any) -> torch.Tensor:
    """Returns this rank's rows of a sharded tensor, or any other tensor as it is."""
    local: torch.Tensor = tensor.detach().to_local() if is_sharded(tensor) else tensor
    return local


def dtype_named(name: str) -> torch.dtype:
    if not isinstance(dtype := getattr(torch, name), torch.dtype):
        raise ValueError(f"{name} is not a dtype")
    return dtype


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class _Splitter:
    def __init__(self) -> None:
        self.tensors: dict[str, torch.Tensor] = {}

    def encode(self, value: Any, path: tuple[Any, ...]) -> Any:
        if len(path) > _DEEPEST:
            raise UsageError(f"The tracked state {_name(path[:5])}... contains itself, so it cannot be saved.")
        kind = type(value)
        if value is None or kind in (bool, int, float, str):
            return value
        if (kind in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided) or is_sharded(value):
            return ["tensor", self._add(value.detach(), path)]
        if kind in _SEQUENCES.values():
            return [kind.__name__, self._items(value, path)]
        if kind in _MAPPINGS.values():
            # A module's state dict carries its version numbers as an attribute.
            return [
                kind.__name__,
                self._pairs(value, path),
                self.encode(getattr(value, "_metadata", None), path),
            ]
        if kind is defaultdict and value.default_factory in _FACTORIES.values():
            return ["defaultdict", self._pairs(value, path), value.default_factory.__name__]
        if kind is deque:
            return ["deque", self._items(value, path), value.maxlen]
        if kind is bytes:
            return ["bytes", value.hex()]
        if kind is complex:
            return ["complex", value.real, value.imag]
        if kind is torch.dtype:
            return ["dtype", _dtype_name(value)]
        if torch.nn.parameter.is_lazy(value):
            raise UsageError(
                f"{_name(path)} belongs to a lazy layer, and has no shape yet. Run one forward pass in the set-up, "
                "as in `model(example_batch)`, or give the layer its size."
            )
        numpy = sys.modules.get("numpy")
        if numpy and (kind is numpy.ndarray or isinstance(value, numpy.generic)) and value.dtype.kind in "biufc":
            tensor = torch.from_numpy(numpy.array(value, order="C"))
            return ["ndarray" if kind is numpy.ndarray else "scalar", self._add(tensor, path)]
        raise UsageError(
            f"The tracked state {_name(path)} is a {kind.__qualname__}, which cannot be saved. Have state_dict() "
            "return dense tensors, NumPy arrays, numbers, strings, bytes and plain containers of them."
        )

    def _items(self, values: Any, path: tuple[Any, ...]) -> list[Any]:
        return [self.encode(value, (*path, index)) for index, value in enumerate(values)]

    def _pairs(self, mapping: Any, path: tuple[Any, ...]) -> list[Any]:
        return [[self.encode(key, path), self.encode(value, (*path, key))] for key, value in mapping.items()]

    def _add(self, tensor: torch.Tensor, path: tuple[Any, ...]) -> int:
        name = _name(path)
        while name in self.tensors:  # The keys 1 and "1" spell the same name.
            name += "'"
        self.tensors[name] = tensor
        return len(self.tensors) - 1


def _name(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path))


def _decode(node: Any, tensors: Sequence[torch.Tensor]) -> Any:
    def pairs(encoded: list[Any]) -> dict[Any, Any]:
        return {_decode(key, tensors): _decode(value, tensors) for key, value in encoded}

    if not isinstance(node, list):
        return node
    match node:
        case ["tensor", index]:
            return tensors[index]
        case ["ndarray", index]:
            return tensors[index].numpy()
        case ["scalar", index]:
            return tensors[index].numpy()[()]
        case ["bytes", text]:
            return bytes.fromhex(text)
        case ["complex", real, imaginary]:
            return complex(real, imaginary)
        case ["dtype", name]:
            return dtype_named(name)
        case ["deque", items, longest]:
            return deque((_decode(item, tensors) for item in items), longest)
        case ["defaultdict", items, factory]:
            return defaultdict(_FACTORIES[factory], pairs(items))
        case [tag, items]:
            return _SEQUENCES[tag]([_decode(item, tensors) for item in items])
        case [tag, items, metadata]:
            mapping = _MAPPINGS[tag](pairs(items))
            if metadata is not None:
                mapping._metadata = _decode(metadata, tensors)
            return mapping
    raise ValueError(f"unknown node {node[:1]}")
