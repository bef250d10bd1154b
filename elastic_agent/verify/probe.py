"""`python -m elastic_agent.verify.probe SCRIPT [ARG...]`: runs the script with a job that records each step.

It also holds the script at the steps where the run does something to its nodes.
"""

from __future__ import annotations

import os
import runpy
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, cast

import torch
import torch.utils.deterministic
from torch.optim.optimizer import register_optimizer_step_pre_hook

from elastic_agent.training import job
from elastic_agent.training.link import Link
from elastic_agent.training.step import Step
from elastic_agent.verify import readings, records, sums
from elastic_agent.verify.records import Edge, Gap, Moment, Orders
from elastic_agent.verify.variables import Variables

_FRAMEWORKS = {
    "elastic_agent.horovod": "the Horovod interface",
    "lightning.pytorch": "Lightning",
    "pytorch_lightning": "Lightning",
    "transformers.trainer": "the Hugging Face Trainer",
    "accelerate": "Accelerate",
}


class _WatchedStep:
    """A step that calls `summed` between its inner loop and the script's next line."""

    def __init__(self, step: Step, summed: Callable[[int], None]) -> None:
        self._step, self._summed = step, summed

    def __getattr__(self, name: str) -> Any:
        return getattr(self._step, name)

    def __iter__(self) -> Iterator[Any]:
        yield from self._step
        self._summed(self._step.index)


class _WatchedJob(job.Job):
    _guards_state = False  # verify reports what is not tracked, so nothing is tracked for the script.

    def __init__(self, seed: int, link: Link | None, orders: Orders, node: str, code: Path) -> None:
        super().__init__(seed, link)
        self._orders, self._node, self._code = orders, node, code
        self._gaps: tuple[Gap, ...] = ()

    def steps(self, *args: Any, **options: Any) -> Iterator[Step]:
        torch.use_deterministic_algorithms(True, warn_only=True)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
        torch.backends.cudnn.benchmark = False
        return self._watch(super().steps(*args, **options))

    def _watch(self, steps: Iterator[Step]) -> Iterator[Step]:
        assert self._link and self._loop
        orders, link, duties = self._orders, self._link, self._loop.duties
        for step in steps:
            self._record(step.index, "start")
            if step.index == orders.lose_at and self._node == records.FIRST:
                _wait_for_the_end()
            yield cast(Step, _WatchedStep(step, self._summed))
            self._record(step.index, "end", step.loss)
            if step.index + 1 == orders.steps:
                _wait_for_the_end()
            elif step.index + 1 == orders.lose_at:
                _wait_until(duties.open_order)
            elif step.index + 1 == orders.grow_at:  # A sharded job grows by way of a checkpoint.
                _wait_until(lambda: link.prepared() or ((order := duties.open_order()) and order.halt))
        records.leave(Path(orders.folder, records.ENDED), b"")
        _wait_for_the_end()

    def _summed(self, step: int) -> None:
        names = {id(value): name for name, value in self._objects.items()}
        modules = {names.get(id(module), f"module {place}"): module for place, module in enumerate(self._modules)}
        file = Path(self._orders.sums, f"{step}.pt")
        if self._orders.calm:
            sums.store(modules, file)
        else:
            self._gaps = sums.adopt(modules, file, self.rank, self.world_size)

    def _record(self, step: int, edge: Edge, loss: float | None = None) -> None:
        assert self._loop
        moment = Moment(
            step=step,
            edge=edge,
            node=self._node,
            world_size=self.world_size,
            most_workers=self._loop._parts.plan.most_micro_batches,
            tracked=readings.read_tracked(self._objects),
            variables=Variables(self._code, self._objects.values()).read() if self.world_size == 1 else {},
            loss=loss,
            gaps=self._gaps if edge == "end" else (),
        )
        records.leave(records.moment_file(Path(self._orders.folder), step, edge, self._node), moment.to_json())


def _wait_until(condition: Callable[[], object]) -> None:
    while not condition():
        time.sleep(0.01)


def _wait_for_the_end() -> None:
    threading.Event().wait()


def _main() -> None:
    orders, node = Orders.from_json(os.environ.pop(records.ORDERS_VARIABLE)), os.environ.pop(records.NODE_VARIABLE)
    code = Path.cwd()

    def refuse(*_: object) -> None:
        """Or it would train to its end."""
        framework = next((name for module, name in _FRAMEWORKS.items() if module in sys.modules), "a loop of its own")
        records.leave(Path(orders.folder, records.FOREIGN), framework.encode())
        _wait_for_the_end()

    def watched_job(seed: int, link: Link | None) -> job.Job:
        refusal.remove()
        return _WatchedJob(seed, link, orders, node, code)

    refusal = register_optimizer_step_pre_hook(refuse)
    job.Job = watched_job  # type: ignore[assignment, misc]
    del sys.argv[0]
    if orders.module:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.path[0] = os.path.dirname(script := os.path.abspath(sys.argv[0]))
        runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    _main()
