"""Has a worker prove its GPU and NCCL before any peer depends on it. control/gpus.py acts on the verdicts."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import torch.distributed as dist

from elastic_agent import oom, waits
from elastic_agent.comm import gpu_progress, nccl
from elastic_agent.comm.process_group import Group
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.spec import ScriptSetup

# A new cloud node reads CUDA's libraries from a disk that is still being fetched, which can take minutes.
DEADLINE = 300.0
# A script that has just been killed, of this job or another, holds the GPU and its memory until it is gone.
_BUSY_FOR, _BUSY_POLL = 60.0, 1.0
_BUSY = re.compile("busy or unavailable|out of memory")
_NCCL_MEMORY = re.compile("out of memory|Failed to CUDA (calloc|malloc)")
_HARDWARE_FAULT = re.compile(r"CUDA error: uncorrectable (ECC|NVLink) error.*")
_NVIDIA = "0x10de"
_NO_GPU = "It has a GPU that its torch cannot use, so it trains on the CPU."

Send = Callable[[m.Message], None]


def claim(setup: ScriptSetup, send: Send) -> torch.device:
    """Returns an in-place worker's device. It never returns if that should be a GPU, and CUDA does not work."""
    if not setup.gpu:
        return torch.device("cpu")
    if _is_only_declared():
        send(m.Warn(text=_NO_GPU))
        return torch.device("cpu")
    with _proving("CUDA", send):
        device = _select(int(os.environ.get("LOCAL_RANK", 0)))
        send(m.HasGpu(memory=torch.cuda.get_device_properties(device).total_memory))
    return device


def prove(device: torch.device, setup: ScriptSetup, send: Send) -> None:
    """Ends an in-place worker's set-up, and never returns if the node is unfit. It then watches the GPU's progress.

    This also loads cuBLAS and NCCL, which would otherwise happen in the first step, while the peers wait.
    """
    if gpu_progress.current or not _is_gpu(device):
        return
    torch.zeros((), device=device).item()  # An error that the script's set-up has left behind is not the node's.
    with _proving("CUDA", send):
        _multiply(device)
    if setup.run.spec.max_workers != 1:
        with _proving("NCCL", send):
            _reduce_alone(device)
    send(m.GpuChecked())
    gpu_progress.GpuProgress(device).start()


def check_in_child(visible: str) -> Callable[[], m.GpuChecked]:
    """Starts to check a GPU, and returns a function that waits for the verdict.

    This process must leave CUDA alone, since its script may yet fork, or change the settings of CUDA and NCCL. For the
    same reason, and because the script may not use NCCL at all, a failure of NCCL is not certain to matter.
    """
    if _is_only_declared():
        return lambda: m.GpuChecked(problem="it has no GPU, and its torch has no CUDA", certain=False)
    reading, writing = os.pipe()
    if not (pid := os.fork()):
        try:
            os.environ["CUDA_VISIBLE_DEVICES"] = visible
            for each in _verdicts():
                os.write(writing, each.encode())
        finally:
            os._exit(0)
    os.close(writing)

    def verdict() -> m.GpuChecked:
        deadline = time.monotonic() + DEADLINE
        while not os.waitpid(pid, os.WNOHANG)[0]:
            if time.monotonic() > deadline:
                os.kill(pid, signal.SIGKILL)
                break
            time.sleep(0.02)
        os.set_blocking(reading, False)  # A process that is stuck in the GPU's driver outlives the kill.
        with open(reading, "rb") as pipe:
            lines = (pipe.read() or _failed("CUDA", "it crashed or hung").encode()).splitlines()
        last = m.decode(lines[-1])
        assert isinstance(last, m.GpuChecked)
        return last

    return verdict


def report(verdict: m.GpuChecked, send: Send) -> None:
    """Sends the verdict. An unfit worker then waits to be released, since its exit would count as the script's."""
    send(verdict)
    if verdict.problem and verdict.certain:
        with waits.declared("waiting"):
            threading.Event().wait()


def restart_if_faulty(error: BaseException, send: Send) -> None:
    if fault := _HARDWARE_FAULT.match(str(error)):
        restart(send, f"Its GPU is faulty: {fault[0]}")


def restart(send: Send, reason: str) -> None:
    """Kills this process, which counts as a loss and not as a failure. An orderly exit would wait for the GPU."""
    send(m.Warn(text=f"{reason.rstrip('.')}. Its script restarts."))
    os.kill(os.getpid(), signal.SIGKILL)


def _verdicts() -> Iterator[m.GpuChecked]:
    """The last one holds. Each stage begins with the one for a process that does not get through it."""
    library = "CUDA"
    try:
        yield _failed(library, "it crashed or hung")
        device = _multiply_once_free()
        library = "NCCL"
        yield _failed(library, "it crashed or hung", certain=False)
        nccl.survive_losses(lambda reason: None)
        _reduce_alone(device)
        yield m.GpuChecked()
    except Exception as error:
        yield _failed(library, error, certain=library == "CUDA")


def _multiply_once_free() -> torch.device:
    deadline = time.monotonic() + _BUSY_FOR
    while True:
        try:
            _multiply(device := _select(0))
            return device
        except RuntimeError as error:
            if not (oom.exhausted(error) or _BUSY.search(str(error))) or time.monotonic() > deadline:
                raise
        time.sleep(_BUSY_POLL)


@contextlib.contextmanager
def _proving(library: str, send: Send) -> Iterator[None]:
    timer = threading.Timer(DEADLINE, send, [_failed(library, f"it gave no answer in {DEADLINE:g} s")])
    timer.daemon = True
    timer.start()
    try:
        yield
    except Exception as error:
        if oom.exhausted(error):  # The script's set-up has filled the memory.
            raise
        if _NCCL_MEMORY.search(str(error)):  # Likewise. As a PeerLost, it would be taken for a loss.
            raise torch.OutOfMemoryError(f"The GPU has no memory left for NCCL: {error}") from None
        report(_failed(library, error), send)
    finally:
        timer.cancel()


def _select(index: int) -> torch.device:
    torch.cuda.init()  # Unlike `is_available`, this raises the cause.
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _multiply(device: torch.device) -> None:
    ones = torch.ones(8, 8, dtype=torch.float32, device=device)
    if (total := (ones @ ones).sum().item()) != 512:
        raise ArithmeticError(f"a product of matrices adds up to {total}, and not to 512")


def _reduce_alone(device: torch.device) -> None:
    """Takes a communicator of one rank through its whole life, in the way that a generation would."""
    group = Group(dist.HashStore(), 0, 1, "127.0.0.1")
    group.allreduce([torch.ones(8, dtype=torch.float32, device=device)]).wait()
    group.confirm()
    group.abort_with("Checked.")
    nccl.wait_for_aborts()


def _failed(library: str, cause: object, certain: bool = True) -> m.GpuChecked:
    text = " ".join(str(cause).removeprefix(m.NCCL_FAILED).split())[:1000].rstrip(".")
    return m.GpuChecked(problem=f"{library} does not work with torch {torch.__version__}: {text}", certain=certain)


def _is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def _is_only_declared() -> bool:
    """Whether only Ray's resources say that there is a GPU, as on a cluster that rehearses a job on CPUs."""
    if torch.version.cuda or torch.version.hip or os.path.exists("/dev/nvidiactl"):
        return False
    return all(vendor.read_text().strip() != _NVIDIA for vendor in Path("/sys/bus/pci/devices").glob("*/vendor"))
