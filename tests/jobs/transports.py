"""`transports.py SCRIPT ARGS` runs a job with points at NCCL's creation, error check and abort.

TRANSPORT is "nccl", "gloo" for a stand-in that sends CUDA tensors over gloo, or "cpu" for that stand-in with no GPU.
"""

import contextlib
import contextvars
import os
import runpy
import sys
import threading
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from points import point, sessions, trace
from torch.utils._pytree import tree_leaves, tree_map_only

from elastic_agent import torch_private
from elastic_agent.comm import gpu_progress, nccl, process_group
from elastic_agent.comm.process_group import Group
from elastic_agent.recovery import gpu_check

TRANSPORT = os.environ["TRANSPORT"]
_kept = []  # Gloo's destructor would wait for a silent peer.
_wedged = threading.Event()
_on_host = contextvars.ContextVar("on_host", default=False)


class Event:
    """Stands in for a CUDA event, which a wedged GPU never reaches."""

    cuda_event, reached = 0, False

    def __init__(self, blocking=False):
        pass

    def record(self, stream):
        self.reached = not _wedged.is_set()

    def synchronize(self):
        if not self.reached:
            threading.Event().wait()

    wait = synchronize


def mark(self, collective, original=gpu_progress.GpuProgress.mark):
    """On "wedge", the GPU never gets to this collective, though the host launches it and all that follow."""
    if point("launching") == "wedge":
        _wedged.set() if TRANSPORT == "cpu" else torch.cuda._sleep(2**50)
    original(self, collective)


class StandIn:
    """Fails as NCCL does: a collective that has lost a peer waits for an abort, which ends it with junk."""

    def __init__(self, store, rank, size, timeout):
        device = torch_private.gloo_device("127.0.0.1")
        self._gloo = torch_private.gloo_backend(store, rank, size, device, timeout)
        self._lock, self._open, self._status = threading.Lock(), [], "SUCCESS"
        _kept.append(self._gloo)

    def get_error(self):
        return SimpleNamespace(name=self._status)

    def abort(self):
        for end in list(self._open):
            end(junk=True)

    def __getattr__(self, method):
        def start(*args):
            copies = tree_map_only(torch.Tensor, lambda tensor: tensor.detach().to("cpu", copy=True), args)
            pairs = [pair for pair in zip(*map(tree_leaves, (args, copies)), strict=True) if torch.is_tensor(pair[0])]
            future = torch.futures.Future(devices=[pairs[0][0].device] if pairs[0][0].is_cuda else None)
            inner = Event() if _wedged.is_set() else getattr(self._gloo, method)(*copies)

            def end(junk):
                with self._lock:
                    if end in self._open:
                        self._open.remove(end)
                        for tensor, copy in pairs:
                            tensor.data.fill_(77) if junk else tensor.data.copy_(copy)
                        future.set_result([tensor for tensor, _ in pairs])

            def wait():
                try:
                    inner.wait()
                except RuntimeError:
                    self._status = "COMM_ERROR"
                else:
                    end(junk=False)

            self._open.append(end)
            threading.Thread(target=wait, daemon=True).start()
            return SimpleNamespace(wait=future.wait, is_completed=future.done, get_future=lambda: future)

        return start


class WithPoints:
    def __init__(self, *args):
        self._in_set_up = args[2] == 1 and not (sessions and hasattr(sessions[-1], "group"))
        if point("checking" if self._in_set_up else "creating") == "fail":
            raise torch.distributed.DistBackendError("NCCL error: unhandled system error\nLast error:\nNo interface.")
        self._backend = _create(*args)
        trace(**{"checked" if self._in_set_up else "communicator": args[2]})

    def abort(self):
        answer = None if self._in_set_up else point("aborting")
        self._backend.abort()
        if answer == "poison" and TRANSPORT == "cpu":
            nccl.torch.cuda.synchronize.side_effect = RuntimeError("CUDA error: device-side assert triggered")
        elif answer == "poison":
            with contextlib.suppress(RuntimeError):
                torch._assert_async(torch.zeros((), device="cuda"))

    def get_error(self):
        answer = None if self._in_set_up else point("polling")
        return SimpleNamespace(name=answer) if answer else self._backend.get_error()

    def __getattr__(self, name):
        return getattr(self._backend, name)


def on_host(method):
    """Marks a method whose collectives carry the library's own CPU tensors, which a real job never gives to NCCL."""

    def marked(*args, **options):
        token = _on_host.set(True)
        try:
            return method(*args, **options)
        finally:
            _on_host.reset(token)

    return marked


def gpu_of(args):
    """Pretends that every tensor is on a GPU, except in the methods that `on_host` has marked."""
    return torch.device("cpu") if args and not _on_host.get() else None


_create = torch_private.nccl_backend if TRANSPORT == "nccl" else StandIn
torch_private.nccl_backend = WithPoints
gpu_progress.GpuProgress.mark = mark
nccl.ABORT_DEADLINE = float(os.environ.get("ABORT_DEADLINE", nccl.ABORT_DEADLINE))
if TRANSPORT == "cpu":
    cuda = mock.Mock()
    cuda.default_stream = cuda.current_stream
    nccl.torch, process_group._gpu_of = SimpleNamespace(cuda=cuda, zeros=torch.zeros), gpu_of
    gpu_progress.torch = SimpleNamespace(cuda=mock.Mock(Event=Event))
    gpu_progress._driver, gpu_check._is_gpu = mock.Mock, lambda device: True
    Group.sum, Group.broadcast_vector = on_host(Group.sum), on_host(Group.broadcast_vector)
sys.argv = sys.argv[1:]
runpy.run_path(str(Path(__file__).parent / sys.argv[0]), run_name="__main__")
