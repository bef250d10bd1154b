"""`elastic-train export`: a checkpoint's weights as one file, or its adapter as a folder for PEFT."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from elastic_agent.checkpoint import catalog, extract, keeping
from elastic_agent.cli.render.display import complain
from elastic_agent.client.paths import output_file
from elastic_agent.filesync import catalog as versions
from elastic_agent.jobstore import runs
from elastic_agent.protocol.errors import DamagedCheckpoint, ElasticError
from elastic_agent.protocol.manifest import CheckpointId, PeftAdapter
from elastic_agent.protocol.spec import StepChoice
from elastic_agent.storage import Storage, job_storage

_SAFETENSORS = ".safetensors"
_SUFFIXES = (_SAFETENSORS, ".pt", ".pth")
_PEFT_WEIGHTS, _PEFT_CONFIG = "adapter_model.safetensors", "adapter_config.json"


def export(
    name: str,
    location: str,
    output: Path | None,
    step: StepChoice | None,
    objects: list[str],
    force: bool,
    adapter: bool = False,
) -> str:
    """Returns a sentence that says what was written."""

    def read(storage: Storage, checkpoint: CheckpointId) -> tuple[str, Path, Any, PeftAdapter | None]:
        manifest = catalog.read_manifest(storage, checkpoint)
        outline = extract.outline(manifest.layout)
        paths = list(dict.fromkeys(objects)) or [_the_model(outline)]
        peft = extract.peft_adapter(manifest.layout, paths) if adapter and not names_file else None
        target = output or Path(f"{name}{'-adapter' * adapter}{'' if peft else _SAFETENSORS}")
        what = f"{'the adapter of ' * adapter}{' and '.join(paths)} at step {checkpoint.step}"
        paths = [peft.module] if peft else paths
        chosen = {path: extract.select(outline, path) for path in paths}
        base = extract.base_of(manifest, paths) if adapter else set()
        if adapter and not (base or extract.peft_adapter(manifest.layout, paths)):
            raise ElasticError(
                f"The checkpoint at step {checkpoint.step} marks no parameter of {' or '.join(paths)} as frozen, "
                "so there is no base to leave out. Export it without --adapter."
            )
        for file in (target / _PEFT_WEIGHTS, target / _PEFT_CONFIG) if peft else (target,):
            _check_target(file, force, (".json", _SAFETENSORS) if peft else _SUFFIXES)
        if peft or target.suffix.lower() == _SAFETENSORS:
            _check_flat(chosen)
        if step == "best" and (best := manifest.marks.best):
            what += f", where {best.metric} was {best.value:.5g},"
        try:
            return what, target, extract.read(storage, manifest, paths, base), peft
        except DamagedCheckpoint as error:
            if catalog.key_of(checkpoint, catalog.MANIFEST) in catalog.attempts(storage).get(checkpoint, ()):
                raise
            raise ElasticError(
                f"Job {name} replaced the checkpoint at step {checkpoint.step} with newer ones while it was read. "
                "Export again, if need be on a machine that is nearer the storage or once the job has ended."
            ) from error

    names_file = bool(output and output.suffix.lower() in _SUFFIXES)
    if names_file or not adapter:
        _check_target(output or Path(name + _SAFETENSORS), force)
    storage = job_storage(location, name)
    if not catalog.committed(storage):
        raise ElasticError(_why_none(name, location, storage))
    if step is None:
        found = catalog.read_newest(storage, read, complain)
    else:
        checkpoint = keeping.choose(storage, name, step)
        try:
            found = read(storage, checkpoint)
        except DamagedCheckpoint as error:
            raise ElasticError(
                f"The checkpoint at step {checkpoint.step} is damaged: {error}. Choose another --step."
            ) from error
    assert found
    what, target, state, peft = found
    if peft:
        _write(extract.as_peft_saves(state, peft), target / _PEFT_WEIGHTS, force)
        _write(peft.config, target / _PEFT_CONFIG, force)
    else:
        _write(state, target, force)
    return f"Wrote {what} to {target}."


def _why_none(name: str, location: str, storage: Storage) -> str:
    if any(version.has_save for version in versions.read(storage)[0]):
        return (
            f"Job {name} saves in its script's own format or a framework's, so there is nothing "
            f"to export. Fetch that save with `elastic-train download {name} --checkpoint`."
        )
    if runs.read_status(storage):
        return f"Job {name} has no checkpoint yet. A script gets them by calling job.track()."
    return f"This machine finds no job named {name} in {location}. Give the --storage that it was submitted with."


def _the_model(outline: dict[str, Any]) -> str:
    modules = [name for name, state in outline.items() if extract.is_module(state)]
    if len(modules) == 1:
        return modules[0]
    if "model" not in outline:
        raise ElasticError(f"It is not clear which is the model. Give --object one or more of: {', '.join(outline)}.")
    if others := [name for name in modules if name != "model"]:
        complain(f"The job also tracks {' and '.join(others)}, which --object can choose.")
    return "model"


def _check_flat(chosen: dict[str, Any]) -> None:
    for path, state in chosen.items():
        flat = isinstance(state, Mapping) and all(
            isinstance(key, str) and isinstance(value, torch.Tensor) for key, value in state.items()
        )
        if not flat or (len(chosen) > 1 and not extract.is_module(state)):
            raise ElasticError(f"{path} holds more than a module's tensors, so it needs a .pt file: give -o FILE.pt.")


def _check_target(target: Path, force: bool, suffixes: tuple[str, ...] = _SUFFIXES) -> None:
    output_file(target, suffixes, "a .safetensors or .pt")
    if os.path.lexists(target) and not force:
        raise ElasticError(f"{target} exists already. Give another --output, or --force to replace it.")


def _write(state: Any, target: Path, force: bool) -> None:
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".export-", dir=target.parent) as scratch:
            (partial := Path(scratch, "state")).touch()
            mode = partial.stat().st_mode
            if target.suffix.lower() == _SAFETENSORS:
                save_file(state, partial, metadata={"format": "pt"})  # transformers requires this metadata.
                partial.chmod(mode)  # The library's own file ignores the umask.
            elif target.name == _PEFT_CONFIG:
                partial.write_text(state, encoding="utf-8")
            else:
                torch.save(state, partial)
            with partial.open("rb") as file:
                os.fsync(file.fileno())
            _check_target(target, force, (target.suffix.lower(),))  # Again, since the reading may have taken minutes.
            partial.replace(target)
    except (OSError, RuntimeError) as error:  # torch.save reports a full disk as a RuntimeError.
        cause = str(error).partition("\n")[0]
        raise ElasticError(f"Cannot write {target} ({cause}). Check its folder, and that its disk has room.") from error
    except (SafetensorError, KeyError) as error:  # safetensors raises KeyError for an unknown dtype.
        raise ElasticError(f"Cannot write {target} ({error}). Check that its disk has room, or try .pt.") from error
