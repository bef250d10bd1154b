"""Lists the changes that an AWS account needs. Listing only reads, so the user can agree before any is applied."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from botocore.exceptions import ClientError

from elastic_agent.aws import buckets, policies
from elastic_agent.aws.api import Aws, code, denied, unless
from elastic_agent.aws.policies import Account, Policy
from elastic_agent.aws.template import HEAD_ROLE, WORKER_ROLE

_PRIVATE = dict.fromkeys(("BlockPublicAcls", "IgnorePublicAcls", "BlockPublicPolicy", "RestrictPublicBuckets"), True)
# What each policy is for, and its text, by its name.
Grants = dict[str, tuple[str, Policy]]


@dataclass(frozen=True)
class Change:
    summary: str
    apply: Callable[[], object]


def whose(aws: Aws) -> Account:
    caller = aws.client("sts").get_caller_identity()
    return Account(caller["Account"], caller["Arn"].split(":")[1])


def for_roles(
    aws: Aws, account: Account, bucket: str, read_buckets: Sequence[str], keys: Sequence[str]
) -> list[Change]:
    """Grants are only ever added, so a later run that names fewer buckets or keys takes nothing away."""
    extra = {f"read-{name}": (f"read s3://{name}", policies.reading(account, name)) for name in read_buckets}
    own_key = _visible_key(aws.client("s3"), bucket) if keys else None
    for key in keys:
        # An alias may stand for any of the keys.
        writes = own_key is not None and (key.endswith(own_key) or "alias/" in own_key)
        title = f"key-{key.split(':')[3]}-{key.rpartition('/')[2]}" + f"-{bucket}" * writes
        purpose = f"{f'write s3://{bucket} and ' * writes}read S3 objects under the key {key}"
        extra[title] = purpose, policies.key_use(account, key, bucket if writes else None)
    roles = grants(account, aws.region, bucket)
    return [change for name, own in roles.items() for change in role(aws.client("iam"), name, own | extra)]


def _visible_key(s3: Any, bucket: str) -> str | None:
    """The bucket may be yet to be created, or another account's."""
    try:
        return buckets.default_key(s3, bucket)
    except ClientError as error:
        if denied(error) or code(error) == "NoSuchBucket":
            return None
        raise


def grants(account: Account, region: str, bucket: str) -> dict[str, Grants]:
    """What each role needs, whatever else the user has asked for."""
    # Each bucket and region has its own policy, so that setting up another takes nothing from a running cluster.
    storage = {f"storage-{bucket}": (f"read and write s3://{bucket}", policies.storage(account, bucket))}
    launching = f"launch and terminate this cluster's nodes in {region}"
    autoscaling = {f"autoscaling-{region}": (launching, policies.autoscaling(account, region))}
    return {WORKER_ROLE: storage, HEAD_ROLE: storage | autoscaling}


def for_bucket(aws: Aws, account: Account, name: str, prefix: str) -> Iterator[Change]:
    s3, region = aws.client("s3"), aws.region
    block, lifecycle = None, {}
    if exists := buckets.exists(s3, account, name):
        block = unless("NoSuchPublicAccessBlockConfiguration", s3.get_public_access_block, Bucket=name)
        lifecycle = buckets.lifecycle(s3, name)
    else:
        # S3 refuses us-east-1 as a LocationConstraint, since that is its default.
        place = {} if region == "us-east-1" else {"CreateBucketConfiguration": {"LocationConstraint": region}}
        yield Change(f"Create the bucket s3://{name}", partial(s3.create_bucket, Bucket=name, **place))
    if not block or block["PublicAccessBlockConfiguration"] != _PRIVATE:
        yield Change(
            f"Block all public access to s3://{name}",
            partial(s3.put_public_access_block, Bucket=name, PublicAccessBlockConfiguration=_PRIVATE),
        )
    rules = {}
    if buckets.lacks(lifecycle, buckets.UPLOAD_RULE):
        rules["unfinished uploads"] = buckets.UPLOAD_RULE
    versions = buckets.old_versions_rule(prefix)
    if prefix and buckets.lacks(lifecycle, versions) and (not exists or buckets.holds_only_jobs(s3, name, prefix)):
        rules[f"old versions of objects under {prefix}" + " (those that exist now too)" * exists] = versions
    if rules:
        yield Change(
            f"Have s3://{name} discard {', and '.join(rules)}{',' * (len(rules) > 1)} after a day",
            partial(buckets.add_rules, s3, name, list(rules.values())),
        )


def role(iam: Any, name: str, wanted: Grants) -> Iterator[Change]:
    if not unless("NoSuchEntity", iam.get_role, RoleName=name):
        yield Change(
            f"Create the IAM role {name}",
            partial(iam.create_role, RoleName=name, AssumeRolePolicyDocument=json.dumps(policies.trust())),
        )
    for title, (purpose, policy) in wanted.items():
        current = unless("NoSuchEntity", iam.get_role_policy, RoleName=name, PolicyName=title)
        if not current or current["PolicyDocument"] != policy:
            yield Change(
                f"Let {name} {purpose}" + (f", replacing its policy {title}" if current else ""),
                partial(iam.put_role_policy, RoleName=name, PolicyName=title, PolicyDocument=json.dumps(policy)),
            )
    profile = unless("NoSuchEntity", iam.get_instance_profile, InstanceProfileName=name)

    def attach() -> None:
        if not profile:
            iam.create_instance_profile(InstanceProfileName=name)
        iam.add_role_to_instance_profile(InstanceProfileName=name, RoleName=name)

    if not profile or not profile["InstanceProfile"]["Roles"]:
        yield Change(f"{'Add its role to' if profile else 'Create'} the instance profile {name}", attach)
