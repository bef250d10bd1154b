"""Begins a run somewhere other than the job's newest checkpoint: at another job's (--from) or an older one (--step)."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from elastic_agent.checkpoint import catalog, keeping
from elastic_agent.filesync import catalog as versions
from elastic_agent.jobstore.history import series
from elastic_agent.jobstore.lease import LeasedStorage
from elastic_agent.protocol.errors import DamagedCheckpoint, ElasticError, MissingKey
from elastic_agent.protocol.history import Rewind
from elastic_agent.protocol.manifest import FILES, CheckpointId, Manifest, Marks, Shard
from elastic_agent.protocol.spec import JobSpec, Run, Start, StepChoice
from elastic_agent.protocol.versions import Files, Tree, Version, VersionInfo
from elastic_agent.storage import Storage, job_storage
from elastic_agent.storage.fence import GoingBack, read_fence

# What a job has copied from another is stored as the work of a run 0.
COPIED = 0
_COPIED_METRICS = f"metrics/{COPIED:06d}-"
_PART_BYTES, _COPIES_AT_ONCE = 2**24, 8


@dataclasses.dataclass(frozen=True)
class Branch:
    """Where a run is to begin. Making one reads storage and changes nothing."""

    origin: Start | None  # What the job began from, or is about to.
    copy: tuple[Storage, CheckpointId] | None = None
    discards_copy: bool = False
    go_back_to: CheckpointId | None = None


def plan(storage: Storage, spec: JobSpec, location: str, before: Run | None, trained: bool) -> Branch:
    """Raises if the options name a checkpoint that cannot be used. `trained` says that a run has got past step 0."""
    start, origin = spec.start_from, before.origin if before else None
    if not (start or origin or spec.go_back_to is not None):
        return Branch(None)
    line, whole = catalog.committed(storage), catalog.whole(catalog.attempts(storage), read_fence(storage))
    has_own = any(each.run != COPIED for each in whole) or any(each.has_save for each in versions.read(storage)[0])
    # The same command again resumes the job, whatever has become of the other job since.
    repeated = origin and before and start in (origin, before.spec.start_from)
    if has_own:
        resumes = bool(repeated or (origin and start == Start(job=origin.job)))
    else:
        resumes = bool(repeated and origin and line and line[0].step == origin.step)
    if start and not resumes:
        if start.job == spec.name:
            raise ElasticError("--from begins a new job, so it needs another --name. To go back in a job, use --step.")
        if has_own:
            began = f"began from {origin}" if origin else "has trained already"
            raise ElasticError(
                f"Job {spec.name} {began}, so it cannot begin from {start}. Choose another --name, or leave out --from "
                "to resume it."
            )
        if spec.go_back_to is not None:
            raise ElasticError(f"--step goes back in a job that exists. For a new job, write --from {start.job}@STEP.")
        source = job_storage(location, start.job)
        chosen = _usable(source, start.job, start.step, "the STEP of --from")
        return Branch(Start(job=start.job, step=chosen.step), (source, chosen), discards_copy=True)
    if spec.go_back_to is not None:
        return Branch(origin, go_back_to=_usable(storage, spec.name, spec.go_back_to, "--step"))
    if origin and not (start or has_own or trained):
        # The copy may have been refused as unfit. It is given up only if it is not the last one.
        others = catalog.committed(job_storage(location, origin.job))
        if not line or any(each.step == origin.step for each in others):
            return Branch(None, discards_copy=True)
    return Branch(origin)


def going_back(storage: Storage, run: int, to: CheckpointId) -> GoingBack:
    return GoingBack(run=run, to=to, held=tuple(catalog.whole(catalog.attempts(storage), read_fence(storage))))


def list_files_of(storage: Storage, run: int, checkpoint: CheckpointId) -> None:
    """Makes `download` give a checkpoint's files. A finished job's stay until the run has a checkpoint of its own."""
    lists = versions.Catalog(storage, run)
    if (stored := lists.versions()[0]) and not stored[0].final:
        info = VersionInfo(run=run, number=0, has_save=False, resumable=False, trained=True)
        lists.commit(info.model_copy(update={"adapted": stored[0].adapted}), Tree(checkpoint=checkpoint))


def discard_copy(storage: Storage) -> None:
    for checkpoint, keys in catalog.attempts(storage).items():
        if checkpoint.run == COPIED:
            catalog.delete(storage, keys)
    storage.delete(key for key in storage.keys("metrics") if key.startswith(_COPIED_METRICS))


def copy(source: Storage, checkpoint: CheckpointId, storage: LeasedStorage) -> None:
    """Copies a checkpoint with its files and its metrics, so that the new job needs nothing of the old one."""
    try:
        manifest, files = _contents(source, checkpoint)
        # A script with several loops needs the checkpoints with which the earlier ones ended.
        old = [*(catalog.read_manifest(source, end) for end in manifest.marks.loop_ends), manifest]
        ids = [
            each.checkpoint.model_copy(update={"run": COPIED, "generation": at, "serial": min(checkpoint.serial, 1)})
            for at, each in enumerate(old)
        ]
        objects = {
            catalog.key_of(each.checkpoint, shard.file): (catalog.key_of(own, shard.file), shard.size)
            for each, own in zip(old, ids, strict=True)
            for shard in each.shards
        }
        # The frozen rows of all of them go into the last one's folder, where pruning finds them.
        shared = {shard.file: shard.size for each in old for shard in each.shared_files}
        moved = {file: catalog.shared_file(ids[-1], file) for file in shared}
        for file, size in shared.items():
            objects[catalog.key_of(checkpoint, file)] = catalog.key_of(checkpoint, moved[file]), size
        objects |= {file.key: (versions.new_key(COPIED, 0, 0), file.size) for file in files.values() if file.key}
        with ThreadPoolExecutor(_COPIES_AT_ONCE) as pool:
            list(pool.map(lambda key: _copy_object(source, key, storage, *objects[key]), objects))
    except (DamagedCheckpoint, MissingKey) as error:
        raise ElasticError(
            f"The checkpoint at step {checkpoint.step} in {source.url} could not be copied whole: {error}. "
            "If that job is still running, it may have replaced the checkpoint. Choose a step that it keeps."
        ) from error
    history = map(source.get, series.keys(source, checkpoint))
    for number, data in enumerate(itertools.chain(history, [series.encode([Rewind(0, checkpoint.step, True)])])):
        storage.put(f"{_COPIED_METRICS}{number:012d}.bin", data)
    files = {path: each.model_copy(update={"key": each.key and objects[each.key][0]}) for path, each in files.items()}
    for at, (each, own) in enumerate(zip(old, ids, strict=True)):
        storage.put(catalog.key_of(own, FILES), Version(run=COPIED, number=0, trained=True, files=files).seal())
        if catalog.key_of(each.checkpoint, catalog.CONTINUED) in source.keys(f"checkpoints/{each.checkpoint.folder}"):
            storage.put(catalog.key_of(own, catalog.CONTINUED), b"")
        # The old job's best value says nothing of other settings or data.
        marks = Marks(time=each.marks.time, loop_ends=tuple(ids[:at]))
        shards = tuple(_with_files(shard, moved) for shard in each.shards)
        catalog.commit(storage, Manifest(checkpoint=own, layout=each.layout, shards=shards, marks=marks))


def _with_files(shard: Shard, moved: dict[str, str]) -> Shard:
    fields = shard.model_dump()
    for piece in (piece for rows in fields["frozen"] for piece in rows["pieces"]):
        piece["file"] = moved[piece["file"]]
    return Shard.model_validate(fields)


def _copy_object(source: Storage, key: str, storage: LeasedStorage, target: str, size: int) -> None:
    """`size` may be too small for an object that holds many small files."""

    def parts() -> Iterator[bytes]:
        for offset in itertools.count(0, _PART_BYTES):
            yield (part := source.get_range(key, offset, _PART_BYTES))
            storage.renew()  # The driver's own renewals begin only after the copy.
            if len(part) < _PART_BYTES:
                return

    storage.put_chunks(target, parts(), size)


def _usable(storage: Storage, name: str, step: StepChoice | None, option: str) -> CheckpointId:
    chosen = keeping.choose(storage, name, step, option)
    with contextlib.suppress(DamagedCheckpoint):
        if catalog.looks_sound(storage, chosen, catalog.attempts(storage)):
            _contents(storage, chosen)
            return chosen
    raise ElasticError(
        f"The checkpoint at step {chosen.step} of job {name} is damaged. "
        f"Choose another from `elastic-train checkpoints {name}`."
    )


def _contents(storage: Storage, checkpoint: CheckpointId) -> tuple[Manifest, Files]:
    return catalog.read_manifest(storage, checkpoint), versions.Catalog(storage).files(Tree(checkpoint=checkpoint))
