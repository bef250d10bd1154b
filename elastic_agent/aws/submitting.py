"""`elastic_agent.submit`: chooses the cluster as the command does, and reaches a cluster file's through its tunnel."""

from __future__ import annotations

import contextlib
import logging
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from elastic_agent.aws import cluster_file
from elastic_agent.client import connecting
from elastic_agent.client.handle import Handle
from elastic_agent.client.jobs_api import Client
from elastic_agent.client.relayed_handle import RelayedHandle
from elastic_agent.client.submitting import Packed, Target, pack
from elastic_agent.protocol.errors import ElasticError

_log = logging.getLogger("elastic_agent")


def submit(
    target: Target,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    cluster: str | os.PathLike[str] | None = None,
    local: bool = False,
    **options: Any,
) -> Handle:
    if not (file := _choose(cluster, local)):
        return pack(target, args, kwargs, **options).start()
    if callable(target):
        raise ElasticError(
            f"A function cannot be sent to the cluster of {file}, which is reached only through Ray's Jobs API. "
            "Submit a script, or run this program on the head with RAY_ADDRESS=auto, or give local=True."
        )
    return _through_tunnel(pack(target, args, kwargs, connected=False, **options), file)


def _choose(cluster: str | os.PathLike[str] | None, local: bool) -> Path | None:
    if local and (cluster or connecting.has_own_cluster()):
        raise ElasticError("local=True cannot go with cluster=, RAY_ADDRESS or an earlier ray.init(). Drop one.")
    if cluster:
        return cluster_file.choose(Path(cluster).expanduser())
    return None if local or connecting.has_own_cluster() else cluster_file.choose(None)


def _through_tunnel(packed: Packed, file: Path) -> Handle:
    from elastic_agent.aws import (
        job_places,
        tunnel,
        upgrade,
    )  # Imports boto3, which a cluster that was started by hand may lack.
    from elastic_agent.aws.estimate import Estimate

    spec = packed.submission.spec
    env = connecting.turn_to_remote()
    price = Estimate(file, spec)
    with contextlib.ExitStack() as opened, tempfile.TemporaryDirectory() as scratch:
        client = Client(*opened.enter_context(tunnel.connect(file, env)))
        _log.warning("Job %s runs on the cluster of %s. %s", spec.name, file, price.text())
        for warning in upgrade.warnings(file):
            _log.warning(warning)
        (archive := Path(scratch, "working-dir.zip")).write_bytes(packed.archive)
        relay = client.submit(cluster_file.bound_for(file, packed.submission), archive, {})
        job_places.remember(file, spec.name, client.wait_until_accepted(relay, _log.warning).storage)
        return RelayedHandle(client, relay, spec, opened.pop_all())
