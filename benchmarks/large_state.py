"""`make bench-large`: time and peak memory to save, restore and transfer a state through MinIO, at two sizes.

One rank saves, so its shard is the whole state. Three quarters of that are one tensor. Needs Linux and `minio`.
"""

import argparse
import contextlib
import mmap
import os
import re
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import boto3
import psutil
import torch
import torch.distributed as dist
from boto3.s3.transfer import TransferConfig

from benchmarks.ranks import run_together
from elastic_agent.checkpoint import catalog, restore, shards, tree
from elastic_agent.checkpoint.staging import Staging
from elastic_agent.comm.process_group import Group
from elastic_agent.protocol.manifest import CheckpointId, Manifest
from elastic_agent.recovery import state_transfer
from elastic_agent.storage import job_storage
from tests.rig.s3 import CREDENTIALS, s3_server

BUCKET, WIDTH = "large", 1024
CHECKPOINT = CheckpointId(run=1, generation=1, step=1)
UPLOAD, RESTORE, RAW_UP, RAW_DOWN = "Upload, 1 rank", "Restore, 1 of 2 ranks reads", "boto3 upload", "boto3 download"
# A stage fails when its cost grows by more than this factor times the growth of the state.
TOLERANCE = 1.2


class Figure(NamedTuple):
    seconds: float
    peak: int


class Rank:
    """One process of the benchmark. It takes part in each stage, and records its time and peak memory."""

    def __init__(self, rank: int, world_size: int, size: int, store: str) -> None:
        torch.set_num_threads(1)
        self.rank, self.size, self.storage = rank, size, job_storage(f"s3://{BUCKET}", "job")
        self.group = Group(dist.FileStore(store, world_size), rank, world_size, "127.0.0.1")
        self.figures: dict[str, Figure] = {}
        self._idle = memory("VmRSS")

    @contextlib.contextmanager
    def measuring(self, stage: str) -> Iterator[None]:
        self.group.gather_rows([0])
        Path("/proc/self/clear_refs").write_text("5")  # Resets the kernel's record of peak memory.
        began = time.monotonic()
        yield
        self.group.gather_rows([0])
        self.figures[stage] = Figure(time.monotonic() - began, memory("VmHWM") - self._idle)

    def save(self) -> None:
        rows = self.size // (4 * WIDTH)
        counts = [rows * 3 // 4, *[rows // 120] * 30]
        state, staging = tree.split([pattern(index, 0, count) for index, count in enumerate(counts)]), Staging()
        with self.measuring("Pause for the first save"):
            snapshot = shards.take_snapshot(state, 0, 1, staging)
        with self.measuring(UPLOAD):
            shard = shards.write_shard(self.storage, CHECKPOINT, snapshot)
            catalog.commit(self.storage, Manifest(checkpoint=CHECKPOINT, layout=state.layout, shards=(shard,)))
        with self.measuring("Pause for the next save"):
            shards.take_snapshot(state, 0, 1, staging)
        print(f"Largest tensor {state.tensors[0].nbytes / 1e9:.2f} GB, shard {shard.size / 2**30:.2f} GiB", flush=True)

    def restore_replicas(self) -> None:
        with self.measuring(RESTORE):
            state = restore.read_state(self.storage, CHECKPOINT) if self.rank == 0 else None
        with self.measuring("Transfer to the other"):
            if state:
                state_transfer.send_state(self.group, [0], state)
            else:
                state = state_transfer.receive_state(self.group, [0])
        for index, tensor in enumerate(state.tensors):
            check(index, 0, tensor)

    def restore_own_rows(self) -> None:
        with self.measuring("Restore, 3 ranks read rows"):
            manifest, wanted = catalog.read_manifest(self.storage, CHECKPOINT), []
            for index, entry in enumerate(manifest.layout.tensors):
                first, last = (entry.shape[0] * part // self.group.size() for part in (self.rank, self.rank + 1))
                wanted.append(shards.RowRange(index, first, last - first))
            tensors = restore.read_rows(self.storage, manifest, wanted)
        for rows, tensor in zip(wanted, tensors, strict=True):
            check(rows.tensor, rows.first, tensor)

    def use_boto3_alone(self) -> None:
        client, config = boto3.client("s3"), TransferConfig(preferred_transfer_client="classic")
        with mmap.mmap(-1, self.size, flags=mmap.MAP_PRIVATE) as source:
            torch.frombuffer(source, dtype=torch.uint8).fill_(1)
            with self.measuring(RAW_UP):
                client.upload_fileobj(source, BUCKET, "job/raw", Config=config)
        with mmap.mmap(-1, self.size, flags=mmap.MAP_PRIVATE) as target, self.measuring(RAW_DOWN):
            client.download_fileobj(BUCKET, "job/raw", target, Config=config)


def memory(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def pattern(tensor: int, first_row: int, rows: int) -> torch.Tensor:
    numbers = torch.arange(first_row, first_row + rows, dtype=torch.int32)[:, None] * 31 + tensor
    return numbers + torch.arange(WIDTH, dtype=torch.int32)


def check(tensor: int, first_row: int, values: torch.Tensor) -> None:
    for number, block in enumerate(values.split(1000)):
        if not torch.equal(block, pattern(tensor, first_row + 1000 * number, len(block))):
            raise AssertionError(f"Tensor {tensor} came back with other values.")


def take_part(work: Callable[[Rank], None], rank: int, world_size: int, size: int, store: str) -> dict[str, Figure]:
    work(process := Rank(rank, world_size, size, store))
    return process.figures


def run(work: Callable[[Rank], None], world_size: int, size: int, scratch: str) -> dict[str, Figure]:
    """Runs `work` on every rank, and returns the highest figures of any rank for each stage."""
    store = f"{scratch}/{work.__name__}-{size}"
    found = run_together([partial(take_part, work, rank, world_size, size, store) for rank in range(world_size)])
    return {stage: Figure(*map(max, zip(*(each[stage] for each in found), strict=True))) for stage in found[0]}


def measure(size: int, scratch: str) -> dict[str, Figure]:
    storage, figures = job_storage(f"s3://{BUCKET}", "job"), {}
    for work, world_size in ((Rank.save, 1), (Rank.restore_replicas, 2), (Rank.restore_own_rows, 3)):
        figures |= run(work, world_size, size, scratch)
    storage.delete(storage.keys("checkpoints"))
    figures |= run(Rank.use_boto3_alone, 1, size, scratch)
    storage.delete(["raw"])
    return figures


def report(sizes: list[float], small: dict[str, Figure], large: dict[str, Figure]) -> list[str]:
    """Prints the table, and returns the stages whose cost grew faster than the state."""
    growth, columns = sizes[1] / sizes[0], "".join(f"{size:>8g} GB" for size in sizes) + f"{'Ratio':>8}"
    print(f"\n{'':28}{'Time':>30}{'Peak memory of a rank':>30}\n{'':28}{columns}{columns}")
    steep = []
    for stage in small:
        (short, low), (long, high) = small[stage], large[stage]
        times = f"{short:9.2f} s{long:9.2f} s{long / short:8.1f}"
        print(f"{stage:28}{times}{low / 1e9:8.2f} GB{high / 1e9:8.2f} GB{high / low:8.1f}")
        if stage not in (RAW_UP, RAW_DOWN) and max(long / short, high / low) > TOLERANCE * growth:
            steep.append(stage)
    print(f"\nA linear ratio is {growth:.1f}. Memory includes the state, and leaves out what the idle process held.")
    up, down = (large[raw].seconds / large[ours].seconds for raw, ours in ((RAW_UP, UPLOAD), (RAW_DOWN, RESTORE)))
    print(f"At {sizes[1]:g} GB, an upload runs at {up:.2f} of boto3's rate, and a restore at {down:.2f}.")
    return steep


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=float, nargs=2, default=[0.6, 6.0], metavar="GB")
    sizes = sorted(parser.parse_args().sizes)
    if not shutil.which("minio"):
        sys.exit("This benchmark needs `minio` on the PATH.")
    if psutil.virtual_memory().available < (needed := 2 * sizes[1] + 1.5) * 1e9:
        sys.exit(f"This benchmark needs {needed:g} GB of free memory. Give smaller --sizes.")
    if shutil.disk_usage(tempfile.gettempdir()).free < (needed := 3 * sizes[1]) * 1e9:
        sys.exit(f"This benchmark needs {needed:g} GB in {tempfile.gettempdir()}. Set TMPDIR, or give smaller --sizes.")
    for name in [name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")]:
        del os.environ[name]
    with tempfile.TemporaryDirectory() as scratch, s3_server(Path(scratch, "minio")) as endpoint:
        os.environ.update(CREDENTIALS, AWS_ENDPOINT_URL=endpoint, AWS_DEFAULT_REGION="us-east-1")
        boto3.client("s3").create_bucket(Bucket=BUCKET)
        small, large = (measure(int(size * 1e9), scratch) for size in sizes)
    if steep := report(sizes, small, large):
        sys.exit(f"These grew faster than the state: {'; '.join(steep)}.")


if __name__ == "__main__":
    main()
