"""Checks that a framework's replicas are finite and equal, and repairs them from a sound one where it can."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from elastic_agent.checkpoint.fingerprint import fingerprint, is_plain
from elastic_agent.checkpoint.tree import is_sharded
from elastic_agent.protocol.errors import ElasticError, UsageError
from elastic_agent.recovery.finite import FiniteCheck
from elastic_agent.recovery.protocol import StateKind, is_beyond_repair, odd_ones_out

# Different processors round an update differently. Between two checks, that adds up to far less than this.
_ROUNDING = 1e-5


class Health:
    """Watches the modules and optimizers among `objects`. Make it before a checkpoint is loaded."""

    def __init__(self, objects: Mapping[str, object], replicated: bool = True) -> None:
        self._objects, self._finite = objects, FiniteCheck(objects)
        self.replicated = replicated
        self.suspect = False  # The last check repaired more than rounding, so the next one must find no difference.

    def check(self, step: int, group: dist.ProcessGroup | None, saved: bool) -> tuple[str | None, str | None]:
        """Collective. Returns what is not finite, if no replica can repair it, and a report of what was repaired.

        If the job has the model `saved`, the optimizers' state must be equal too, since each rank uploads a part of it.
        """
        problem = self._finite.problem()
        if group is None:
            return problem, None
        trained, states = self._trained(), self._states() if saved else []
        own = fingerprint(trained, ()), fingerprint(states, ())
        problems, sums = zip(*gathered((problem, own), group), strict=True)
        kind = StateKind.REPLICATED if self.replicated else StateKind.SHARDED
        if is_beyond_repair([bool(each) for each in problems], kind):
            return next(filter(None, problems)), None
        suspect, self.suspect = self.suspect, False
        values = [(a * 2**32 + b) * (-1 if bad else 1) for (a, b), bad in zip(sums, problems, strict=True)]
        if not (self.replicated and (odd := odd_ones_out(values))):
            return None, None
        source = min(set(range(len(values))) - set(odd))
        ranks = ", ".join(map(str, odd))
        moved = self._repair(source, group.rank() in odd, (set(trained), set(states)), group)
        if moved is not None and not any(moved) and not any(problems):
            return None, None
        known = 2 * len(odd) < len(values) or all(problems[rank] for rank in odd)
        same_weights = not moved[0] if moved else len({weights for weights, _ in sums}) == 1
        if moved is None or suspect or not known:
            if same_weights and not any(problems):
                raise UsageError(
                    f"At step {step} the optimizer's state on rank {ranks} differs from rank {source}'s. A checkpoint "
                    "holds one state for all ranks, so the job would resume wrongly. Use an optimizer that updates "
                    "every parameter on every rank, such as torch.optim.Muon in place of a distributed Muon."
                )
            raise ElasticError(
                f"At step {step} the model on rank {ranks} differs from rank {source}'s, so the workers do not train "
                "one model. Train every parameter through the DDP wrapper, and change parameters and learning rates "
                "alike on every rank. If the script does, a worker's hardware may be faulty: submit the job again."
            )
        self.suspect = True
        what = "optimizer's state" if same_weights else "parameters"
        cause = next(filter(None, problems), f"its {what} differed from most others'")
        return None, f"At step {step} the model on rank {ranks} was replaced with rank {source}'s, because {cause}."

    def replicas(self, frozen: bool = False) -> list[torch.Tensor]:
        """Returns the tensors that are equal on all ranks after a check: the trained parameters and their state.

        Of a sharded model, it returns the tensors of which each rank has its own rows.
        """
        modules = [each for each in self._objects.values() if frozen and isinstance(each, torch.nn.Module)]
        others = [each for module in modules for each in module.parameters() if not each.requires_grad]
        if not self.replicated:
            return list(filter(is_sharded, self._tensors()))
        return [each for each in (*self._trained(), *self._states(), *others) if is_plain(each)]

    @property
    def objects(self) -> Mapping[str, object]:
        return self._objects

    def _repair(self, source: int, receives: bool, kinds: Sequence[set[torch.Tensor]], group: Any) -> list[bool] | None:
        """Says which `kinds` of tensor changed by more than rounding, or None if the ranks hold other tensors."""
        tensors = [each for each in dict.fromkeys(self._tensors()) if is_plain(each) and each.numel()]
        if len(set(gathered(tuple((each.shape, each.dtype) for each in tensors), group))) > 1:
            return None
        moved: set[torch.Tensor] = set()
        for tensor in tensors:
            right = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
            dist.broadcast(right.reshape(-1).view(torch.uint8), source, group)
            if receives:
                if any(tensor in kind for kind in kinds) and not _is_close(tensor.detach().cpu(), right):
                    moved.add(tensor)
                tensor.detach().copy_(right)
        return [any(ranks) for ranks in zip(*gathered([bool(moved & kind) for kind in kinds], group), strict=True)]

    def _states(self) -> list[torch.Tensor]:
        trained = self._trained()
        states = [optimizer.state.get(each, {}) for optimizer in self._optimizers() for each in trained]
        return [state[name] for state in states for name in sorted(state) if isinstance(state[name], torch.Tensor)]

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


def _is_close(own: torch.Tensor, right: torch.Tensor) -> bool:
    if not (right.is_floating_point() or right.is_complex()):  # An 8-bit optimizer's state rounds to whole numbers.
        return bool((own.long() - right.long()).abs().max() <= 1)
    difference, size = (own - right).abs().max(), right.abs().max()
    return not float(difference) > float(size) * (_ROUNDING + 2 * torch.finfo(right.dtype).eps)


def gathered(value: Any, group: dist.ProcessGroup | None) -> list[Any]:
    """Collective. Returns each rank's value, in the order of the ranks."""
    values = [value] * (group.size() if group else 1)
    if group:
        dist.all_gather_object(values, value, group)
    return values
