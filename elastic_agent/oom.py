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

# These come as plain RuntimeErrors.
_HOST = re.compile(r"DefaultCPUAllocator: can't allocate memory|std::bad_alloc")
_GPU = re.compile(r"CUDA error: out of memory|CU(BLAS|DNN)_STATUS_ALLOC_FAILED")


def exhausted(error: BaseException | None) -> Literal["GPU", "host"] | None:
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
    """For a script with no driver to do so."""
    show = sys.excepthook

    def advise(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
        if memory := exhausted(error):
            error.add_note(f"The script ran out of {memory} memory. Lower micro_batch in job.steps().")
        show(kind, error, frames)

    sys.excepthook = advise
