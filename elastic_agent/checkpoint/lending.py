"""Lets a background thread read the state of a step boundary while the next forward and backward passes run.

Those passes seldom write to parameters or optimizer state, so large ones are not copied at the boundary. But a script
may write to them at any time and in ways that torch does not count, such as through `.data`. So a checksum is taken at
the boundary, and whatever the reader has read must be verified against it.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch

from elastic_agent import waits
from elastic_agent.checkpoint.fingerprint import checksum, is_plain

SMALL = 2**16  # Copying this much costs no more than its checksum.
# A larger buffer is copied to host memory, since its GPU may have no room for it.
_LARGEST_CLONED = 2**24


class Torn(Exception):
    """The script wrote to a lent tensor before it was read. `args[0]` is the tensor's index in the loan."""


class Loan:
    """Tensors as they were at a step boundary. Training waits before its next update until the reader has left."""

    def __init__(self, lender: Lender, tensors: Sequence[torch.Tensor], volatile: Callable[[torch.Tensor], bool]):
        self._lender = lender
        self.tensors = [each.detach() for each in tensors]
        self.ended = threading.Event()
        self.waited = 0.0  # How many seconds training has waited for the reader.
        self._checksums: dict[int, torch.Tensor] = {}
        for index, values in enumerate(self.tensors):
            if values.nbytes > SMALL and not volatile(values):
                self._checksums[index] = checksum(values)
            else:
                self.tensors[index] = values.to(values.device if values.nbytes <= _LARGEST_CLONED else "cpu", copy=True)
        gpus = {each.device for each in self.tensors if each.is_cuda}
        self._boundary = {gpu: torch.cuda.current_stream(gpu).record_event() for gpu in gpus}

    @contextlib.contextmanager
    def reading(self) -> Iterator[list[torch.Tensor]]:
        """Gives the tensors to the reader's thread, once. Leaving the block ends the loan, even after an error.

        In the block, a GPU's work goes to a side stream. All of it has finished when the block is left.
        """
        try:
            with contextlib.ExitStack() as stack:
                for gpu, boundary in self._boundary.items():
                    stream = _side_stream(gpu)
                    stream.wait_event(boundary)
                    stack.enter_context(torch.cuda.device(gpu))  # A new thread's current device would be GPU 0.
                    stack.enter_context(torch.cuda.stream(stream))
                    stack.callback(stream.synchronize)
                self._fetch_checksums()
                yield self.tensors
        finally:
            self.tensors = []
            self.ended.set()

    def verify(self, index: int, copy: torch.Tensor) -> None:
        """Raises `Torn` unless a finished copy of a tensor has the boundary's values. It works after the block too.

        Pass the copy and not the lent tensor, which the script may have changed and then put back.
        """
        if index in self._checksums and not torch.equal(checksum(copy).cpu(), self._checksums[index]):
            self._lender.writes_early = True
            raise Torn(index)

    def _fetch_checksums(self) -> None:
        for gpu in self._boundary:
            if sums := {index: each for index, each in self._checksums.items() if each.device == gpu}:
                on_host = torch.cat([*sums.values()]).cpu().split([len(each) for each in sums.values()])
                self._checksums.update(zip(sums, on_host, strict=True))


class Lender:
    """Makes the loans of one training thread."""

    def __init__(self) -> None:
        self.buffers: Callable[[], Iterable[torch.Tensor]] | None = None
        self.writes_early = False  # A loan has been torn.
        self._loans: list[Loan] = []

    @property
    def lends(self) -> bool:
        """Whether training may go on during a read. If not, the reader must finish at the boundary."""
        return self.buffers is not None and not self.writes_early

    @contextlib.contextmanager
    def serving(self, buffers: Callable[[], Iterable[torch.Tensor]]) -> Iterator[None]:
        """Surrounds a loop that calls `recall` before each update. `buffers` gives what forward passes write to."""
        self.buffers = buffers
        try:
            yield
        finally:
            self.buffers = None

    def lend(self, tensors: Sequence[torch.Tensor]) -> Loan:
        """Call it at a step boundary, with plain tensors or views of them. Some thread must then enter `reading`."""
        buffers = {each.untyped_storage().data_ptr() for each in (self.buffers or tuple)() if is_plain(each)}
        self._loans.append(loan := Loan(self, tensors, lambda each: each.untyped_storage().data_ptr() in buffers))
        return loan

    def recall(self) -> None:
        """Waits for all readers. Call it before anything is expected to write to the state."""
        while self._loans:
            loan, began = self._loans.pop(), time.monotonic()
            with waits.declared("waiting"):
                loan.ended.wait()
            loan.waited = time.monotonic() - began


@functools.cache
def _side_stream(gpu: torch.device) -> torch.cuda.Stream:
    """torch hands out the streams of a small pool in turn, so a new one for each loan would at times be NCCL's."""
    return torch.cuda.Stream(gpu)
