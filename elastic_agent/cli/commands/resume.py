"""`resume`: submits a job again from the code and options in its storage, and asks for what was never stored."""

from __future__ import annotations

import getpass
import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from elastic_agent.cli.commands.submit import JobPackage
from elastic_agent.cli.render.display import complain
from elastic_agent.client import options
from elastic_agent.filesync import revision
from elastic_agent.filesync.inventory import Inventory
from elastic_agent.filesync.patterns import Patterns
from elastic_agent.filesync.selection import Selection, abridged, grouped
from elastic_agent.jobstore import run_changes, stored_code
from elastic_agent.packages.reading import Reader
from elastic_agent.protocol.errors import ElasticError
from elastic_agent.protocol.spec import FUNCTION_MODULE, Submission
from elastic_agent.storage import job_storage


def stored_package(
    name: str,
    storage: str,
    workers: str | None,
    env: dict[str, str],
    scratch: Path,
    working_dir: Path = Path(),
    without: Sequence[str] = (),
    notify: str | None = None,
    down: bool = False,
) -> JobPackage:
    """The stored code is unpacked into `scratch`. Files that were never stored come from `working_dir`."""
    code, before = stored_code.fetch(job_storage(storage, name), scratch, complain)
    if code.spec.script == FUNCTION_MODULE:
        raise ElasticError(
            f"Job {name} was submitted as a function, which is not stored. "
            "To resume it, call elastic_agent.submit() again with the same name and storage."
        )
    changes: dict[str, object] = {"name": name, "storage": storage}  # The job may have been copied elsewhere.
    if workers is not None:
        changes |= zip(("min_workers", "max_workers", "world_sizes"), options.workers(workers), strict=True)
    dropped = Patterns(without)
    private = [file for file in before.private if not dropped.matches(file, False)]
    if not before.origin:  # An earlier release stored the private files too.
        working_dir = scratch
    missing = [variable for variable in code.env_names if variable not in env]
    if sys.stdin.isatty():
        while (lacking := _lacking(private, working_dir, before)) and (
            answer := input(f"Folder that holds {lacking} (Enter to stop): ").strip()
        ):
            working_dir = Path(answer).expanduser()
        if not lacking:
            env, missing = env | {variable: getpass.getpass(f"Value of {variable}: ") for variable in missing}, []
    _refuse_if_lacking(missing, _lacking(private, working_dir, before), working_dir, before)
    webhook = options.webhook(_ask_for_webhook() if code.notifies and notify is None else notify)

    fingerprints = revision.Fingerprints()
    left_out = {top: entry for top, entry in before.left_out.items() if not dropped.matches(top, True)}
    now = before.model_copy(
        update={
            "private": {file: fingerprints.of_file(file, working_dir / file) for file in private},
            "origin": before.origin or str(Path.cwd()),
            "left_out": left_out,
            "env": fingerprints.of_env(env),
            "key_id": fingerprints.key_id if private or env else "",
        }
    )
    spec = code.spec.model_copy(update=changes)
    submission = Submission(
        spec=spec,
        env=env,
        requirements=tuple(_current_form(code.requirements)),
        finds_requirements=code.finds_requirements,
        notify=webhook,
        down=down,
    )
    known = before if before.key_id == now.key_id else run_changes.with_fingerprints_of(now, before)
    if (known.private, known.env) != (now.private, now.env):
        submission = revision.revised(submission, now)
    files = {file: scratch / file for file in before.public} | {file: working_dir / file for file in private}
    return JobPackage(submission, Selection(scratch, files, now))


def _current_form(lines: Sequence[str]) -> Iterator[str]:
    """Earlier releases stored pip's options as they were typed."""
    for line in lines:
        yield from Reader(Path()).lines([line], Path()) if re.match(r"-\w|--[\w-]+=|--editable", line) else [line]


def _ask_for_webhook() -> str | None:
    """A job trains the same without its webhook, so the lack of one does not stop it from resuming."""
    if sys.stdin.isatty():
        return getpass.getpass("URL for --notify (Enter for none): ").strip() or None
    complain("Warning: the job's --notify URL is never stored, so this run posts nothing. Give resume --notify URL.")
    return None


def _lacking(private: list[str], folder: Path, inventory: Inventory) -> str:
    return abridged(grouped((file for file in private if not (folder / file).is_file()), inventory))


def _refuse_if_lacking(variables: list[str], files: str, folder: Path, inventory: Inventory) -> None:
    needs = []
    if variables:
        flags = " ".join(f"--env {shlex.quote(variable)}=..." for variable in variables)
        needs.append(f"Values given with --env are never stored. Give them again: {flags}")
    if files:
        needs.append(
            f"Ignored, secret and linked files are never stored, and {folder.absolute()} lacks {files}. "
            f"Give --working-dir a folder that has them; the job was submitted from {inventory.origin}. "
            "For any that the script does not need, add --without PATTERN."
        )
    if needs:
        raise ElasticError("\n".join(needs))
