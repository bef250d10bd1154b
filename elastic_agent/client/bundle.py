"""Packs what `submit` sends to the cluster: the script's folder, and this package with what it needs."""

from __future__ import annotations

import shutil
import uuid
import zipfile
from importlib.util import find_spec
from pathlib import Path

from elastic_agent.carried import CARRIED_PACKAGES
from elastic_agent.filesync.inventory import INVENTORY_FILE
from elastic_agent.filesync.selection import Selection
from elastic_agent.protocol.spec import JobSpec

_BOTO3 = ("boto3", "botocore", "s3transfer", "jmespath", "dateutil", "six")
_BOTO3_SERVICES = {"s3", "sts", "sso", "sso-oidc", "signin"}


def pack(selection: Selection, scratch: Path) -> Path:
    archive = scratch / "working-dir.zip"
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False) as packed:
        # This also keeps Ray from taking a lone subfolder for the working folder.
        packed.writestr(INVENTORY_FILE, selection.inventory.to_json())
        for folder in selection.inventory.folders:
            packed.mkdir(folder)
        for name, file in selection.files.items():
            packed.write(file, name)
        make_unique(packed)
    return archive


def make_unique(archive: zipfile.ZipFile) -> None:
    """Ray gives equal archives one folder on a node, where two jobs would then write over each other's files."""
    archive.comment = uuid.uuid4().hex.encode()


def packages(scratch: Path, spec: JobSpec) -> list[Path]:
    folders = [_copy_package(name, scratch) for name in ("elastic_agent", "autoscaler")]
    for name in ("tenacity", *(_BOTO3 if spec.may_use_s3 else ())):
        _copy_package(name, scratch / CARRIED_PACKAGES)
    return [*folders, scratch / CARRIED_PACKAGES]


def _copy_package(name: str, into: Path) -> Path:
    def unwanted(folder: str, names: list[str]) -> set[str]:
        if Path(folder).parts[-2:] == ("botocore", "data"):  # It describes hundreds of services that jobs never use.
            return {name for name in names if Path(folder, name).is_dir()} - _BOTO3_SERVICES
        return {".git", "__pycache__"}

    spec = find_spec(name)
    assert spec and spec.origin
    if spec.submodule_search_locations is None:
        return Path(shutil.copy(spec.origin, into))
    return Path(shutil.copytree(Path(spec.origin).parent, into / name, ignore=unwanted))
