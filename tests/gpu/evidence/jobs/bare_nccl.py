"""One of three ranks that use torch's NCCL backend directly, with a job's settings. The last rank is the one lost.

Its argument is "kill" or "freeze" for a loss in a collective, "creation" for a loss before the communicator is made,
or "overlap" to make the next communicator while this one is in use.
"""

import os
import signal
import sys
import threading
import time
from concurrent.futures import Future
from datetime import timedelta

import torch
import torch.distributed as dist

from elastic_agent import torch_private
from elastic_agent.comm import nccl
from tests.gpu.evidence.part import REHEARSAL, record

STORY, RANK, SIZE = sys.argv[1], int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
DEVICE = torch.device("cpu" if REHEARSAL else "cuda:0")
LARGE = 2**16 if REHEARSAL else 2**24
# The stand-in for NCCL gives up a creation after TIMEOUT, and NCCL after CREATION_TIMEOUT.
TIMEOUT, CREATION_TIMEOUT = timedelta(seconds=10 if REHEARSAL else 600), 10


def note(**facts):
    if RANK == 0:
        record(**facts)
    else:
        print(facts)


def timed(function, *args):
    began = time.perf_counter()
    return function(*args), time.perf_counter() - began


def in_background(function, *args):
    def work():
        try:
            if not REHEARSAL:
                torch.cuda.set_device(DEVICE)
            future.set_result(timed(function, *args))
        except Exception as error:
            future.set_exception(error)

    future = Future()
    threading.Thread(target=work, daemon=True).start()
    return future


def meet(name):
    store.set(f"{name}/{RANK}", "")
    store.wait([f"{name}/{rank}" for rank in range(SIZE)])


def create(name, size):
    backend = torch_private.nccl_backend(dist.PrefixStore(name, store), RANK, size, TIMEOUT)
    backends.append(backend)
    check_sum(backend, size)  # torch makes the communicator in the first collective.
    return backend


def check_sum(backend, size, elements=1):
    values = torch.full((elements,), RANK + 1.0, device=DEVICE)
    backend.allreduce([values]).wait()
    assert (values == size * (size + 1) / 2).all().item(), f"A sum over {size} ranks is wrong: {values}"


def regroup():
    backend, seconds = timed(create, "survivors", SIZE - 1)
    check_sum(backend, SIZE - 1, LARGE)
    note(create_again_s=seconds)
    return backend


def lose_a_rank_in_a_collective():
    backend, seconds = timed(create, "all", SIZE)
    note(create_s=seconds)
    small = min(timed(check_sum, backend, SIZE)[1] for _ in range(10))
    large = min(timed(check_sum, backend, SIZE, LARGE)[1] for _ in range(2))
    note(small_sum_ms=1000 * small, large_sum_gb_a_second=4 * LARGE / large / 1e9)
    values = torch.ones(LARGE, device=DEVICE)
    meet("measured")
    if RANK == SIZE - 1:
        time.sleep(0.5)  # The others are in the collective by then.
        os.kill(os.getpid(), signal.SIGKILL if STORY == "kill" else signal.SIGSTOP)
    work = backend.allreduce([values])
    # As in training, one thread waits for the result while another aborts.
    waiting = in_background(lambda: (work.wait(), values[0].item()))
    time.sleep(2)
    note(still_waiting=not waiting.done(), nccl_reports=backend.get_error().name)
    note(abort_s=timed(backend.abort)[1])
    error, seconds = timed(waiting.exception)
    note(wait_ended_after_abort_s=seconds, wait_raised=error and " ".join(str(error).split())[:200])
    if not REHEARSAL:
        note(synchronize_s=timed(torch.cuda.synchronize)[1])
    return regroup()


def lose_a_rank_before_the_creation():
    if RANK == SIZE - 1:
        os.kill(os.getpid(), signal.SIGKILL)
    began, stuck = time.perf_counter(), in_background(create, "all", SIZE)
    time.sleep(1)
    backend = regroup()  # A job does not wait for the half-made communicator either.
    assert stuck.exception(), "A communicator was made without one of its ranks."
    note(creation_gave_up_s=time.perf_counter() - began, raised=" ".join(str(stuck.exception()).split())[:200])
    if not REHEARSAL:
        note(abort_half_made_s=timed(backends[0].abort)[1])
    check_sum(backend, SIZE - 1)
    return backend


def create_while_in_use():
    old = create("old", SIZE)
    usual = max(timed(check_sum, old, SIZE)[1] for _ in range(10))
    new, sums, ready = in_background(create, "new", SIZE), [], 0
    while ready < SIZE:
        flag, began = torch.full((1,), float(new.done()), device=DEVICE), time.perf_counter()
        old.allreduce([flag]).wait()
        ready = flag.item()
        sums.append(time.perf_counter() - began)
    backend, seconds = new.result()
    note(create_s=seconds, sums_meanwhile=len(sums), longest_sum_s=max(sums), longest_before_s=usual)
    meet("created")
    note(abort_idle_s=timed(old.abort)[1])
    check_sum(backend, SIZE, LARGE)
    return backend


os.environ["TORCH_NCCL_NONBLOCKING_TIMEOUT"] = str(CREATION_TIMEOUT)
nccl.survive_losses(print)
store, backends = dist.FileStore(os.environ["STORE"], -1), []  # A backend's destructor could wait for a lost rank.
if not REHEARSAL:
    torch.cuda.set_device(DEVICE)
# CUDA loads a kernel at its first use, and may wait for the whole device to do so.
assert (torch.full((LARGE,), 1.0, device=DEVICE) == 1).all().item()
meet("started")
stories = {"creation": lose_a_rank_before_the_creation, "overlap": create_while_in_use}
last = stories.get(STORY, lose_a_rank_in_a_collective)()
SIZE -= STORY != "overlap"
meet("finished")
last.abort()
os._exit(0)
