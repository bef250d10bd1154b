"""Removes a job from storage."""

from __future__ import annotations

import re
from concurrent.futures import ThreadPoolExecutor

from elastic_agent.jobstore import lease, runs
from elastic_agent.protocol.errors import ElasticError
from elastic_agent.storage import Storage
from elastic_agent.storage.locations import remove_empty_folders

# The patterns are narrow, since a job's prefix may also hold the user's files or other jobs. The runs are deleted last,
# so that a deletion which breaks off can be repeated.
_OWN = {
    "checkpoints": r"step-\d+-run\d+-gen\d+[^/]*/[^/]+",
    "synced": r"versions/\d+-\d+\.json|files/\d+-\d+-[0-9a-f]{32}",
    "outputs": r"[0-9a-f]{32}",
    "code": r"(run-\d+|packages)\.json|[0-9a-f]{64}\.zip",
    "logs": r"\d{6}-\d{12}\.jsonl",
    "metrics": r"\d{6}-\d{12}\.bin",
    "timeline": r"\d{6}-\d{12}\.json",
    "tensorboard": r"events\.out\.tfevents\.\d{6}-\d{12}",
    "runs": r"\d{6}/((run|status|fence|outputs[^/]*)\.json|lease|cut-off|probe-[0-9a-f]{32})",
}


def delete_job(storage: Storage, name: str) -> None:
    last = max(lease.runs(storage), default=0)
    if runs.is_alive(storage, last):
        raise ElasticError(f"Job {name} is still running. End it first, with `elastic-train cancel {name}`.")
    leased = lease.LeasedStorage(storage, last)  # The deletion stops if the job is submitted again meanwhile.
    keys = {folder: [key for key in storage.keys(folder) if is_own(key)] for folder in _OWN}
    for write in storage.unfinished():
        if is_own(write.key) or (not write.upload and write.key.partition("/")[0] in _OWN):
            leased.abort(write)
    # Manifests are deleted first, or what is left after an error would look like damage.
    leased.delete([key for key in keys["checkpoints"] if key.endswith("/manifest.json")])
    records = keys.pop("runs")
    with ThreadPoolExecutor(8) as pool:
        for chosen in keys.values():
            list(pool.map(leased.delete, (chosen[at : at + 100] for at in range(0, len(chosen), 100))))
    leased.delete([lease.WRITE_TEST, *sorted(records, key=lambda key: key.endswith(("/run.json", "/status.json")))])
    remove_empty_folders(storage.url, _OWN)


def is_own(key: str) -> bool:
    """Whether a key in a job's folder has the form of one that the job writes."""
    folder, _, rest = key.partition("/")
    return folder in _OWN and bool(re.fullmatch(_OWN[folder], rest))
