"""The checkpoint that agents commit among themselves once they are cut off from the head.

Each agent stores a report beside its worker's shard, and whichever then finds the reports of all ranks commits.
A script that saves for itself takes no part, since only the driver can tell that such a save is whole.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from elastic_agent.checkpoint import catalog
from elastic_agent.filesync.catalog import Catalog
from elastic_agent.jobstore import runs
from elastic_agent.jobstore.lease import LeasedStorage
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.base import Sealed
from elastic_agent.protocol.errors import UNEQUAL_STATE, ElasticError, StorageError
from elastic_agent.protocol.manifest import CheckpointId, Manifest
from elastic_agent.protocol.versions import Tree
from elastic_agent.storage import Storage

# Ray ends a node about this long after its agents count as cut off.
_DEADLINE = 40.0
_POLL = 0.5
# This request number is the same on every agent, is above any of the driver's, and fits the step-boundary sync.
_ORDER = m.Save(request=2**31 - 1, halt=True)


class ShardReport(Sealed):
    """What an agent stores beside a shard. `tree` is the newest state of the job's files that it has heard of."""

    saved: m.ShardSaved
    tree: Tree


class LastCheckpoint:
    """Follows all of an agent's messages, since the driver may have died before it handled the last of them."""

    def __init__(self, run: int) -> None:
        self._run = run
        self._tree = Tree()
        self._saved: m.ShardSaved | None = None
        self._halts = {_ORDER.request}
        self._ordered = self._entered = 0  # The last generation that was ordered, and the last that was entered.
        self._group_size = self._saved_group_size = 0  # In the last generation, and in that of the last shard.
        self._can_save = False
        self._news = asyncio.Event()

    def note(self, message: m.Message) -> None:
        """Takes both the driver's orders and the agent's reports."""
        match message:
            case m.Generation():
                self._ordered, self._group_size, self._can_save = message.number, message.group_size, True
            case m.Depart():
                self._ordered, self._can_save = message.generation, True
            case m.Entered():
                self._entered, self._can_save = message.generation, True
            case m.Attached(attached=True):
                self._ordered, self._entered, self._can_save = message.generation, message.generation, True
                self._saved = None  # Steps follow the final checkpoint of an earlier training.
            case m.Broken() if message.generation != self._entered:
                return  # Only a planned generation has failed, and training goes on.
            case m.Broken() | m.Suspend() | m.Exited() | m.Ended(saved=None) | m.Attached():
                self._can_save = False
            case m.Save(halt=True):
                self._halts.add(message.request)
            case m.TreeGiven(tree=tree) | m.FilesNoted(tree=tree):
                self._tree = tree
            case (m.ShardSaved() as saved) | m.Ended(saved=m.ShardSaved() as saved):
                if not self._saved or saved.checkpoint.order >= self._saved.checkpoint.order:
                    self._saved, self._saved_group_size = saved, self._group_size
            case _:
                return
        self._news.set()

    async def save(self, storage: Storage, tell_worker: Callable[[m.Message], None]) -> str:
        """Returns a sentence on the outcome. The worker must stay alive until then, since its peers may need it."""
        if not self._ordered:
            return "It had no part in a training loop, so it saved nothing."
        tell_worker(_ORDER)
        leased, trouble = LeasedStorage(storage, self._run), "not every rank stored its shard"
        reported: m.ShardSaved | None = None
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_DEADLINE):
                while True:
                    self._news.clear()
                    saved, hopeless = self._saved, not self._can_save
                    report = ShardReport(saved=saved, tree=self._tree) if saved and saved != reported else None
                    try:
                        committed = await asyncio.to_thread(self._advance, leased, saved, report)
                    except StorageError as error:
                        trouble = f"it {error}"
                    except ElasticError as error:
                        return f"It saved no last checkpoint. {error}"
                    else:
                        reported = saved
                        if saved and committed and self._stands_at(saved):
                            return f"The last checkpoint is at step {saved.checkpoint.step}."
                        if hopeless:
                            return "Its script could take no further checkpoint."
                    with contextlib.suppress(TimeoutError):
                        async with asyncio.timeout(_POLL):
                            await self._news.wait()
        return f"It saw no last checkpoint within {_DEADLINE:g} s: {trouble}."

    def _stands_at(self, saved: m.ShardSaved) -> bool:
        """Tells whether no step can follow the checkpoint, which is so after a halt and at the end of the loop."""
        return saved.checkpoint.generation == self._entered and (saved.checkpoint.final or saved.request in self._halts)

    def _advance(self, storage: LeasedStorage, saved: m.ShardSaved | None, report: ShardReport | None) -> bool:
        """Stores the report and commits if it can. Returns whether storage has this checkpoint or a newer one."""
        self._check_still_wanted(storage)
        if not saved:
            return False
        checkpoint, size = saved.checkpoint, saved.world_size
        if any(each.order >= checkpoint.order for each in catalog.committed(storage)):
            return True
        keys = [catalog.key_of(checkpoint, f"report-{rank}-of-{size}.json") for rank in range(size)]
        if report:
            storage.put(keys[saved.rank], report.seal())
        if not set(keys) <= set(storage.keys(f"checkpoints/{checkpoint.folder}")):
            return False
        with ThreadPoolExecutor(8) as pool:
            reports = list(map(ShardReport.unseal, pool.map(storage.get, keys)))
        if not m.replicas_agree([report.saved for report in reports], self._saved_group_size):
            return False  # The replicas differed. The ranks repair that before the checkpoint at which they halt.
        _commit(storage, checkpoint, reports)
        return True

    def _check_still_wanted(self, storage: LeasedStorage) -> None:
        """Raises if the job has moved on. A driver that is only waiting for nodes can still use the checkpoint."""
        storage.confirm()
        status = runs.read_run_status(storage, self._run)
        if status and status.ended:
            raise ElasticError("The run has ended.")
        if status and status.state == "running" and status.generation > self._ordered:
            raise ElasticError("The job has gone on without it.")


def _commit(storage: LeasedStorage, checkpoint: CheckpointId, reports: list[ShardReport]) -> None:
    """Several agents and the driver may all commit, since each writes the same manifest to the byte."""
    first = reports[0].saved
    if not first.layout or any(report.saved.layout_digest != first.layout_digest for report in reports):
        raise ElasticError(UNEQUAL_STATE)
    runs.announce_cut_off(storage, checkpoint.run)
    positions = dict(report.saved.files for report in reports if report.saved.files)
    tree = max((report.tree for report in reports), key=lambda tree: tree.serial).up_to(positions)
    Catalog(storage, checkpoint.run).commit_with(checkpoint, tree)
    shards = tuple(report.saved.shard for report in reports)
    catalog.commit(storage, Manifest(checkpoint=checkpoint, layout=first.layout, shards=shards, marks=first.marks))
