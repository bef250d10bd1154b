"""Recognises the errors that mean that memory has run out."""

from __future__ import annotations

import functools
import re
import sys
import traceback
from types import TracebackType
from typing import Literal

import torch

from elastic_agent.protocol import messages as m

# torch raises these as plain RuntimeErrors, so only the text identifies them.
_HOST = re.compile(r"DefaultCPUAllocator: can't allocate memory|std::bad_alloc")
_GPU = re.compile(r"CUDA error: out of memory|CU(BLAS|DNN)_STATUS_ALLOC_FAILED")


def exhausted(error: BaseException | None) -> Literal["GPU", "host"] | None:
    """Returns which memory ran out, if `error` or one of its causes is an out-of-memory error."""
    if error is None:
        return None
    if isinstance(error, MemoryError) or _HOST.search(str(error)):
        return "host"
    if isinstance(error, torch.OutOfMemoryError) or _GPU.search(str(error)):
        return "GPU"
    return exhausted(error.__cause__)


def failing(error: BaseException, broken: int | None) -> m.Failing:
    return m.Failing(traceback="".join(traceback.format_exception(error)), broken=broken, exhausted=exhausted(error))


@functools.cache
def advise_at_exit() -> None:
    """Adds advice to an uncaught out-of-memory error, for a script that runs without a driver to give that advice."""
    show = sys.excepthook

    def advise(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
        if memory := exhausted(error):
            error.add_note(f"The script ran out of {memory} memory. Lower micro_batch in job.steps().")
        show(kind, error, frames)

    sys.excepthook = advise
