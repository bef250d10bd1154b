"""Measures a three-rank checkpoint: its cost against `dcp.async_save`, and its rates to MinIO against boto3's."""

import contextlib
import dataclasses
import functools
import io
import json
import os
import shutil
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import boto3
import torch
import torch.distributed as dist
from boto3.s3.transfer import TransferConfig
from botocore.config import Config

from benchmarks.jobs import checkpointing
from benchmarks.jobs.checkpointing import PERIOD, Timed
from benchmarks.jobs.workload import NODES, NOTES, WORKLOAD, Workload
from benchmarks.ranks import meet, run_together
from benchmarks.systems.base import RunFailed
from elastic_agent.checkpoint import catalog, restore, shards, tree
from elastic_agent.checkpoint.staging import Staging
from elastic_agent.protocol.manifest import CheckpointId, Manifest
from elastic_agent.storage import job_storage
from tests.rig.s3 import CREDENTIALS, s3_server
from tests.rig.stage import Stage

_BUCKET = "bench"
_WIDER = 1.825  # Makes the 10M-parameter model's state 400 MB.
# The CRT client ignores a custom endpoint.
_TRANSFER = TransferConfig(preferred_transfer_client="classic")
# These match elastic-train's own client, so that boto3 is not slowed by computing checksums.
_CLIENT = Config(
    request_checksum_calculation="when_required",
    response_checksum_validation="when_required",
    s3={"payload_signing_enabled": False},
)
Times = dict[tuple[str, str], list[float]]


def pauses(work: Workload, events: int, scratch: Path) -> Iterator[tuple[str, str, float]]:
    """Trains with each system in fresh processes. Ours has its real driver and agents, and both write to a folder."""
    work = _widened(work)
    for event in range(events):
        (folder := scratch / f"pause-{event}").mkdir()
        found = {"ours": _train_ours(work, folder)}
        found["async_save"] = run_together([functools.partial(_train_ddp, work, folder, rank) for rank in range(NODES)])
        shutil.rmtree(folder)
        for system, ranks in found.items():
            for number, (pause, lost) in enumerate(costs(ranks)):
                yield "first " * (number == 0) + "pause", system, pause
                yield "first " * (number == 0) + "lost", system, lost


def costs(ranks: Sequence[Sequence[Timed]]) -> Iterator[tuple[float, float]]:
    """Yields each save's longest pause on any rank, and the time that its steps took beyond those without a save."""
    steps = [Timed(*map(max, zip(*each, strict=True))) for each in zip(*ranks, strict=True)]
    quiet = [each for index, each in enumerate(steps) if index > 2 and index % PERIOD and not each.saving]
    for first in range(PERIOD, len(steps), PERIOD):
        if not steps[first].saving or steps[first + PERIOD - 1].saving:
            raise RunFailed(f"The save at step {first} did not begin then, or took more than {PERIOD} steps.")
        span = [each.seconds for each in steps[first : first + PERIOD] if each.saving]
        pause = steps[first].paused - statistics.median(each.paused for each in quiet)
        yield pause, sum(span) - len(span) * statistics.mean(each.seconds for each in quiet)


def _widened(work: Workload) -> Workload:
    return dataclasses.replace(work, width=round(work.width * _WIDER))


def _train_ours(work: Workload, folder: Path) -> list[list[Timed]]:
    stage, nodes = Stage(folder), "abcdefgh"[:NODES]
    stage.node_env = {node: {WORKLOAD: work.to_json(), NOTES: str(folder)} for node in nodes}
    with contextlib.redirect_stdout(io.StringIO()):
        result = stage.run(checkpointing.__file__, nodes=nodes, min_workers=NODES, checkpoint_every=0.01)
    if result.state != "succeeded":
        raise RunFailed(f"The job has {result.state}: {result.reason}")
    return [[Timed(*each) for each in json.loads((folder / f"{rank}.json").read_text())] for rank in range(NODES)]


def _train_ddp(work: Workload, folder: Path, rank: int) -> list[Timed]:
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=NODES)
    return list(checkpointing.with_async_save(work, folder / "dcp"))


def rates(work: Workload, events: int, scratch: Path) -> Iterator[tuple[str, str, float]]:
    if not shutil.which("minio"):
        raise RunFailed("This part needs `minio` on the PATH.")
    with s3_server(scratch / "minio") as endpoint:
        os.environ.update(CREDENTIALS, AWS_ENDPOINT_URL=endpoint, AWS_DEFAULT_REGION="us-east-1")
        boto3.client("s3").create_bucket(Bucket=_BUCKET)
        ranks = [functools.partial(_Rank.run, work, events, scratch, rank) for rank in range(NODES)]
        for key, figures in run_together(ranks)[0].items():
            yield from ((*key, figure) for figure in figures)


class _Rank:
    def __init__(self, work: Workload, scratch: Path, rank: int) -> None:
        dist.init_process_group("gloo", f"file://{scratch}/store", rank=rank, world_size=NODES)
        self._rank, self._staging = rank, Staging()
        work = _widened(work)
        self._model, self._optimizer, data = work.build()
        work.loss(self._model, data[:1]).backward()
        self._optimizer.step()
        self._figures: Times = defaultdict(list)

    @classmethod
    def run(cls, work: Workload, events: int, scratch: Path, number: int) -> Times:
        rank = cls(work, scratch, number)
        for _ in range(1 + events):
            rank.move()
        return {key: figures[1:] for key, figures in rank._figures.items()}  # The first time warms up.

    def move(self) -> None:
        """Measures MB/s. Each rank uploads a third, and one rank restores the whole, as after losing every node."""
        storage, client = job_storage(f"s3://{_BUCKET}", "job"), boto3.client("s3", config=_CLIENT)
        checkpoint, snapshot = CheckpointId(run=1, generation=1, step=1), self._snapshot()
        third = b"".join(copy.data for _, copy in snapshot.copies)
        size = sum(tensor.nbytes for tensor in tree.split(self._state()).tensors)
        with self._moving("upload", "ours", size):
            dist.all_gather_object(stored := [None] * NODES, shards.write_shard(storage, checkpoint, snapshot))
            if self._rank == 0:
                catalog.commit(storage, Manifest(checkpoint=checkpoint, layout=snapshot.layout, shards=tuple(stored)))
        with self._moving("upload", "boto3", size):
            client.upload_fileobj(io.BytesIO(third), _BUCKET, f"job/raw/{self._rank}", Config=_TRANSFER)
        with self._moving("restore", "ours", size):
            if self._rank == 0:
                restored = restore.read_state(storage, checkpoint)
        with self._moving("restore", "boto3", size):
            for rank in range(NODES) if self._rank == 0 else ():
                client.download_fileobj(_BUCKET, f"job/raw/{rank}", io.BytesIO(), Config=_TRANSFER)
        if self._rank == 0:
            torch.testing.assert_close(restored.tensors, tree.split(self._state()).tensors, rtol=0, atol=0)
            storage.delete([*storage.keys("checkpoints"), *storage.keys("raw")])

    def _state(self) -> dict[str, object]:
        return {"model": self._model.state_dict(), "optimizer": self._optimizer.state_dict()}

    def _snapshot(self) -> shards.Snapshot:
        return shards.take_snapshot(tree.split(self._state()), self._rank, NODES, self._staging)

    @contextlib.contextmanager
    def _moving(self, measure: str, system: str, size: int) -> Iterator[None]:
        meet()
        began = time.perf_counter()
        yield
        meet()
        self._figures[measure, system].append(size / 1e6 / (time.perf_counter() - began))
