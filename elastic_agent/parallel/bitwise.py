"""Gradients and buffers for `init(bitwise=True)`: the micro-batches' shares are summed in a fixed order."""

from __future__ import annotations

from collections.abc import Callable

import torch

from elastic_agent.comm import nccl
from elastic_agent.comm.process_group import Group
from elastic_agent.parallel.buckets import gradient_dtype
from elastic_agent.parallel.buffers import Buffers
from elastic_agent.parallel.ddp import Replicas, describe
from elastic_agent.parallel.tree_sum import TreeSum
from elastic_agent.protocol.errors import UsageError


class BitwiseReplicas(Replicas):
    """Sums the gradients without buckets. Half precision is summed in float32, and rounded once."""

    bitwise = True

    def __init__(self, modules: list[torch.nn.Module]) -> None:
        super().__init__(modules, lambda: None)
        nccl.connect_all_pairs()
        self._sums: list[tuple[list[torch.nn.Parameter], TreeSum]] = []
        self._used: set[torch.nn.Parameter] = set()
        self._world_size, self._interrupted = 0, False

    def prepare_ahead(self) -> None:
        """The sums depend on the world size, which is not known yet."""

    def begin(self, group: Group, count: int) -> None:
        for parameter in self.parameters:
            parameter.grad = None
        if any(map(torch.nn.parameter.is_lazy, self.parameters)):
            raise UsageError("A lazy module has no parameters yet. Run one forward pass before job.steps().")
        trained = [parameter for parameter in self.parameters if parameter.requires_grad]
        wanted = describe(trained)
        if self._interrupted or (wanted, group.size()) != (self._wrapped, self._world_size):
            kinds: dict[tuple[torch.device, torch.dtype], list[torch.nn.Parameter]] = {}
            for parameter in trained:
                dtype = torch.promote_types(gradient_dtype(parameter).to_real(), torch.float32)
                kinds.setdefault((parameter.device, dtype), []).append(parameter)
            self._sums = [(alike, TreeSum(alike, dtype, group.size())) for (_, dtype), alike in kinds.items()]
            self._trained, self._wrapped, self._world_size = trained, wanted, group.size()
        self._group, self._interrupted, self._used = group, False, set()
        for _, total in self._sums:
            total.begin(count)

    def backward(self, loss: torch.Tensor, number: int, last: bool) -> None:
        self._check_gradients()
        loss.backward()
        for parameters, total in self._sums:
            total.add(number, [self._take_gradient(parameter) for parameter in parameters])
        if any(parameter.grad is not None for parameter in self.parameters):
            raise UsageError("A parameter was unfrozen in the inner loop. Call requires_grad_() before that loop.")

    def finish(self) -> None:
        self._check_gradients()
        self._interrupted = True
        for parameters, total in self._sums:
            for parameter, gradient in zip(parameters, total.finish(self._group), strict=True):
                parameter.grad = gradient.detach().to(gradient_dtype(parameter))

    def allreduce_input(self) -> torch.Tensor:
        self._interrupted = False
        return torch.tensor([each in self._used for each in self._trained], dtype=torch.float64, device="cpu")

    def release(self) -> None:
        super().release()
        self._sums = []

    def _take_gradient(self, parameter: torch.nn.Parameter) -> torch.Tensor | None:
        gradient, parameter.grad = parameter.grad, None
        if gradient is None:
            return None
        self._used.add(parameter)
        return gradient.coalesce().to_dense() if gradient.is_sparse else gradient


class BitwiseBuffers(Buffers):
    """Starts every micro-batch from the step's first values, and combines them as if each had a rank of its own."""

    def begin(self, trained: list[str], count: int) -> None:
        super().begin(trained, count)
        self._count = count
        self._totals: torch.Tensor | None = None
        # For each of this rank's micro-batches: how active each entry was, and the ways back to the entries' values.
        self._results: dict[int, tuple[list[int], list[Callable[[], None]]]] = {}

    @torch.no_grad()
    def after_micro_batch(self, number: int, samples: int) -> None:
        super().after_micro_batch(number, samples)
        activities = self._activities()
        active = [entry for entry, activity in zip(self._all, activities, strict=True) if activity]
        self._results[number] = activities, [entry.set_aside() for entry in active]

    @torch.no_grad()
    def allreduce_inputs(self, group: Group) -> list[torch.Tensor]:
        """Makes the sums here, and leaves nothing for the step's last all-reduce, whose order is not fixed."""
        self._active, self._totals = [], None
        if not self._all:
            return []
        table = torch.zeros(self._count, len(self._all), dtype=torch.int64, device="cpu")
        for number, (activities, _) in self._results.items():
            table[number] = torch.tensor(activities, device="cpu")
        columns = zip(self._all, group.sum(table).T.tolist(), strict=True)
        self._active = [(entry, column, entry.start.numel()) for entry, column in columns if any(column)]
        if self._active:
            device = self._active[0][0].start.device
            total = TreeSum([entry.start for entry, _, _ in self._active], torch.float64, group.size())
            total.begin(self._count)
            for number, (_, ways_back) in self._results.items():
                for go_back in ways_back:
                    go_back()
                terms = [
                    entry.allreduce_input(column, number).to(device) if column[number] else None
                    for entry, column, _ in self._active
                ]
                total.add(number, terms)
            self._totals = torch.cat([each.flatten() for each in total.finish(group)])
        return []

    def apply(self, totals: torch.Tensor, samples: int) -> None:
        if self._totals is not None:
            super().apply(self._totals, samples)
