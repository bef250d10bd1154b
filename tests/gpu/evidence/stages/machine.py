"""Records what the other stages ran on. It also takes the time of torch's first import off them."""

import os
import platform
import shutil
import subprocess
import time

import psutil
import torch
import torch._dynamo

import elastic_agent.runner.script  # noqa: F401 (fails here, and not in every worker, if a package is missing)
from tests.gpu.evidence.part import REHEARSAL, record


def run(part, folder):
    record(python=platform.python_version(), torch=torch.__version__, kernel=platform.release())
    free = {
        "free_memory_gb": psutil.virtual_memory().available / 1e9,
        "free_disk_gb": shutil.disk_usage(folder)[2] / 1e9,
    }
    record(cores=len(os.sched_getaffinity(0)), **free)
    if REHEARSAL:
        return
    if shutil.which("nvidia-smi"):
        subprocess.run(["nvidia-smi"], check=False)
    began = time.perf_counter()
    assert torch.ones(8, device="cuda").sum().item() == 8
    record(gpu=torch.cuda.get_device_name(), gpu_gb=torch.cuda.mem_get_info()[1] / 1e9, cuda=torch.version.cuda)
    record(cuda_start_s=time.perf_counter() - began, nccl=".".join(map(str, torch.cuda.nccl.version())))
