"""Makes this process compute the same bits each time, and describes what those bits still depend on."""

from __future__ import annotations

import contextlib
import os
import platform
import re
from pathlib import Path

import torch
import torch.utils.deterministic

from elastic_agent import torch_private
from elastic_agent.protocol.arithmetic import Arithmetic

# With these variables, the libraries choose other kernels.
_CPU_VARIABLES = ("MKL_CBWR", "MKL_ENABLE_INSTRUCTIONS", "ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA")
_GPU_VARIABLES = ("CUBLAS_WORKSPACE_CONFIG", "NVIDIA_TF32_OVERRIDE", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE")


def choose_repeatable_kernels(warn_only: bool = False) -> None:
    """With `warn_only`, an operation that has no deterministic kernel still runs."""
    torch.use_deterministic_algorithms(True, warn_only=warn_only)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.backends.cudnn.benchmark = False


def pin() -> None:
    """Call it before the set-up, which computes too. A sum on the CPU is cut into one part for each thread."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.set_num_threads(1)
    torch_private.compile_alike_whatever_came_before()
    choose_repeatable_kernels()


def describe(device: torch.device) -> Arithmetic:
    """A GPU's job depends on the CPU's instruction set too, since initial weights and data are computed there."""
    software = {
        "torch": torch.__version__,
        "the number of threads": str(torch.get_num_threads()),
        "the CPU's instruction set": f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}",
    }
    variables: tuple[str, ...] = _CPU_VARIABLES
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        # Slices of one card, and some variants of it, have its name but fewer multiprocessors.
        model, variables = f"the {gpu.name} with {gpu.multi_processor_count} SMs", variables + _GPU_VARIABLES
        software["cuDNN"] = str(torch.backends.cudnn.version())
    else:
        model = _cpu_model()
    return Arithmetic(device=model, settings=software | {name: os.environ.get(name, "unset") for name in variables})


def _cpu_model() -> str:
    """Math libraries choose their kernels by the maker and the generation, which a virtual CPU's name may not show."""
    with contextlib.suppress(OSError):
        first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
        fields = re.findall(r"^(?:vendor_id|cpu family|model|CPU implementer|CPU part)\s*: (.*)$", first, re.MULTILINE)
        return f"CPU model {'-'.join(fields) or platform.machine()}"
    return f"CPU model {platform.machine()}"
