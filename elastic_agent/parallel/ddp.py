"""Sums the replicated modules' gradients over the workers, with DDP's reducer.

DDP wraps only the parameters, and its forward pass is handed the finished loss. So the user's module is never replaced,
and its own forward pass never communicates. The real group is used only by a communication hook, so one wrapper and its
buckets last across generations, until a reduction is interrupted.
"""

# No `from __future__ import annotations`: DDP checks the hook's annotations at run time.
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from elastic_agent import torch_private
from elastic_agent.comm.process_group import Group
from elastic_agent.comm.work import HostWork
from elastic_agent.protocol.errors import UsageError

# The time that DDP takes to make a bucket grows with the square of the number of its tensors.
_MOST_IN_BUCKET = 2000
_DEFAULT_BUCKET_MEGABYTES = 25


def check_replicable(module: torch.nn.Module) -> None:
    if not isinstance(module, torch.nn.Module):
        raise UsageError(f"job.replicate() takes a torch.nn.Module, not a {type(module).__name__}.")
    for name, part in module.named_modules(prefix="model"):
        if isinstance(part, DistributedDataParallel):
            raise UsageError("Pass job.replicate() the module itself: it applies DDP.")
        if isinstance(part, torch.nn.SyncBatchNorm):
            raise UsageError(
                f"{name} is a SyncBatchNorm, whose result depends on the world size. Use BatchNorm: "
                "its running statistics are combined over all workers."
            )
        if isinstance(part, torch.nn.Embedding | torch.nn.EmbeddingBag) and part.sparse:
            raise UsageError(f"{name} has sparse gradients, which are not supported. Use sparse=False.")


class _Parameters(torch.nn.Module):
    """The module that DDP wraps. It holds the trained parameters, and its forward pass returns the loss it is given."""

    def __init__(self, parameters: list[torch.nn.Parameter]) -> None:
        super().__init__()
        # The anchor is in every graph, so that a worker with no loss of its own still starts the reduction. The spare
        # is in no graph, or DDP would advise the user to turn off find_unused_parameters, which they did not set.
        spare, anchor = (torch.nn.Parameter(parameters[-1].new_zeros(())) for _ in range(2))
        self.held = torch.nn.ParameterList([*parameters, spare, anchor])

    def forward(self, loss: torch.Tensor | float) -> torch.Tensor:
        anchored: torch.Tensor = loss + 0 * self.held[-1].real
        return anchored


class _UsageTap(dist.ProcessGroup):
    """The fake group that DDP is given. It intercepts DDP's all-reduce of which parameters were used.

    It keeps this rank's flags, and tells DDP that all parameters were used. The flags are summed in the all-reduce that
    ends the step, which saves a collective.
    """

    def __init__(self) -> None:
        super().__init__(0, 1)  # type: ignore[call-arg, arg-type, unused-ignore]
        self.used = torch.zeros(0, device="cpu")

    def allreduce(self, tensors: list[torch.Tensor], *_: object) -> dist.Work:  # type: ignore[override]
        self.used = tensors[0].clone()
        tensors[0].fill_(1)
        (work := HostWork(tensors)).settle(None)
        return work

    def getBackendName(self) -> str:
        return "elastic"


class Replicas:
    """Sums a step's gradients. `on_computed` is called when this rank's are complete, before it waits for its peers."""

    sharded = False
    bitwise = False

    def __init__(self, modules: list[torch.nn.Module], on_computed: Callable[[], None]) -> None:
        self._on_computed = on_computed
        self.parameters = list(dict.fromkeys(p for module in modules for p in module.parameters()))
        self._ddp: DistributedDataParallel | None = None
        self._tap = _UsageTap()
        self._trained: list[torch.nn.Parameter] = []
        self._wrapped: list[tuple[int, torch.dtype, torch.device]] = []
        self._group: Group
        self._reduced = self._interrupted = False
        self._first_with_grad: torch.nn.Parameter | None = None

    def prepare_ahead(self) -> None:
        """Builds the DDP wrapper early, so that a joining worker does not do it while its peers wait.

        Parameters that DDP would refuse are left until there are peers, since a single worker needs no DDP.
        """
        one_kind = len({parameter.device.type for parameter in self.parameters}) == 1
        if one_kind and not any(map(torch.nn.parameter.is_lazy, self.parameters)):
            self._prepare()

    def _prepare(self) -> None:
        trained = [parameter for parameter in self.parameters if parameter.requires_grad]
        wanted = [(id(parameter), parameter.dtype, parameter.device) for parameter in trained]
        if self._interrupted or wanted != self._wrapped:
            self.release()
            self._trained, self._wrapped = trained, wanted
            if trained:
                self._ddp = DistributedDataParallel(
                    _Parameters(trained),
                    process_group=self._tap,
                    init_sync=False,
                    find_unused_parameters=True,  # This also stops DDP from ever rebuilding its buckets.
                    gradient_as_bucket_view=True,
                    bucket_cap_mb=bucket_megabytes(trained),
                )
                self._ddp.register_comm_hook(weakref.ref(self), _sum_bucket)

    def begin(self, group: Group, count: int) -> None:
        """Starts a sum over `count` micro-batches, of all ranks together."""
        for parameter in self.parameters:
            parameter.grad = None
        if group.size() > 1:
            self._prepare()
        else:
            self.release()
        self._group, self._reduced, self._interrupted, self._first_with_grad = group, False, True, None

    def backward(self, loss: torch.Tensor, number: int, last: bool) -> None:
        """Accumulates micro-batch `number`'s gradient. The `last` backward pass also runs the step's one reduction."""
        self._check_gradients()
        if last and self._ddp is not None:
            self._reduced = True
            loss = self._ddp(loss)
        loss.backward()
        if self._first_with_grad is None:
            self._first_with_grad = next((p for p in self.parameters if p.grad is not None), None)

    def finish(self) -> None:
        """Joins the reduction if no backward pass has, as on a rank that had no micro-batch."""
        self._check_gradients()
        if self._ddp is not None and not self._reduced:
            with torch.enable_grad():
                self._ddp(0.0).backward()

    def allreduce_input(self) -> torch.Tensor:
        """Returns flags for the trained parameters that this rank used. Call it only after a complete reduction."""
        self._interrupted = False
        used = self._tap.used[: len(self._trained)]
        return used.to("cpu", torch.float64)

    def drop_unused(self, uses: torch.Tensor) -> None:
        """Sets the gradient of parameters that no rank used to None, as in one process, so optimizers skip them."""
        for parameter, count in zip(self._trained, uses.tolist(), strict=True):
            if not count:
                parameter.grad = None

    def release(self) -> None:
        if self._ddp is not None:
            torch_private.unhook(self._ddp)
        self._ddp, self._trained, self._wrapped, self._interrupted = None, [], [], False

    def _check_gradients(self) -> None:
        if self._first_with_grad is not None and self._first_with_grad.grad is None:
            raise UsageError("Do not call zero_grad() in the inner loop: it clears gradients when it starts.")
        if self._first_with_grad is None and any(parameter.grad is not None for parameter in self.parameters):
            raise UsageError("Call step.backward(loss), not loss.backward(): it weights and reduces the gradient.")


def bucket_megabytes(parameters: list[torch.nn.Parameter]) -> Any:
    """Returns a bucket size that limits the number of tensors in a bucket, or None if DDP's default does so."""
    smallest = sum(sorted(parameter.nbytes for parameter in parameters)[:_MOST_IN_BUCKET]) / 2**20
    return smallest if len(parameters) > _MOST_IN_BUCKET and 0 < smallest < _DEFAULT_BUCKET_MEGABYTES else None


def _sum_bucket(owner: "weakref.ref[Replicas]", bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """Sums a bucket. DDP's default hook divides by the world size, which makes float16 overflow depend on that size."""
    replicas = owner()
    assert replicas
    if bucket.is_last():
        replicas._on_computed()
    return replicas._group.allreduce([bucket.buffer()]).get_future().then(lambda done: done.value()[0])


def warm_up() -> None:
    """Runs one reduction alone. A process's first takes seconds, which must not pass while its peers wait for it."""
    group = Group(dist.HashStore(), 0, 1, "127.0.0.1")
    with torch.enable_grad():
        replicas = Replicas([torch.nn.ParameterList([torch.zeros(1, device="cpu")])], lambda: None)
        replicas.begin(group, 0)
        replicas.prepare_ahead()
        replicas.finish()
    group.abort_with("Warmed up.")
