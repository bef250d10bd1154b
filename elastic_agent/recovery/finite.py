"""Finds NaN and infinity in a model, so that a diverged model never replaces a good checkpoint."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch

from elastic_agent import torch_private
from elastic_agent.checkpoint import catalog, tree
from elastic_agent.checkpoint.fingerprint import is_plain
from elastic_agent.protocol.errors import ElasticError, StorageError
from elastic_agent.protocol.spec import Run
from elastic_agent.storage import run_storage

_GOING_BACK = (
    " `elastic-train checkpoints` lists earlier ones: --step N goes back to one, --skip-data FROM:TO leaves bad "
    "batches out, and --from JOB@STEP begins a new job there."
)
_MODELS = (torch.nn.Module, torch.optim.Optimizer)


class _Watched(NamedTuple):
    name: str
    tensor: torch.Tensor
    may_be_infinite: bool = False


class FiniteCheck:
    """Checks the modules and optimizers among `objects`. Create it before any training and before loading a state.

    Whatever the set-up put into a tensor, such as -inf in a mask, stays allowed in that tensor. Gradients and losses
    are not read, so a step that a GradScaler skips is fine.
    """

    def __init__(self, objects: Mapping[str, object]) -> None:
        self._objects = objects
        self._may_be_infinite: set[str] = set()  # Only those that have been found not to be finite.
        # A tensor on the meta device gets its values later, and may turn out to be a mask.
        self._allowed = {
            *self._faults(),
            *(f"{each.name} holds infinity" for each in self._watched() if each.tensor.is_meta),
        }

    def problem(self) -> str | None:
        """Returns a text such as "model.0.weight holds NaN", or None. Only this rank's rows of a shard are read."""
        return next((fault for fault in self._faults() if fault not in self._allowed), None)

    def problem_in(self, name: str, values: torch.Tensor) -> str | None:
        """Like `problem`, for a copy of some rows of the state's tensor `name`. Any thread may call it."""
        if not _can_overflow(values) or values.sum().isfinite():
            return None
        models = (root for root, each in [*self._objects.items()] if isinstance(each, _MODELS))
        if not name.startswith(tuple(f"{root}." for root in models)):
            return None
        faults = _faults_of(_Watched(name, values, name in self._may_be_infinite))
        return next((fault for fault in faults if fault not in self._allowed), None)

    def _faults(self) -> Iterator[str]:
        local = (each._replace(tensor=tree.local_part(each.tensor)) for each in self._watched())
        watched = [each for each in local if _can_overflow(each.tensor)]
        # A sum needs no copy, and is finite only if all its terms are. One that overflows costs a closer look.
        sums = [each.tensor.detach().sum() for each in watched]
        for each, total in zip(watched, sums, strict=True):
            if (value := total.item()) - value != 0:
                if each.may_be_infinite:
                    self._may_be_infinite.add(each.name)
                yield from _faults_of(each)

    def _watched(self) -> Iterator[_Watched]:
        seen: set[torch.Tensor] = set()
        for root, module in self._objects.items():
            for path, part in module.named_modules(prefix=root) if isinstance(module, torch.nn.Module) else ():
                for name, parameter in part.named_parameters(path, recurse=False):
                    seen.add(parameter)
                    yield _Watched(name, parameter)
                for name, buffer in part.named_buffers(path, recurse=False):
                    yield _Watched(name, buffer, may_be_infinite=not isinstance(part, torch_private.BatchNorm))
        for root, optimizer in self._objects.items():
            if isinstance(optimizer, torch.optim.Optimizer):
                for number, parameter in enumerate(p for group in optimizer.param_groups for p in group["params"]):
                    if parameter not in seen:
                        yield _Watched(f"parameter {number} of {root}", parameter)
                    for name, value in getattr(optimizer, "state", {}).get(parameter, {}).items():
                        if isinstance(value, torch.Tensor):
                            yield _Watched(f"{root}.state.{number}.{name}", value, may_be_infinite=True)


def not_finite(problem: str, step: int, last_good: int | str | None) -> ElasticError:
    """Builds the error for a diverged model. `last_good` is the newest checkpoint's step or name, if there is one."""
    if last_good is None:
        return ElasticError(
            f"The model is not finite after step {step}: {problem}. There is no good checkpoint yet. "
            "Lower the learning rate, clip the gradients or check the data, and submit the job again."
        )
    where = f"at step {last_good}" if isinstance(last_good, int) else last_good
    return ElasticError(
        f"The model is not finite after step {step}: {problem}. The last good checkpoint is {where}. "
        "Lower the learning rate, clip the gradients or check the data, and submit the job again to go on from there."
        + _GOING_BACK
        * isinstance(last_good, int)
    )


def last_checkpoint(run: Run) -> int | str | None:
    """Returns the `last_good` argument of `not_finite`, for a job that stores our own checkpoints."""
    with contextlib.suppress(StorageError):
        return next((checkpoint.step for checkpoint in catalog.committed(run_storage(run))), None)
    return "the newest in storage"


def _faults_of(watched: _Watched) -> Iterator[str]:
    if watched.tensor.isnan().any():
        yield f"{watched.name} holds NaN"
    if not watched.may_be_infinite and watched.tensor.isinf().any():
        yield f"{watched.name} holds infinity"


def _can_overflow(tensor: torch.Tensor) -> bool:
    # torch cannot sum 8-bit floats.
    return is_plain(tensor) and (tensor.is_floating_point() or tensor.is_complex()) and tensor.element_size() > 1
