"""Copies, compares and merges the nested plain values that optimizers and schedulers keep their settings in."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch

from elastic_agent.checkpoint.tree import is_numpy

Path = tuple[Any, ...]


def copied(value: Any) -> Any:
    """Copies containers and tensors. Other objects are shared, since a scheduler may refer to a whole trainer."""
    return _mapped(value, lambda leaf: leaf.clone() if isinstance(leaf, torch.Tensor) else leaf)


def plain(value: Any) -> Any:
    """Returns a copy that can be stored and compared. Objects that are not plain data become a placeholder."""

    def convert(leaf: Any) -> Any:
        if _is_array(leaf):
            return leaf.tolist()
        return leaf if leaf is None or type(leaf) in (bool, int, float, str) else "<object>"

    return _mapped(value, convert)


def differences(old: Any, new: Any, path: Path = ()) -> Iterator[tuple[Path, Any, Any]]:
    """Yields each differing path with both values. Keys on only one side are skipped, as they vary between torches."""
    if (keys := _common_keys(old, new)) is not None:
        for key in keys:
            yield from differences(old[key], new[key], (*path, key))
    elif not _same(old, new):
        yield path, old, new


def merged(base: Any, old: Any, new: Any) -> Any:
    """Returns `base` with `new`'s values wherever those differ from `old`'s."""
    if _same(old, new):
        return base
    if _is_array(base):
        return base.new_tensor(new) if isinstance(base, torch.Tensor) else sys.modules["numpy"].array(new)[()]
    if (keys := _common_keys(old, new)) is None or not isinstance(base, dict | list | tuple):
        return base if new == "<object>" else new
    if isinstance(base, dict):
        return base | {key: merged(base[key], old[key], new[key]) for key in keys if key in base}
    return type(base)(merged(item, old[at], new[at]) if at in keys else item for at, item in enumerate(base))


def with_value(tree: Any, path: Path, value: Any) -> Any:
    if not path:
        return value
    changed = with_value(tree[path[0]], path[1:], value)
    if isinstance(tree, dict):
        return tree | {path[0]: changed}
    return type(tree)(changed if at == path[0] else item for at, item in enumerate(tree))


def _same(old: Any, new: Any) -> bool:
    return bool(old == new or repr(old) == repr(new))  # NaN does not equal itself.


def _common_keys(old: Any, new: Any) -> list[Any] | range | None:
    """Returns the keys or indices to compare one by one, or None for values that are compared whole, like a Counter."""
    if type(old) is dict and type(new) is dict:
        return [key for key in new if key in old]
    if isinstance(old, list | tuple) and isinstance(new, list | tuple) and len(old) == len(new):
        return range(len(new))
    return None


def _is_array(value: Any) -> bool:
    return isinstance(value, torch.Tensor) or is_numpy(value)


def _mapped(value: Any, convert: Callable[[Any], Any]) -> Any:
    if type(value) in (dict, Counter):
        return type(value)({convert(key): _mapped(item, convert) for key, item in value.items()})
    if type(value) in (list, tuple):
        return type(value)(_mapped(item, convert) for item in value)
    return convert(value)
