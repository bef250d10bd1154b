"""Compares the files that the two runs saved, ignoring logs, times and the paths of the nodes."""

from __future__ import annotations

import contextlib
import json
import math
import re
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from elastic_agent.protocol.file_kinds import named_like_a_log
from elastic_agent.verify.comparison import Difference, Ignored
from elastic_agent.verify.records import noise

_STAMP = re.compile(r"\d{4}[-_]?\d\d[-_]?\d\d([-_T/ ]?\d\d[-_:]?\d\d([-_:]?\d\d)?)?(\.\d+)?\d*|\d\d[-:]\d\d[-:]\d\d")
_ABOUT_TIME = re.compile(
    r"time|date|second|elapsed|duration|took|speed|throughput|flos|per_s|(?<![a-z])(secs?|pid|host\w*)(?![a-z])", re.I
)
# Files and keys in which a framework describes the process that saved, or that process's place in its loop.
_BOOKKEEPING = re.compile(r"rng_state|random_states|(^|/)wandb/|^(loops|log_history|train_batch_size)(\.|$)|dirpath")
_PEFT_SETS = ("target_modules", "exclude_modules", "feedforward_modules")
_NUMBER = re.compile(r"(-?\d+\.?\d*(?:e[-+]?\d+)?)")
_PATH = re.compile(r"/\S*/")


def differences(calm: Path, disturbed: Path, ignored: Ignored, exact: bool = False) -> list[Difference]:
    """With `exact`, tensors may not differ by rounding. Other numbers may, since the script may have summed them."""
    wanted, found = _listed(calm, ignored), _listed(disturbed, ignored)
    result = []
    for name in sorted(wanted | found):
        if name not in wanted or name not in found:
            result.append(Difference(name, f"only the {'calm' if name in wanted else 'disturbed'} run has it"))
        elif wanted[name].read_bytes() != found[name].read_bytes():
            detail = next(_compare("", _load(wanted[name]), _load(found[name]), exact), None)
            result += [] if detail is None else [Difference(name, detail)]
    return result


def _listed(folder: Path, ignored: Ignored) -> dict[str, Path]:
    """Lists the files to compare by their names with dates masked. If several then share a name, the last counts."""
    paths = {path.relative_to(folder): path for path in sorted(folder.rglob("*")) if path.is_file()}
    return {
        _STAMP.sub("DATE", str(name)): path
        for name, path in paths.items()
        if not (named_like_a_log(str(name)) or _BOOKKEEPING.search(str(name)))
        if not any(ignored(str(part)) for part in (name, *name.parents))
    }


def _load(path: Path) -> Any:
    """Parses a file if that can be done without running code from it, and otherwise returns its bytes."""
    import numpy
    import safetensors.torch
    import torch

    with contextlib.suppress(Exception):
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        if path.suffix == ".npy":
            return torch.from_numpy(numpy.load(path))
        if not zipfile.is_zipfile(path):
            text = path.read_text()
            if path.name == "adapter_config.json":  # PEFT writes its sets of module names as lists, in any order.
                config = json.loads(text)
                return config | {key: sorted(config[key]) for key in _PEFT_SETS if isinstance(config.get(key), list)}
            return json.loads(text) if path.suffix == ".json" else _lines(text)
        with contextlib.suppress(Exception):
            return torch.load(path, map_location="cpu", weights_only=True)
        with zipfile.ZipFile(path) as archive:  # Leave out the pickle, so that only the tensors' data is compared.
            names = [name for name in archive.namelist() if not name.endswith(("data.pkl", "serialization_id"))]
            return {name.partition("/")[2] or name: archive.read(name) for name in names}
    return path.read_bytes()


def _lines(text: str) -> dict[str, list[Any]]:
    lines = (_PATH.sub("", _STAMP.sub("", line)) for line in text.splitlines() if not _ABOUT_TIME.search(line))
    return {
        f"line {number}": [float(part) if at % 2 else part for at, part in enumerate(_NUMBER.split(line))]
        for number, line in enumerate(lines, 1)
    }


def _compare(name: str, calm: Any, found: Any, exact: bool) -> Iterator[str]:
    """Yields what differs by more than rounding."""
    import torch

    if _BOOKKEEPING.search(name):
        return
    if isinstance(calm, list | tuple) and isinstance(found, list | tuple):
        calm, found = dict(enumerate(calm)), dict(enumerate(found))
    if isinstance(calm, Mapping) and isinstance(found, Mapping):
        ours, theirs = ({_plain(key): value for key, value in each.items()} for each in (calm, found))
        for key in ours | theirs:
            part = name if name.startswith("line ") else f"{name}.{key}".lstrip(".")
            if key not in ours or key not in theirs:
                yield f"only one has {part}"
            elif isinstance(ours[key], torch.Tensor) or not _ABOUT_TIME.search(str(key)):
                yield from _compare(part, ours[key], theirs[key], exact)
    elif isinstance(calm, torch.Tensor) and isinstance(found, torch.Tensor):
        slack = noise(torch.finfo(calm.dtype).eps) ** 2 if calm.is_floating_point() and not exact else 0
        size = float(calm.double().nan_to_num(0, 0, 0).abs().max()) if calm.numel() else 0
        if calm.shape != found.shape or not torch.allclose(calm.double(), found.double(), 0, slack * size, True):
            yield f"{name} differs".strip()
    elif isinstance(calm, float) and isinstance(found, float):
        if not (math.isclose(calm, found, rel_tol=1e-4) or repr(calm) == repr(found)):
            yield f"{name}: {calm:.6g} against {found:.6g}".lstrip(": ")
    elif _plain(calm) != _plain(found):
        yield f"{name}: {calm} against {found}".lstrip(": ") if isinstance(calm, int) else f"{name} differs".strip()


def _plain(value: Any) -> Any:
    return _PATH.sub("", _STAMP.sub("", value)) if isinstance(value, str) else value
