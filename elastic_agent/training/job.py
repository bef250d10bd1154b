"""The training API. docs/reference/api.md is its manual."""

from __future__ import annotations

import contextlib
import os
import sys
import uuid
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, SupportsFloat, TypeVar

import torch
import torch.distributed as dist

from elastic_agent import debug, oom
from elastic_agent.checkpoint.stateful import InPlace, has_state_dict
from elastic_agent.comm import default_group
from elastic_agent.data import seeds
from elastic_agent.data.arguments import DataArguments
from elastic_agent.data.feed import Collate, Feed
from elastic_agent.data.indexed import DATASET
from elastic_agent.data.sampling import explain_distributed_sampler
from elastic_agent.data.streams.iterable import refuse_node_splitter
from elastic_agent.data.streams.outages import OutagePolicy
from elastic_agent.data.streams.source import Stream
from elastic_agent.parallel import determinism
from elastic_agent.parallel.bitwise import BitwiseReplicas
from elastic_agent.parallel.ddp import Replicas, check_replicable
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.errors import UsageError, whole_number
from elastic_agent.protocol.spec import RUN_ID_VARIABLE
from elastic_agent.recovery import gpu_check
from elastic_agent.recovery.agent_client import AgentClient, join
from elastic_agent.recovery.metrics import as_numbers
from elastic_agent.recovery.protocol import StateKind
from elastic_agent.recovery.session import Session
from elastic_agent.recovery.standalone import Standalone
from elastic_agent.recovery.state import OWN_KEY, Tracked
from elastic_agent.training.best import BestWatch
from elastic_agent.training.calls import Call
from elastic_agent.training.evaluation import Evaluation
from elastic_agent.training.loop import Loop
from elastic_agent.training.step import Step
from elastic_agent.training.succession import Handover
from elastic_agent.training.values import DeclaredValues

if TYPE_CHECKING:  # FSDP takes a second to import.
    from torch.distributed.fsdp import MixedPrecisionPolicy

    from elastic_agent.parallel.fsdp import Sharding

Module = TypeVar("Module", bound=torch.nn.Module)
Wrappable = type[torch.nn.Module] | torch.nn.Module | str

_job: Job | None = None


class Job:
    """This process's part in the job. Get it from `elastic_agent.init()`."""

    _guards_state = True

    def __init__(self, seed: int, client: AgentClient | None, bitwise: bool) -> None:
        self._seed, self._client, self._bitwise = seed, client, bitwise
        if bitwise:
            determinism.pin()
        self.device = _claim_device(client)
        self._modules: list[torch.nn.Module] = []
        self._shardings: list[Sharding] = []
        self._group_size = 0
        self._objects: dict[str, Any] = {}
        self._calls: list[Call] = []
        self._earlier_names: set[str] = set()  # A later loop may give these to other objects.
        self._best = BestWatch()
        self._stopped_late = False  # After the last loop that is harmless.
        self._loop: Loop | None = None
        self._steps: weakref.ref[Generator[Step, None, None]] | None = None
        seeds.seed_all(seed, self.device)

    @property
    def rank(self) -> int:
        """May change from one step to the next."""
        return self._running("job.rank").session.rank

    @property
    def world_size(self) -> int:
        """May change from one step to the next."""
        return self._running("job.world_size").session.world_size

    @property
    def run_id(self) -> str:
        """The same on every worker, through every restart and resume: for W&B or MLflow to continue one run."""
        return os.environ.setdefault(RUN_ID_VARIABLE, uuid.uuid4().hex)

    @property
    def output_dir(self) -> Path:
        """A local folder. What is written there is stored with the job, for `elastic-train download`."""
        folder = Path(self._client.setup.output_dir if self._client else "outputs").absolute()
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def replicate(self, module: Module) -> Module:
        """Have the module's gradients summed over all workers. Returns the module itself."""
        self._check_in_set_up("job.replicate()")
        check_replicable(module)
        self._modules.append(module)
        return module

    def shard(
        self,
        module: Module,
        *,
        wrap: Wrappable | Iterable[Wrappable] = (),
        init: Callable[[torch.nn.Module], object] | None = None,
        mixed_precision: torch.dtype | MixedPrecisionPolicy | None = None,
        group_size: int | None = None,
    ) -> Module:
        """Have FSDP2 divide the module among the workers once the loop begins. Returns the module itself.

        `wrap` names the submodules that are gathered one at a time, and `init` gives values to what is on the meta
        device. With `group_size`, each group of so many workers holds a copy, and outlives the loss of another group.
        See docs/reference/fsdp.md.
        """
        from elastic_agent.parallel.fsdp import Sharding

        self._check_in_set_up("job.shard()")
        if self._bitwise:
            raise UsageError(
                "job.shard() does not work with init(bitwise=True), since the order of FSDP's sums depends on the "
                "workers. Use job.replicate(), or leave bitwise out."
            )
        size = self._group_size if group_size is None else whole_number("group_size", group_size)
        if self._group_size not in (0, size):
            raise UsageError(f"job.shard() was given group_size={self._group_size} before. A job has one group size.")
        seed = seeds.derive(self._seed, "init", len(self._shardings))
        self._shardings.append(Sharding(module, wrap, init, mixed_precision, seed))
        self._group_size = size
        self._modules.append(module)
        return module

    def track(self, **objects: Any) -> None:
        """Name the state that newcomers receive and checkpoints hold.

        It takes anything with `state_dict()`, and tensors, arrays, random generators, dictionaries and lists.
        """
        self._check_in_set_up("job.track()")
        for name, value in objects.items():
            known = value if name in self._earlier_names else self._objects.get(name, value)
            if name == OWN_KEY or (known.value if isinstance(known, InPlace) else known) is not value:
                raise UsageError(f"job.track() already has an object named {name!r}. Choose another name.")
            if not (has_state_dict(value) or InPlace.suits(value)):
                raise UsageError(
                    f"job.track() cannot save {name!r}: a {type(value).__name__} needs "
                    "state_dict() and load_state_dict(). Keep plain values in job.state()."
                )
        self._objects |= {name: each if has_state_dict(each) else InPlace(each) for name, each in objects.items()}

    def state(self, **initial: Any) -> Any:
        """Plain values, as attributes, that newcomers receive and checkpoints hold."""
        self._check_in_set_up("job.state()")
        earlier = sum(isinstance(each, DeclaredValues) for each in self._objects.values())
        values = DeclaredValues(initial, self.device)
        self._objects[f"job.state({earlier + 1 if earlier else ''})"] = values
        return values.namespace

    def every(self, n: int, fn: Callable[[], object]) -> None:
        """Run `fn()` on every worker after each `n` steps, and again if a loss interrupts it."""
        self._check_in_set_up("job.every()")
        self._add(Call(whole_number("n", n), fn))

    def every_epoch(self, fn: Callable[[], object]) -> None:
        """Like `every`, but after the last step of each epoch."""
        self._check_in_set_up("job.every_epoch()")
        self._add(Call("epoch", fn))

    def at_end(self, fn: Callable[[], object]) -> None:
        """Like `every`, but once a loop: after its last step and before the final checkpoint."""
        self._check_in_set_up("job.at_end()")
        self._add(Call(None, fn))

    def keep_best(self, metric: str, mode: str = "min") -> None:
        """Keep the checkpoint of the step at which `job.log` was given the lowest, or highest, value of `metric`."""
        self._check_in_set_up("job.keep_best()")
        self._best = BestWatch() if self._loop else self._best
        self._best.follow(metric, mode)

    def steps(
        self,
        dataset: Any,
        *,
        global_batch: int | Callable[[int], int] | None = None,
        micro_batch: int | None = None,
        total: int | None = None,
        epochs: int | None = None,
        shuffle: bool | None = None,
        sampler: Iterable[int] | None = None,
        drop_last: bool | None = None,
        collate_fn: Collate | None = None,
        num_workers: int | None = None,
        prefetch_factor: int | None = None,
    ) -> Iterator[Step]:
        """The loop's remaining steps, out of `total` steps or `epochs` passes over a dataset, loader or stream."""
        if self._loop and not self._loop.over:
            raise UsageError("A job.steps() loop is not over yet. Call job.steps() again only once it has ended.")
        if self._stopped_late:
            raise UsageError(
                "job.stop() was called between two loops, where there is none to stop. To leave a job.steps() loop "
                "out, put it under an `if`."
            )
        if self._loop and self._shardings:
            raise UsageError(
                "With job.shard(), a script may have one job.steps() loop. Begin the next stage as a new job, with "
                "--from, or use step.index to tell stages apart."
            )
        if (total is None) == (epochs is None):
            raise UsageError("Give job.steps() either total= or epochs=.")
        if not self._modules:
            raise UsageError("Call job.replicate(model) or job.shard(model) before job.steps().")
        default_group.check_unclaimed()
        data = DataArguments(
            dataset, global_batch, micro_batch, shuffle, sampler, drop_last, collate_fn, num_workers, prefetch_factor
        ).unwrapped()
        total = None if total is None else whole_number("total", total, least=0)
        epochs = None if epochs is None else whole_number("epochs", epochs, least=0)
        earlier = self._loop.hand_over() if self._loop else Handover()
        feed = self._feed(data, earlier, total, epochs)
        tracked, loader = Tracked(self._objects, feed, self.device), data.loader(feed, self.device)
        if earlier.loops:
            self._drop_replaced_modules(tracked, earlier)
        replicas, session = self._replicas_and_session(tracked)
        modules, calls = list(self._modules), list(self._calls)
        self._loop = Loop(self.device, modules, calls, self._best, tracked, loader, session, replicas, earlier)
        self._earlier_names = set(self._objects)
        if not self._client:
            oom.advise_at_exit()
        steps = self._loop.run(guarded=self._guards_state)
        self._steps = weakref.ref(steps)  # Weak, so that `break` closes it.
        return steps

    def evaluate(
        self,
        dataset: Any,
        fn: Callable[[Any], Mapping[str, Any]],
        *,
        micro_batch: int | None = None,
        collate_fn: Collate | None = None,
        num_workers: int | None = None,
    ) -> dict[str, float]:
        """Share a dataset's micro-batches among the workers, and give each the means of what `fn(batch)` returns."""
        loop = self._loop if self._loop and self._loop.begun else None
        if self._shardings and not loop:
            raise UsageError("With job.shard(), call job.evaluate() once the loop has begun and the model is sharded.")
        data = DataArguments(dataset, micro_batch=micro_batch, collate_fn=collate_fn, num_workers=num_workers)
        modules = [*self._modules, *(each for each in self._objects.values() if isinstance(each, torch.nn.Module))]
        evaluation = Evaluation(data, fn, self._seed, self.device, sharded=bool(self._shardings))
        with loop.peers() if loop else contextlib.nullcontext() as peers:
            return evaluation.run(modules, peers)

    def log(self, **metrics: SupportsFloat) -> None:
        """Show these numbers with the job's progress."""
        self._running("job.log()").log(as_numbers(metrics, "job.log()"))

    def stop(self) -> None:
        """Make this step the loop's last, on every worker. One worker's call is enough, and a resume honours it."""
        loop = self._running("job.stop()")
        loop.calls.stop_wanted, self._stopped_late = True, loop.over

    def _add(self, call: Call) -> None:
        """A function that sets up each stage gives the same functions again, which replace the earlier loop's."""
        earlier = self._loop.calls.all if self._loop else []
        repeated = [id(each) for each in earlier if each.is_like(call)]
        self._calls = [each for each in self._calls if id(each) not in repeated] + [call]

    def _drop_replaced_modules(self, tracked: Tracked, earlier: Handover) -> None:
        covered, known = tracked.covers(), set(earlier.replicated)
        self._modules = [
            module
            for module in self._modules
            if any(covered(each) or each not in known for each in module.parameters()) or not [*module.parameters()]
        ]

    def _feed(self, data: DataArguments, earlier: Handover, total: int | None, epochs: int | None) -> Feed:
        # A later loop must not repeat the first one's order of samples.
        seed = seeds.derive(self._seed, "loop", earlier.loops) if earlier.loops else self._seed
        place = {"seed": seed, "loop": earlier.loops, "first_step": earlier.steps}
        spec = self._client.setup.run.spec if self._client else None
        if isinstance(data.dataset, Stream) and (spec.max_workers != 1 if spec else dist.is_torchelastic_launched()):
            refuse_node_splitter(data.dataset.source)
        any_data = bool(spec and DATASET in spec.ignore)
        return data.feed(place, total, epochs, self._outage_policy(), any_data, earlier.epochs_drawn)

    def _replicas_and_session(self, tracked: Tracked) -> tuple[Replicas | None, Session | Standalone]:
        if self._bitwise:
            determinism.choose_repeatable_kernels()  # Many a set-up turns cuDNN's benchmark on by habit.
        if not self._shardings:
            replicas = BitwiseReplicas(self._modules) if self._bitwise else None
            return replicas, Session(tracked, self._client) if self._client else Standalone(tracked)
        if len(self._shardings) < len(self._modules):
            raise UsageError("A script uses job.shard() or job.replicate(), not both. Shard the small modules too.")
        from elastic_agent.parallel import fsdp_gradients
        from elastic_agent.training import fsdp_restore

        model = fsdp_gradients.ShardedGradients(self._shardings, tracked, self.device, self._group_size)
        shards = fsdp_restore.RankShards(model, tracked)
        if not self._client:
            return model, Standalone(tracked, shard=shards.start_standalone)
        session = Session(tracked, self._client, StateKind.SHARDED, shards.read, shards.install, shards)
        shards.commit = session.run_once
        return model, session

    def _running(self, what: str) -> Loop:
        if self._loop is None or not self._loop.begun:
            raise UsageError(
                f"{what} is not available before the job.steps() loop. Workers that join later run the set-up "
                "again, so it must not depend on which workers exist."
            )
        return self._loop

    def _check_in_set_up(self, what: str) -> None:
        if self._loop and not self._loop.over:
            raise UsageError(f"Call {what} before job.steps(): a worker that joins later must know of it.")

    def _outage_policy(self) -> OutagePolicy:
        if (client := self._client) is None:
            return OutagePolicy(lambda text: print(text, file=sys.stderr), seconds=60.0)
        return OutagePolicy(lambda text: client.send(m.Warn(text=text)), client.setup.run.spec.storage_timeout)


def start(seed: int, bitwise: bool = False) -> Job:
    global _job
    seed = whole_number("seed", seed, least=0)
    if bitwise not in (True, False):
        raise UsageError(f"bitwise must be True or False, not {bitwise!r}.")
    # Under plain python a finished job may be followed by another, as in a notebook.
    if _job and (_job._client or dist.is_torchelastic_launched() or not (_job._loop and _job._loop.over)):
        if seed != _job._seed:
            raise UsageError(f"elastic_agent.init() was already called with seed={_job._seed}.")
        if bitwise and not _job._bitwise:
            raise UsageError("elastic_agent.init() was already called without bitwise=True. Give it to the first call.")
        return _job
    default_group.check_unclaimed()
    debug.configure(os.environ)  # Under plain python there is no runner to have done it.
    explain_distributed_sampler()
    _job = Job(seed, join(), bool(bitwise))
    return _job


def script_succeeded() -> None:
    if _job and _job._loop:
        if _job._steps and (steps := _job._steps()):
            steps.close()
        _job._loop.script_succeeded()
        if _job._calls != _job._loop.calls.all:
            raise UsageError(
                "A function was given to job.every(), job.every_epoch() or job.at_end() after the last job.steps() "
                "loop, so it never ran. Give it before the loop, or call it yourself."
            )


def explain(error: Exception) -> None:
    """Adds a note to an error that only a process which has passed over a loop would meet."""
    if _job and _job._loop and _job._loop.passed_over and isinstance(error, NameError):
        error.add_note(
            "This worker started after an earlier job.steps() loop had ended, and never ran that loop's body. "
            "Keep what the later code needs from it in job.state()."
        )


def _claim_device(client: AgentClient | None) -> torch.device:
    if client:
        return gpu_check.claim(client.setup, client.send)
    if not torch.cuda.is_available():
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    torch.cuda.set_device(device)
    torch.cuda.init()
    return device
