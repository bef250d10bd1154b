"""A group's NCCL communicator, from its creation to its abort. docs/reference/nccl.md gives the reasons."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from elastic_agent.protocol.errors import PeerLost

ABORT_DEADLINE = 15.0
_ERROR_POLL = 0.1
_LAUNCH_TIMEOUT = 1.0

_SETTINGS = {
    # torch's watchdog and its monitor must not kill the process, nor poll a store that is gone.
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_DESYNC_DEBUG": "0",
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_PROPAGATE_ERROR": "0",
    # After an error the watchdog sleeps four times this long, holding a lock that every collective needs.
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "0",
    # With blocking waits, torch starts no watchdog to notice NCCL's own errors.
    "TORCH_NCCL_BLOCKING_WAIT": "0",
}

_in_use: list[Communicator] = []
_all_pairs = False
_restart: Callable[[str], None] = lambda reason: None  # noqa: E731


def survive_losses(restart: Callable[[str], None]) -> None:
    """Configures NCCL to survive a lost peer. `restart` is called, on any thread, if the GPU becomes unusable."""
    global _restart
    _restart = restart
    os.environ.update(_SETTINGS)
    connect_at_creation()
    # torch releases a half-created communicator only after this many seconds.
    os.environ.setdefault("TORCH_NCCL_NONBLOCKING_TIMEOUT", "120")


def connect_at_creation() -> None:
    """Has communicators connect as they are created, on a thread that training need not wait for after an abort.

    NCCL reads this setting once, so call it before the process's first communicator.
    """
    os.environ["NCCL_RUNTIME_CONNECT"] = "0"


def connect_all_pairs() -> None:
    """Has each new communicator connect for all-to-alls, which NCCL would otherwise do where no abort can end it."""
    global _all_pairs
    _all_pairs = True


def wait_for_aborts() -> None:
    """Waits until aborted communicators have left the GPU, and restarts the process if the GPU no longer works."""
    for communicator in [each for each in _in_use if each.aborted.is_set()]:
        communicator.thread.join(ABORT_DEADLINE + _LAUNCH_TIMEOUT)
        with _restarting_on_errors():
            # Kernels that were queued behind an aborted collective have run on garbage, which can trip an assertion.
            torch.cuda.synchronize(communicator.device)
        with contextlib.suppress(ValueError):  # Another thread may have waited too.
            _in_use.remove(communicator)


class Communicator:
    """An NCCL communicator, with one thread that creates it, polls it for errors and aborts it.

    An abort ends the running collectives without an error, and leaves garbage in their outputs.
    """

    def __init__(
        self,
        create: Callable[[], Any],
        size: int,
        device: torch.device,
        aborted: threading.Event,
        fail: Callable[[str], None],
    ) -> None:
        self.device, self.aborted, self._fail = device, aborted, fail
        self.created = threading.Event()  # Also set when the creation has failed.
        self._backend: Any = None
        self._latest: Any = None
        self._launching = threading.Lock()
        self.thread = threading.Thread(target=self._run, args=(create, size), daemon=True)
        self.thread.start()

    def launch(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Starts a collective on NCCL's own stream, so that when the latest one has finished, all of them have."""
        for options in _options(args, kwargs):
            options.asyncOp = True
        with self._failing_on_errors(), self._launching:
            if self.aborted.is_set():
                raise PeerLost("The group was aborted.")
            work = self._latest = getattr(self._backend, method)(*args, **kwargs)
            return work

    def follow(self, work: Any) -> None:
        """Makes the current stream wait for the collective."""
        with self._failing_on_errors():
            work.wait()

    def finish(self) -> None:
        """Blocks the host until every collective that was launched so far has finished."""
        latest, self._latest = self._latest, None
        if latest is not None:
            self.follow(latest)
            self.drain_stream()

    def drain_stream(self) -> None:
        # A plain synchronize() spins, and a rank that spins looks busy to the hang detector.
        event = torch.cuda.Event(blocking=True)
        event.record(torch.cuda.current_stream(self.device))
        event.synchronize()

    def on_side_stream(self) -> bool:
        return bool(torch.cuda.current_stream(self.device) != torch.cuda.default_stream(self.device))

    @contextlib.contextmanager
    def _failing_on_errors(self) -> Iterator[None]:
        try:
            yield
        except dist.DistError as error:
            if not self.aborted.is_set():
                torch.cuda.current_stream(self.device).query()  # Raises the script's own CUDA error, if there is one.
            self._fail(_one_line(error))
            raise PeerLost(_one_line(error)) from error

    def _run(self, create: Callable[[], Any], size: int) -> None:
        try:
            torch.cuda.set_device(self.device)
            wait_for_aborts()  # An abort waits for the whole device, which would include this communicator's kernels.
            torch.cuda.empty_cache()  # NCCL cannot take its buffers from torch's cache.
            self._backend = create()
            # The first collective waits for the creation while it holds a lock that abort() needs, so run it here.
            self._latest = self._backend.allreduce([torch.zeros(1, device=self.device)])
            if _all_pairs:
                received, sent = torch.zeros(2, size, device=self.device)
                self._latest = self._backend.alltoall_base(received, sent, [], [], dist.AllToAllOptions())
        except Exception as error:
            self._fail(_one_line(error))
        if self.aborted.is_set():
            self.created.set()
            # Training never waited for this communicator and may be far ahead by now, so the abort needs no deadline.
            with contextlib.suppress(RuntimeError):
                self._abort()
            return
        # Start this thread now, since Python 3.12 starts none once the process is exiting.
        threading.Thread(target=self._limit_abort, daemon=True).start()
        _in_use.append(self)
        self.created.set()
        while not self.aborted.wait(_ERROR_POLL):
            if (status := self._backend.get_error().name) != "SUCCESS":
                self._fail(f"NCCL reports {status}.")
        with _restarting_on_errors():
            self._abort()

    def _limit_abort(self) -> None:
        self.aborted.wait()
        self.thread.join(ABORT_DEADLINE)
        if self.thread.is_alive():
            _restart(f"NCCL's abort took over {ABORT_DEADLINE:g} s.")

    def _abort(self) -> None:
        # An abort frees what a launch is using, so wait for the launch. Wait only briefly, since the launch may be
        # stuck behind the kernel that the abort will end.
        if self._launching.acquire(timeout=_LAUNCH_TIMEOUT):
            self._launching.release()
        backend, self._backend, self._latest = self._backend, None, None
        if backend is not None:
            backend.abort()
        with self._launching:  # A launch that stays stuck blocks training, so the abort's deadline must cover it.
            pass


def is_synchronous(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether the caller of a collective will wait for it at once."""
    return any(not options.asyncOp for options in _options(args, kwargs))


def _options(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    return [each for each in (*args, *kwargs.values()) if hasattr(each, "asyncOp")]


@contextlib.contextmanager
def _restarting_on_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        _restart(f"Its GPU failed when NCCL was aborted: {str(error).partition(chr(10))[0]}")
        raise


def _one_line(error: Exception) -> str:
    """Keeps all lines of the message, since NCCL names the cause in the last one."""
    return " ".join(str(error).split())
