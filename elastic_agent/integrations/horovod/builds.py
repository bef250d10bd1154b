"""Answers Horovod's questions about its build, such as `nccl_built()`, for the installed torch."""

from __future__ import annotations

import torch
import torch.distributed as dist


def nccl_built() -> bool:
    return dist.is_nccl_available()


def cuda_built() -> bool:
    return torch.version.cuda is not None


def rocm_built() -> bool:
    return torch.version.hip is not None


def _yes() -> bool:
    return True


def _no() -> bool:
    return False


gloo_built = gloo_enabled = _yes
mpi_built = mpi_enabled = mpi_threads_supported = ddl_built = ccl_built = _no
