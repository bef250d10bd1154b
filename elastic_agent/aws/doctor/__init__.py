"""Checks that an account can run a cluster file. Every call only reads or is a dry run, so nothing is billed."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from elastic_agent.aws import api, changes, cluster_file, layout, upgrade
from elastic_agent.aws.doctor import access, launches, quotas
from elastic_agent.aws.doctor.finding import Finding, checked
from elastic_agent.protocol.errors import ElasticError


def examine(file: Path) -> Iterator[Finding]:
    try:
        cluster = layout.read(file)
    except ElasticError as error:
        yield Finding("failed", "Cluster file", str(error))
        return
    yield _start_commands(file)
    try:
        with api.explained():
            account = changes.whose(aws := api.Aws(cluster.region))
    except ElasticError as error:
        yield Finding("failed", "Credentials", f"{error} Nothing else can be checked without them.")
        return
    yield Finding("ok", "Credentials", f"account {account.id}, region {cluster.region}")
    yield from checked("Network", launches.network, aws, cluster)
    for image in dict.fromkeys(node.image for node in cluster.nodes):
        yield from checked("Image", launches.image, aws, cluster, image)
    for quota, nodes in quotas.by_code(cluster).items():
        yield from checked(quotas.subject(nodes), quotas.check, aws, cluster, quota, nodes)
    yield from checked("Bucket", access.bucket, aws, cluster)
    for profile in dict.fromkeys(node.profile for node in cluster.nodes):
        yield from checked(f"Role {profile}".strip(), access.role, aws, account, cluster, profile)
    dry_runs = launches.DryRuns(aws, cluster)
    for node in cluster.nodes:
        yield from checked(f"Launch of {node.name}", dry_runs.check, node)


def _start_commands(file: Path) -> Finding:
    if not (lacking := upgrade.missing(cluster_file.load(file))):
        return Finding("ok", "Cluster file", str(file))
    settings = ", and ".join(f"`{text}` in {key}" for key, text in lacking.items())
    remedy = "Run `elastic-train init`, or put that before `ray start` yourself."
    return Finding("warning", "Cluster file", f"{file} lacks {settings}. {remedy}")
