"""Packs a script or function, and starts it as a job."""

from __future__ import annotations

import logging
import os
import sys
import sysconfig
import tempfile
import zipfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

import ray

from autoscaler import ray_private
from elastic_agent.agent import payload
from elastic_agent.client import bundle, options, paths
from elastic_agent.client.connecting import connect, has_own_cluster
from elastic_agent.client.handle import Handle
from elastic_agent.driver import lookup
from elastic_agent.filesync import revision, selection
from elastic_agent.packages.reading import Reader
from elastic_agent.protocol.errors import ElasticError
from elastic_agent.protocol.spec import FUNCTION_MODULE, Submission
from elastic_agent.storage.environment import default_storage

Target = str | os.PathLike[str] | Callable[..., object]


@dataclass(frozen=True)
class Packed:
    """All that a job needs from the submitting machine, so that it can be started from another."""

    submission: Submission
    archive: bytes
    objects: payload.Payload
    runtime_env: dict[str, Any]

    def start(self) -> Handle:
        spec = self.submission.spec
        with tempfile.TemporaryDirectory() as scratch:
            (archive := Path(scratch, "working-dir.zip")).write_bytes(self.archive)
            with zipfile.ZipFile(archive, "a") as packed:
                bundle.make_unique(packed)
            modules = bundle.packages(Path(scratch), spec)
            uploaded = ray_private.upload_code(archive, modules, scratch)
        try:
            driver = lookup.start(self.submission, self.objects, runtime_env=self.runtime_env | uploaded)
            return Handle(driver, spec, self.objects)
        except ray.exceptions.RayError as error:
            raise ElasticError(f"The cluster could not start the job: {error}") from error


def pack(
    target: Target,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    connected: bool = True,
    working_dir: str | os.PathLike[str] | None = None,
    requirements: Sequence[str] | None = None,
    env: Mapping[str, str] | None = None,
    without: str | Sequence[str] = (),
    notify: str | None = None,
    down: bool = False,
    **settings: Unpack[options.JobOptions],
) -> Packed:
    """Unless `connected`, this connects to no cluster, and the script is to be sent through the Jobs API."""
    given = None if working_dir is None else Path(working_dir)
    if isinstance(args, str) or isinstance(requirements, str):
        raise ElasticError("args and requirements are lists, not strings.")
    if callable(target):
        script, folder = None, paths.folder(given) if given else _home_of(target)
        spec = options.job_spec(FUNCTION_MODULE, True, (), getattr(target, "__name__", "job"), settings, True)
    elif kwargs:
        raise ElasticError("kwargs is for functions. Give a script its options in args, as on a command line.")
    else:
        script, folder = paths.script_and_folder(Path(target), given)
        spec = options.job_spec(
            str(script.relative_to(folder)), False, map(str, args), script.stem, settings, connected
        )
    variables = options.environment([f"{name}={value}" for name, value in (env or {}).items()])
    webhook = options.webhook(notify)
    lines = tuple(Reader(folder or Path()).lines(requirements or (), folder or Path()))
    options.check_down(down, spec.storage, embedded=connected and not has_own_cluster())
    with tempfile.TemporaryDirectory() as scratch:
        chosen = selection.select(
            folder or Path(scratch),
            script,
            exclude=spec.unsent,
            without=options.without(without),
            storage=spec.storage or default_storage(),
            env=variables,
            webhook=webhook,
        )
        archive = bundle.pack(chosen, Path(scratch)).read_bytes()
    level = logging.WARNING if chosen.inventory.left_out else logging.INFO
    logging.getLogger("elastic_agent").log(level, chosen.summary())
    spec, actor_env = connect(spec) if connected else (spec, {})
    objects = {"call": payload.put((target, tuple(args), dict(kwargs or {})))} if callable(target) else {}
    call = revision.Fingerprints().of_parts("call", (ray.get(part) for part in objects["call"])) if objects else ""
    submission = Submission(
        spec=spec, env=variables, requirements=lines, finds_requirements=requirements is None, notify=webhook, down=down
    )
    return Packed(revision.revised(submission, chosen.inventory, call), archive, objects, {"env_vars": actor_env})


def _home_of(function: Callable[..., object]) -> Path | None:
    """The folder from which the function's module is imported, unless it is installed."""
    name = getattr(getattr(function, "func", function), "__module__", None) or "__main__"
    module = sys.modules.get(name)
    if not (file := getattr(module, "__file__", None)) or not os.path.isfile(file):
        return Path.cwd()  # The function was defined in a notebook.
    path = Path(file).resolve()
    if any(path.is_relative_to(Path(sysconfig.get_path(kind)).resolve()) for kind in ("purelib", "stdlib")):
        return None
    package = getattr(module, "__package__", None)
    return path.parents[package.count(".") + 1 if package else 0]
