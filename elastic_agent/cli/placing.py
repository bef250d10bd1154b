"""Moves downloaded files to their place, unless that would overwrite something else."""

from __future__ import annotations

import filecmp
import os
import shutil
from pathlib import Path

from elastic_agent.filesync.selection import abridged
from elastic_agent.protocol.errors import ElasticError


def place(fetched: Path, target: Path, force: bool) -> list[Path]:
    """Every file is checked before any is moved, so that a refusal leaves the target as it was."""
    files = sorted(path.relative_to(fetched) for path in fetched.rglob("*") if path.is_file())
    for folder in {target / parent for file in files for parent in file.parents}:
        if os.path.lexists(folder) and not folder.is_dir():
            raise ElasticError(f"{folder} is a file, where the job has a folder. Move it, or give another --output.")
    for path in (target / file for file in files):
        if path.is_dir():
            raise ElasticError(f"{path} is a folder, where the job has a file. Move it, or give another --output.")
    new = [file for file in files if not _same(fetched / file, target / file)]
    if not force and (clashes := [str(target / file) for file in new if os.path.lexists(target / file)]):
        raise ElasticError(
            f"The job's files differ from {abridged(clashes)}, so nothing was written. "
            "Add --force to overwrite, or give another --output."
        )
    for path in {(target / file).parent for file in new}:
        if not os.access(nearest := next(up for up in (path, *path.absolute().parents) if up.exists()), os.W_OK):
            raise ElasticError(f"You may not write in {nearest}, so nothing was written. Give another --output.")
    for file in new:
        (path := target / file).parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f".download-{os.getpid()}")  # A move between disks is a copy, which may break off.
        try:
            shutil.move(fetched / file, partial)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    return [target / file for file in files]


def _same(fetched: Path, local: Path) -> bool:
    if not local.is_file():
        return False
    filecmp.clear_cache()  # The cache trusts sizes and modification times.
    return filecmp.cmp(fetched, local, shallow=False)
