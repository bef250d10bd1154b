"""Shortens and records a script that uses `job.steps`, for `verify`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, cast

from elastic_agent.data.arguments import DataArguments
from elastic_agent.data.feed import Feed
from elastic_agent.parallel import determinism
from elastic_agent.protocol.errors import whole_number
from elastic_agent.recovery.agent_client import AgentClient
from elastic_agent.recovery.session import Session
from elastic_agent.training import job
from elastic_agent.training.step import Step, has_finished
from elastic_agent.training.succession import Handover
from elastic_agent.verify import readings, records, sums
from elastic_agent.verify.recorder import Recorder, wait_to_be_killed, wait_until
from elastic_agent.verify.records import Edge, Gap
from elastic_agent.verify.variables import Variables


class _WatchedStep:
    """A step that calls `summed` between each pass that gives gradients and the script's next line."""

    def __init__(self, step: Step, summed: Callable[[str], None]) -> None:
        self._step, self._summed = step, summed
        self._names = (f"{step.index}-{number}" for number in itertools.count())

    def __getattr__(self, name: str) -> Any:
        return getattr(self._step, name)

    def __iter__(self) -> Iterator[Any]:
        yield from self._step
        self._summed(next(self._names))

    def backward(self, *args: Any, **options: Any) -> None:
        self._step.backward(*args, **options)
        if has_finished(self._step):  # The loss was the whole batch's.
            self._summed(next(self._names))


class WatchedJob(job.Job):
    _guards_state = False  # verify reports untracked state, so the guards must not track it first.

    def __init__(self, seed: int, client: AgentClient | None, bitwise: bool, recorder: Recorder) -> None:
        super().__init__(seed, client, bitwise)
        self._recorder, self._orders = recorder, recorder.orders
        self._gaps: tuple[Gap, ...] = ()

    def every(self, n: int, fn: Callable[[], object]) -> None:
        super().every(min(whole_number("n", n), self._orders.period), fn)

    def steps(self, dataset: Any, **options: Any) -> Iterator[Step]:
        determinism.choose_repeatable_kernels(warn_only=True)
        return self._watch(super().steps(dataset, **options))

    def shard(self, module: job.Module, **options: Any) -> job.Module:
        """The trials have fewer workers than a group may need, and groups do not change what is trained."""
        options.pop("group_size", None)
        return super().shard(module, **options)

    def _feed(self, data: DataArguments, earlier: Handover, total: int | None, epochs: int | None) -> Feed:
        first = earlier.steps
        if first and first + 1 >= self._orders.asked:  # A worker cannot join just before a loop's first step.
            total, epochs = 0, None
        else:
            data = data.shortened(self._orders.epoch_steps(epochs), first)
        return super()._feed(data, earlier, total, epochs)

    def _watch(self, steps: Iterator[Step]) -> Iterator[Step]:
        assert self._client and self._loop and isinstance(self._loop.session, Session)
        orders, client, checkpointer = self._orders, self._client, self._loop.session.checkpointer
        # The trial needs the checkpoint of one exact step, and one that is copied in the background may be dropped.
        checkpointer.may_defer = lambda request: False  # type: ignore[method-assign]
        for step in steps:
            self._gaps = ()
            self._record(step.index, "start")
            if step.index == orders.lose_at and self._recorder.node == records.FIRST:
                wait_to_be_killed()
            yield cast(Step, _WatchedStep(step, self._summed))
            self._record(step.index, "end", step.loss)
            if step.index + 1 == orders.asked:
                self.stop()
            elif step.index + 1 == orders.lose_at:
                wait_until(checkpointer.open_order)
            elif step.index + 1 == orders.grow_at:  # A sharded job grows by way of a checkpoint.
                wait_until(lambda: client.prepared() or ((order := checkpointer.open_order()) and order.halt))

    def _summed(self, name: str) -> None:
        names = {id(value): key for key, value in self._objects.items()}
        modules = {names.get(id(module), f"module {place}"): module for place, module in enumerate(self._modules)}
        file = Path(self._orders.sums, f"{name}.pt")
        if self._orders.calm:
            sums.store(modules, file)
        elif not file.exists():
            self._gaps += (Gap(name="the number of passes", size=math.inf, allowed=0),)
        else:
            self._gaps += sums.adopt(modules, file, self.rank, self.world_size, exact=self._bitwise)

    def _record(self, step: int, edge: Edge, loss: float | None = None) -> None:
        assert self._loop
        self._recorder.record(
            step,
            edge,
            world_size=self.world_size,
            most_workers=self._loop._parts.plan.most_micro_batches,
            tracked=readings.read_tracked(self._objects),
            variables=Variables(self._recorder.code, self._objects.values()).read() if self.world_size == 1 else {},
            bitwise=self._bitwise,
            loss=loss,
            gaps=self._gaps,
        )
