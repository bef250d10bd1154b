"""A process group that can be aborted at once, even while a peer is silent."""

from __future__ import annotations

import atexit
import ctypes
import json
import socket
import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, ClassVar, NamedTuple

import torch
import torch.distributed as dist

from elastic_agent import torch_private, waits
from elastic_agent.comm import gloo_sockets, gpu_progress, nccl, tree_allreduce
from elastic_agent.comm.work import DeviceWork, HostWork, Works
from elastic_agent.protocol.errors import PeerLost
from elastic_agent.protocol.messages import NCCL_FAILED

_CONNECT_TIMEOUT = timedelta(seconds=60)
# Heartbeats detect lost peers, not this timeout. A collective may rightly wait hours for a peer that is evaluating.
_COLLECTIVE_TIMEOUT = timedelta(days=7)
# A group counts its parts' collectives with its own. Ranks differ in those, so its own round the count up to this.
_ROUND_COUNT = 2**24

_opening_listener = threading.Lock()
_open_groups: set[Group] = set()


class Parts(NamedTuple):
    """A rank's two subgroups in a job with shard groups."""

    within: Group  # The ranks that hold one copy of the model together.
    across: Group | None  # Those that hold the same shard, if there are others.


class Group(dist.ProcessGroup):
    """Uses gloo for CPU tensors and NCCL for CUDA tensors, and connects in the background.

    Gloo cannot be interrupted, so callers wait on our own work handles, all of which an abort fails at once.
    """

    # For the hang detector: the id of the group used last, and how many collectives this process has started in it.
    position: ClassVar[tuple[int, int] | None] = None
    summing: ClassVar[bool] = False  # Whether the last of them was a small all-reduce, which bypasses gloo.
    # Is given the method's name before each collective that goes to gloo or NCCL, and may refuse it.
    before_collective: ClassVar[Callable[[str], None]] = lambda method: None

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        size: int,
        address: str | None,
        on_failure: Callable[[str], None] = lambda reason: None,
        whole: Group | None = None,
    ) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg, arg-type, unused-ignore]
        self._store, self._address, self._on_failure = store, address, on_failure
        self._lock = threading.RLock()
        self._whole, self._parts = whole, dict[str, Group]()
        self._pending: set[HostWork] = set()
        self._gloo: Any = None
        self._nccl: nccl.Communicator | None = None
        self._tree = tree_allreduce.TreeAllreduce(store, rank, size)
        self._connections: set[gloo_sockets.Connection] = set()
        self._failure: str | None = None
        self._collectives = 0
        self._name = ""
        self._aborted = threading.Event()
        _open_groups.add(self)
        self._connecting = self._in_thread(self._connect)
        self._closer = threading.Thread(target=self._close_once_aborted, daemon=True)
        self._closer.start()

    @property
    def connected(self) -> bool:
        parts = [*self._parts.values()]
        return self._connecting.is_completed() and not self.aborted and all(part.connected for part in parts)

    @property
    def node(self) -> str:
        """Is the same for ranks that reach each other without the network."""
        return self._address or socket.gethostname()

    @property
    def aborted(self) -> bool:
        return self._failure is not None

    def abort_with(self, reason: str) -> bool:
        """Ends every wait on this group with PeerLost. Returns False if the group was aborted already."""
        with self._lock:
            if self.aborted:
                return False
            self._failure = reason
            self._aborted.set()
            pending, self._pending = self._pending, set()
        for work in pending:
            work.settle(reason)
        for part in [*self._parts.values()]:
            part.abort_with(reason)
        return True

    def split(self, size: int) -> Parts:
        """Divides the ranks into runs of `size`. The parts connect in the background, and end with this group."""
        (run, place), runs = divmod(self.rank(), size), self.size() // size
        across = self._part(f"across/{place}", run, runs) if runs > 1 else None
        return Parts(self._part(f"within/{run}", place, size), across)

    def _part(self, name: str, rank: int, size: int) -> Group:
        if size == self.size():
            return self
        with self._lock:
            if name not in self._parts:
                store = dist.PrefixStore(name, self._store) if size > 1 else dist.HashStore()
                self._parts[name] = Group(store, rank, size, self._address, whole=self)
                if self._failure is not None:
                    self._parts[name].abort_with(self._failure)
            return self._parts[name]

    @waits.declared("waiting")
    def wait_until_aborted(self) -> None:
        self._aborted.wait()

    def confirm(self) -> None:
        """Waits for this rank's NCCL collectives, and raises PeerLost if an abort may have spoiled their results."""
        for part in [*self._parts.values()]:
            part.confirm()
        if self._nccl is not None and not self.aborted:
            self._nccl.finish()
            if gpu_progress.current:
                gpu_progress.current.forget()
        self._check()

    def confirm_on_all_ranks(self) -> None:
        """Confirms, then waits for all ranks to: a peer's abort can end our NCCL kernel before we hear of the loss."""
        self.confirm()
        if self._nccl is not None:
            self.barrier().wait()

    def sum(self, values: torch.Tensor) -> torch.Tensor:
        """Returns the sum over all ranks. Small CPU tensors take the tree all-reduce, which is faster than gloo."""
        if not (values.is_cpu and 0 < values.nbytes <= tree_allreduce.MOST_BYTES):
            self.allreduce([total := values.clone()]).wait()
            return total
        self._begin(summing=True)
        try:
            return self._tree.sum(values)
        except OSError as error:
            self._fail(str(error))
            raise PeerLost(self._failure) from None

    def gather_rows(self, row: list[int]) -> list[list[int]]:
        """Gathers one row of integers from every rank, in rank order."""
        rows = torch.zeros(self.size(), len(row), dtype=torch.int64, device="cpu")
        rows[self.rank()] = torch.tensor(row, dtype=torch.int64, device="cpu")
        return self.sum(rows).tolist()

    def gather_vectors(self, values: torch.Tensor) -> list[torch.Tensor]:
        """Gathers one vector from every rank, in rank order. Their lengths may differ."""
        lengths = [length for (length,) in self.gather_rows([len(values)])]
        if self.size() == 1 or not any(lengths):
            return [values] * self.size()
        padded = [values.new_empty(max(lengths)) for _ in lengths]
        self.allgather([padded], [torch.cat([values, values.new_zeros(max(lengths) - len(values))])]).wait()
        return [vector[:length] for vector, length in zip(padded, lengths, strict=True)]

    def gather_bytes(self, data: bytes) -> list[bytes]:
        """Gathers every rank's bytes, which must not be empty, in rank order."""
        vectors = self.gather_vectors(torch.frombuffer(bytearray(data), dtype=torch.uint8))
        return [ctypes.string_at(vector.data_ptr(), len(vector)) for vector in vectors]

    def broadcast_from(self, tensor: torch.Tensor, root: int) -> Any:
        """Starts to overwrite the tensor with the root's, and returns the work to wait for."""
        options = dist.BroadcastOptions()
        options.rootRank = root
        return self.broadcast([tensor], options)

    def broadcast_vector(self, values: torch.Tensor, root: int) -> torch.Tensor:
        """Broadcasts the root's vector. The other ranks need not know its length, and pass any vector of its dtype."""
        length = self.gather_rows([len(values)])[root][0]
        copy = values.clone() if self.rank() == root else values.new_empty(length)
        if length:
            self.broadcast_from(copy, root).wait()
        return copy

    def broadcast_bytes(self, data: bytes, root: int) -> bytes:
        """Returns the root's bytes on every rank."""
        # torch.frombuffer refuses an empty buffer.
        received = self.broadcast_vector(torch.frombuffer(bytearray(data + b" "), dtype=torch.uint8), root)
        return ctypes.string_at(received.data_ptr(), len(received) - 1)

    def start_on_gloo(self, action: Callable[[Any], object]) -> dist.Work:
        """Calls `action` with the gloo backend on another thread, so that an abort can end a wait for its transfers."""
        self._connecting.wait()
        return self._in_thread(lambda: action(self._live_gloo()))

    def getBackendName(self) -> str:
        return "elastic"

    # DTensor finds a group by name. torch keeps the name in a group's backends, and this group registers none.
    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupName(self) -> str:
        return self._name

    def _begin(self, counted: bool = True, summing: bool = False) -> None:
        counter = self._whole or self
        counter._collectives += counted * (_ROUND_COUNT - self._collectives % _ROUND_COUNT if self._parts else 1)
        Group.position = id(counter), counter._collectives
        if counted:
            Group.summing = summing
        self._connecting.wait()
        self._check()

    def _start(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dist.Work:
        Group.before_collective(method)
        self._begin(counted=method not in ("send", "recv"))
        if device := _gpu_of(args):
            if method in ("send", "recv"):
                return self._pass_through_host(method, *args)
            return self._start_on_nccl(device, method, args, kwargs)
        inner = getattr(self._live_gloo(), method)(*args, **kwargs)
        result = args[0] if args else None
        if method not in (*_WITH_FUTURES, torch_private.GATHER_INTO_TENSOR):
            return self._in_thread(inner.wait, result)
        work = self._expect(result)
        inner.get_future().add_done_callback(lambda future: self._finish(work, future.value))
        return work

    def _start_on_nccl(
        self, device: torch.device, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> dist.Work:
        communicator = self._nccl or self._connect_nccl(device)
        self._check()
        synchronous = nccl.is_synchronous(args, kwargs)
        # FSDP2 overlaps these with computation, so do not block. No result is kept before the next confirm().
        overlapped = method in torch_private.SHARDED_COLLECTIVES and communicator.on_side_stream()
        if gpu_progress.current:
            gpu_progress.current.mark((self._whole or self)._collectives)
        inner = communicator.launch(method, args, kwargs)

        def wait() -> None:
            communicator.follow(inner)
            if not overlapped:
                communicator.drain_stream()
                if synchronous:  # Only then do all ranks wait at the same point.
                    self.confirm_on_all_ranks()
            self._check()

        return DeviceWork(inner, wait)

    def _connect_nccl(self, device: torch.device) -> nccl.Communicator:
        """Creates the communicator on first use, since creating one while another is busy can deadlock."""

        def create() -> Any:
            store = dist.PrefixStore("nccl", self._store)
            return torch_private.nccl_backend(store, self.rank(), self.size(), _COLLECTIVE_TIMEOUT)

        self.barrier().wait()  # The creation has a timeout, and a peer may still be compiling for minutes.
        self._nccl = nccl.Communicator(
            create, self.size(), device, self._aborted, lambda cause: self._fail(cause, NCCL_FAILED)
        )
        self._in_thread(self._nccl.created.wait).wait()
        return self._nccl

    def _pass_through_host(self, method: str, tensors: list[torch.Tensor], *route: int) -> dist.Work:
        """Sends or receives a CUDA tensor over gloo. NCCL would connect in this thread, which cannot be aborted."""
        copies = [tensor.detach().cpu() for tensor in tensors]
        inner = getattr(self._live_gloo(), method)(copies, *route)

        def finish() -> None:
            inner.wait()
            if method == "recv":
                tensors[0].detach().copy_(copies[0])

        return self._in_thread(finish, tensors)

    def _connect(self) -> None:
        with _opening_listener:
            before = gloo_sockets.listeners()
            device = torch_private.gloo_device(self._address)
            opened = gloo_sockets.listeners() - before
            self._tree.listen(self._address or min(opened)[0])
        self._store.set(f"listener/{self.rank()}", json.dumps(sorted(opened)))
        store = dist.PrefixStore("gloo", self._store)
        gloo = torch_private.gloo_backend(store, self.rank(), self.size(), device, _CONNECT_TIMEOUT)
        torch_private.set_timeout(gloo, _COLLECTIVE_TIMEOUT)
        self._tree.connect(_CONNECT_TIMEOUT.total_seconds())
        # These are read only now, so that all of a rank's entries travel through the store together.
        endpoints = {
            (host, port)
            for rank in range(self.size())
            for host, port in json.loads(self._store.get(f"listener/{rank}"))
        }
        connections = gloo_sockets.connections_with(endpoints)
        with self._lock:
            if not self.aborted:
                self._gloo, self._connections = gloo, connections

    def _live_gloo(self) -> Any:
        with self._lock:
            self._check()
            return self._gloo

    def _check(self) -> None:
        if self._failure is not None:
            raise PeerLost(self._failure)

    def _expect(self, result: Any) -> HostWork:
        work = HostWork(result)
        with self._lock:
            self._check()
            self._pending.add(work)
        return work

    def _in_thread(self, action: Callable[[], object], result: Any = None) -> HostWork:
        work = self._expect(result)
        threading.Thread(target=self._finish, args=(work, action), daemon=True).start()
        return work

    def _finish(self, work: HostWork, outcome: Callable[[], object]) -> None:
        try:
            outcome()
        except Exception as error:
            self._fail(str(error).partition("\n")[0])
            return
        with self._lock:
            if work not in self._pending:
                return
            self._pending.remove(work)
        work.settle(None)

    def _fail(self, cause: str, what: str = "A collective failed: ") -> None:
        if self._whole is not None:  # Whoever is woken here must find the whole group aborted.
            return self._whole._fail(cause, what)
        reason = what + cause
        if self.abort_with(reason):
            self._on_failure(reason)

    def _close_once_aborted(self) -> None:
        self._aborted.wait()
        self._tree.close()
        gloo_sockets.cut(self._connections)
        self._gloo = None  # Gloo's destructor waits for gloo's threads, so this method runs in its own thread.
        _open_groups.discard(self)


def _gpu_of(value: Any) -> torch.device | None:
    if isinstance(value, list | tuple):
        return next(filter(None, map(_gpu_of, value)), None)
    return value.device if isinstance(value, torch.Tensor) and value.is_cuda else None


def _collective(method: str) -> Callable[..., dist.Work]:
    def start(group: Group, *args: Any, **kwargs: Any) -> dist.Work:
        return group._start(method, args, kwargs)

    return start


def _one_by_one(method: str) -> Callable[..., dist.Work]:
    def start(group: Group, outputs: list[torch.Tensor], inputs: list[torch.Tensor], *options: Any) -> dist.Work:
        return Works([group._start(method, (*pair, *options), {}) for pair in zip(outputs, inputs, strict=True)])

    return start


_WITH_FUTURES = ("allreduce", "allgather", "broadcast", "barrier", "reduce", "gather", "scatter")
_WITHOUT_FUTURES = ("allreduce_coalesced", "alltoall", "alltoall_base", "reduce_scatter", "send", "recv")
COLLECTIVES = (*_WITH_FUTURES, *_WITHOUT_FUTURES, *torch_private.BACKEND_METHODS, *torch_private.COALESCED_METHODS)
for _name in _WITH_FUTURES + _WITHOUT_FUTURES:
    setattr(Group, _name, _collective(_name))
for _name, _method in torch_private.BACKEND_METHODS.items():
    setattr(Group, _name, _collective(_method))
for _name, _method in torch_private.COALESCED_METHODS.items():
    setattr(Group, _name, _one_by_one(_method))


@atexit.register
def _close_all() -> None:
    """Closes all groups, since a thread that returns from gloo or NCCL during Python's shutdown crashes the process."""
    groups = list(_open_groups)
    for group in groups:
        group.abort_with("The process is exiting.")
    deadline = time.monotonic() + 2
    for group in groups:
        group._closer.join(max(0, deadline - time.monotonic()))
    nccl.wait_for_aborts()


def own_row(group: Group, values: Sequence[float], width: int) -> torch.Tensor:
    """Returns a flat table that is zero except for this rank's row. Summing it over the ranks gathers all the rows."""
    table = torch.zeros(group.size(), width, dtype=torch.float64, device="cpu")
    table[group.rank(), : len(values)] = torch.tensor(values, dtype=torch.float64, device="cpu")
    return table.flatten()
