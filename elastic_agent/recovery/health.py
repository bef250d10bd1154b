"""Checks that a framework's replicas are finite and equal, and repairs them from a sound one where it can."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist

from elastic_agent.checkpoint.fingerprint import fingerprint, is_plain
from elastic_agent.protocol.errors import ElasticError
from elastic_agent.recovery.finite import FiniteCheck
from elastic_agent.recovery.protocol import odd_ones_out

# Different processors round an update differently. Between two checks, that adds up to far less than this.
_ROUNDING = 1e-5


class Health:
    """Watches the modules and optimizers among `objects`. Make it before a checkpoint is loaded."""

    def __init__(self, objects: Mapping[str, object], replicated: bool = True) -> None:
        self._objects, self._finite = objects, FiniteCheck(objects)
        self.replicated = replicated
        self.suspect = False  # The last check repaired more than rounding, so the next one must find no difference.

    def check(self, step: int, group: dist.ProcessGroup | None) -> tuple[str | None, str | None]:
        """Collective. Returns what is not finite, if no replica can repair it, and a report of what was repaired."""
        problem = self._finite.problem()
        if group is None:
            return problem, None
        trained = self._trained()
        own = fingerprint(trained, (), finite=problem is None)
        problems, values = zip(*gathered((problem, own), group), strict=True)
        if all(problems) or not self.replicated:
            return next(filter(None, problems), None), None
        suspect, self.suspect = self.suspect, False
        if not (odd := odd_ones_out(list(values))):
            return None, None
        source = min(set(range(len(values))) - set(odd))
        ranks = ", ".join(map(str, odd))
        distance = self._repair(source, group.rank() in odd, set(trained), group)
        if distance is not None and distance <= _ROUNDING and not any(problems):
            return None, None
        known = 2 * len(odd) < len(values) or all(problems[rank] for rank in odd)
        if distance is None or suspect or not known:
            raise ElasticError(
                f"At step {step} the model on rank {ranks} differs from rank {source}'s, so the workers do not train "
                "one model. Train every parameter through the DDP wrapper, and change parameters and learning rates "
                "alike on every rank. If the script does, a worker's hardware may be faulty: submit the job again."
            )
        self.suspect = True
        cause = next(filter(None, problems), "its parameters differed from most others'")
        return None, f"At step {step} the model on rank {ranks} was replaced with rank {source}'s, because {cause}."

    def replicas(self) -> list[torch.Tensor]:
        """Returns the tensors that are equal on all ranks after a check: the trained parameters and their state."""
        trained = self._trained() if self.replicated else []
        states = [optimizer.state.get(each, {}) for optimizer in self._optimizers() for each in trained]
        tensors = [*trained, *(state[name] for state in states for name in sorted(state))]
        return [each for each in tensors if isinstance(each, torch.Tensor) and is_plain(each)]

    def _repair(self, source: int, receives: bool, trained: set[torch.Tensor], group: Any) -> float | None:
        """Returns the largest relative change of a trained parameter, or None if the ranks hold other tensors."""
        tensors = [each for each in dict.fromkeys(self._tensors()) if is_plain(each) and each.numel()]
        if len(set(gathered(tuple((each.shape, each.dtype) for each in tensors), group))) > 1:
            return None
        distance = 0.0
        for tensor in tensors:
            right = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
            dist.broadcast(right.reshape(-1).view(torch.uint8), source, group)
            if receives and tensor in trained:
                moved, size = (tensor.detach().cpu() - right).abs().max(), right.abs().max()
                distance = max(distance, float(moved / size - 2 * torch.finfo(right.dtype).eps) if moved else 0.0)
            if receives:
                tensor.detach().copy_(right)
        return float(max(gathered(distance, group)))

    def _trained(self) -> list[torch.Tensor]:
        groups = (group for optimizer in self._optimizers() for group in optimizer.param_groups)
        return [parameter for group in groups for parameter in group["params"] if parameter.requires_grad]

    def _tensors(self) -> Iterator[torch.Tensor]:
        for module in self._objects.values():
            if isinstance(module, torch.nn.Module):
                yield from (*module.parameters(), *module.buffers())
        for optimizer in self._optimizers():
            for parameter in (each for group in optimizer.param_groups for each in group["params"]):
                state = optimizer.state.get(parameter, {})
                yield parameter
                yield from (state[name] for name in sorted(state) if isinstance(state[name], torch.Tensor))

    def _optimizers(self) -> list[torch.optim.Optimizer]:
        return [each for each in self._objects.values() if isinstance(each, torch.optim.Optimizer)]


def gathered(value: Any, group: dist.ProcessGroup | None) -> list[Any]:
    """Collective. Returns each rank's value, in the order of the ranks."""
    values = [value] * (group.size() if group else 1)
    if group:
        dist.all_gather_object(values, value, group)
    return values
