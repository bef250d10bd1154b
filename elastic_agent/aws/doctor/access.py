"""Checks the jobs' bucket, and the roles through which the nodes use it."""

from __future__ import annotations

from typing import Any

from elastic_agent.aws import buckets, changes
from elastic_agent.aws.api import Aws, unless
from elastic_agent.aws.doctor.finding import Verdicts
from elastic_agent.aws.layout import ClusterLayout
from elastic_agent.aws.policies import Account
from elastic_agent.aws.template import WORKER_ROLE

_INIT = "Run `elastic-train init`."


def bucket(aws: Aws, cluster: ClusterLayout) -> Verdicts:
    s3, name = aws.client("s3"), cluster.bucket
    if not name:
        yield "warning", "The head's ELASTIC_TRAIN_STORAGE spells out none. If it is not set, give each job --storage."
        return
    if not (found := unless("404", s3.head_bucket, Bucket=name)):
        yield "failed", f"s3://{name} does not exist. Run `elastic-train init --bucket {name}`."
        return
    if (region := found.get("BucketRegion", aws.region)) != aws.region:
        yield (
            "warning",
            f"s3://{name} is in {region}, so its traffic is billed. Give `init` a --bucket in {aws.region}.",
        )
    else:
        yield "ok", f"s3://{name}"
    if s3.get_bucket_versioning(Bucket=name).get("Status") and not _expires_old_versions(s3, name, cluster.prefix):
        text = (
            f"s3://{name} keeps old versions, so pruned checkpoints stay billed. `elastic-train init --bucket {name}` "
            "adds a lifecycle rule if the jobs' prefix holds nothing else and has no rule for old versions. "
            "Otherwise add one yourself, or give it another --bucket."
        )
        yield "warning", text
    if key := buckets.default_key(s3, name):
        titles = aws.client("iam").get_paginator("list_role_policies").paginate(RoleName=WORKER_ROLE)
        if not any(title.startswith("key-") and title.endswith(f"-{name}") for title in titles.search("PolicyNames")):
            remedy = "Unless the key's own policy admits the nodes, give `elastic-train init` its ARN as --kms-key."
            yield "warning", f"s3://{name} is encrypted with {key}. {remedy}"


def _expires_old_versions(s3: Any, name: str, prefix: str) -> bool:
    for rule in buckets.lifecycle(s3, name).get("Rules", []):
        scope = rule.get("Filter") or {"Prefix": rule.get("Prefix", "")}
        covers = "Prefix" in scope and prefix.startswith(scope["Prefix"])
        if covers and rule["Status"] == "Enabled" and "NoncurrentVersionExpiration" in rule:
            return True
    return False


def role(aws: Aws, account: Account, cluster: ClusterLayout, profile: str) -> Verdicts:
    iam = aws.client("iam")
    if not profile:
        if without := [node.name for node in cluster.workers if not node.profile]:  # Ray gives the head a role.
            yield "failed", f"{', '.join(without)} cannot reach S3. Add `IamInstanceProfile: {{Name: {WORKER_ROLE}}}`."
        return
    ours = changes.grants(account, cluster.region, cluster.bucket).get(profile) if cluster.bucket else None
    found = unless("NoSuchEntity", iam.get_instance_profile, InstanceProfileName=profile)
    if not found or not found["InstanceProfile"]["Roles"]:
        remedy = _INIT if ours else "Create it, or name another in the cluster file."
        yield "failed", f"No instance profile of that name holds a role. {remedy}"
    elif ours is None:
        yield "unchecked", "It exists. `elastic-train init` does not manage it, so its permissions are not known."
    elif pending := [change.summary for change in changes.role(iam, profile, ours)]:
        yield "failed", "\n".join(["Its permissions are not the expected ones. `elastic-train init` will:", *pending])
    else:
        yield "ok", f"may {', and '.join(purpose for purpose, _ in ours.values())}"
