"""The workload as one torchft replica: `python -m benchmarks.jobs.torchft_replica LIGHTHOUSE tuned|default`.

A sharded replica is torchft's HSDP: FSDP2 over the replica's own workers, each of which has a manager.
"""

import os
import signal
import sys
import threading
from datetime import timedelta

import torch
import torch.distributed as dist
from torchft import Manager, ProcessGroupGloo

from benchmarks.jobs.saving import Saves
from benchmarks.jobs.workload import Workload, note_ready, note_step


def flat_gradients(model: torch.nn.Module) -> torch.Tensor:
    """Makes all gradients views of one tensor to all-reduce. torchft's DDP wrapper crashes when a gloo peer dies."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    sizes = [parameter.numel() for parameter in parameters]
    flat = torch.zeros(sum(sizes))
    for parameter, part in zip(parameters, flat.split(sizes), strict=True):
        parameter.grad = part.view_as(parameter)
    return flat


def train(lighthouse: str, tuned: bool, terminated: threading.Event) -> None:
    work = Workload.of_this_node()
    model, optimizer, data = work.build()
    size, place = work.workers_a_node, 0
    if work.group_size:
        from benchmarks.jobs import hsdp  # Importing FSDP would slow the start of a replica that is not sharded.

        optimizer = hsdp.shard(work, model, dist.device_mesh.init_device_mesh("cpu", (size,)))
        gradients, place, store_port = hsdp.flat_gradients(model), dist.get_rank(), int(os.environ["MASTER_PORT"])
    else:
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        gradients, store_port = flat_gradients(model), store.port
    saves = Saves(model, optimizer, work.checkpoint_every)
    note_ready(model)
    first = saves.restore()  # In case no replica is left to heal from.
    # The timeout finds a silent peer, and must also leave a newcomer time to fetch the state.
    timeout = {"timeout": timedelta(seconds=max(2, 15 * work.state_bytes / 1e9))} if tuned else {}
    manager = Manager(
        group := ProcessGroupGloo(**timeout),
        saves.load,
        saves.state,
        min_replica_size=1,
        init_sync=False,
        rank=place,
        world_size=size,
        store_addr="127.0.0.1",
        store_port=store_port,
        hostname="127.0.0.1",
        lighthouse_addr=lighthouse,
        **timeout,
    )
    manager.load_state_dict({"step": first, "batches_committed": 0})
    while not terminated.is_set():
        try:
            manager.start_quorum()
            rank, world_size = manager.participating_rank(), manager.num_participants()
        except TimeoutError:
            continue
        index = manager.current_step()
        gradients.zero_()
        for batch in () if rank is None else work.share(data, index, rank * size + place, world_size * size):
            (work.loss(model, batch) * size / work.micro_batches).backward()  # FSDP averages over the replica.
        manager.allreduce(gradients, reduce_op=dist.ReduceOp.SUM).wait()
        if manager.should_commit():
            optimizer.step()
            if rank is not None and not place:  # The rank is None while a replica heals in the background.
                note_step(index, world_size, work.global_batch)
                saves.save_if_due(index + 1, rank)
        elif tuned:
            # Close the sockets, or a survivor that waits for this replica would wait for the whole timeout.
            group.abort()
    manager.shutdown()  # Before the save, so that the others do not wait for it.
    saves.save_now(manager.current_step())


if __name__ == "__main__":
    sigterm = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: sigterm.set())
    train(sys.argv[1], sys.argv[2] == "tuned", sigterm)
