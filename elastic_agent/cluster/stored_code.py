"""What `resume` needs besides the checkpoints: the working folder, the options, and the names of the secrets."""

from __future__ import annotations

import tempfile
import zipfile
from pathlib import Path

from elastic_agent.protocol.errors import ElasticError, MissingKey
from elastic_agent.protocol.frozen import Sealed
from elastic_agent.protocol.spec import JobSpec, Run, Submission
from elastic_agent.storage import Storage, file_checksum


class StoredCode(Sealed):
    spec: JobSpec
    code_sha256: str
    env_names: tuple[str, ...]
    requirements: tuple[str, ...]


def store(storage: Storage, run: Run, submission: Submission, folder: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        with zipfile.ZipFile(archive := Path(scratch, "code.zip"), "w") as packed:
            for path in sorted(folder.rglob("*")):
                if path.is_file() and "__pycache__" not in path.relative_to(folder).parts:
                    # With no time in it, so that the same code is stored once.
                    entry = zipfile.ZipInfo(str(path.relative_to(folder)))
                    packed.writestr(entry, path.read_bytes(), zipfile.ZIP_DEFLATED, 1)
        storage.upload(_archive_key(checksum := file_checksum(archive)), archive)
    code = StoredCode(
        spec=run.spec, code_sha256=checksum, env_names=tuple(submission.env), requirements=submission.requirements
    )
    storage.put(f"code/run-{run.number:06d}.json", code.seal())


def fetch(storage: Storage, folder: Path) -> StoredCode:
    """The newest run's. Its working folder is unpacked into `folder`."""
    again = "Submit its script with the same --name and --storage."
    if not (keys := [key for key in storage.keys("code") if key.endswith(".json")]):
        raise ElasticError(f"There is no stored code in {storage.url}. Check the name and --storage. Or else: {again}")
    code = StoredCode.unseal(storage.get(keys[-1]))
    with tempfile.TemporaryDirectory() as scratch:
        try:
            storage.download(_archive_key(code.code_sha256), archive := Path(scratch, "code.zip"))
        except MissingKey:
            raise ElasticError(f"The job's code is missing from {storage.url}. {again}") from None
        if file_checksum(archive) != code.code_sha256:
            raise ElasticError(f"The job's code in {storage.url} does not match its recorded hash. {again}")
        with zipfile.ZipFile(archive) as packed:
            packed.extractall(folder)
    return code


def _archive_key(checksum: str) -> str:
    return f"code/{checksum}.zip"
