"""Lists the changes that an AWS account needs. Listing only reads, so the user can agree before any is applied."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from botocore.exceptions import ClientError

from elastic_agent.aws import policies
from elastic_agent.aws.api import Aws, code, unless
from elastic_agent.aws.policies import Account, Policy
from elastic_agent.aws.template import HEAD_ROLE, WORKER_ROLE
from elastic_agent.protocol.errors import ElasticError

_PRIVATE = dict.fromkeys(("BlockPublicAcls", "IgnorePublicAcls", "BlockPublicPolicy", "RestrictPublicBuckets"), True)
_UPLOAD_RULE = {
    "ID": "elastic-train-abandoned-uploads",
    "Status": "Enabled",
    "Filter": {"Prefix": ""},
    "AbortIncompleteMultipartUpload": {"DaysAfterInitiation": 1},
}


@dataclass(frozen=True)
class Change:
    summary: str
    apply: Callable[[], object]


def whose(aws: Aws) -> Account:
    caller = aws.client("sts").get_caller_identity()
    return Account(caller["Account"], caller["Arn"].split(":")[1])


def needed(aws: Aws, account: Account, bucket: str) -> list[Change]:
    # Each bucket and region has its own policy, so that setting up another takes nothing from a running cluster.
    storage = {f"storage-{bucket}": (f"read and write s3://{bucket}", policies.storage(account, bucket))}
    launching = f"launch and terminate this cluster's nodes in {aws.region}"
    autoscaling = {f"autoscaling-{aws.region}": (launching, policies.autoscaling(account, aws.region))}
    return [
        *_bucket(aws.client("s3"), account, bucket, aws.region),
        *_role(aws.client("iam"), WORKER_ROLE, storage),
        *_role(aws.client("iam"), HEAD_ROLE, storage | autoscaling),
    ]


def _bucket(s3: Any, account: Account, name: str, region: str) -> Iterator[Change]:
    block = lifecycle = None
    if _exists(s3, account, name):
        block = unless("NoSuchPublicAccessBlockConfiguration", s3.get_public_access_block, Bucket=name)
        lifecycle = unless("NoSuchLifecycleConfiguration", s3.get_bucket_lifecycle_configuration, Bucket=name)
    else:
        # S3 refuses us-east-1 as a LocationConstraint, since that is its default.
        place = {} if region == "us-east-1" else {"CreateBucketConfiguration": {"LocationConstraint": region}}
        yield Change(f"Create the bucket s3://{name}", partial(s3.create_bucket, Bucket=name, **place))
    if not block or block["PublicAccessBlockConfiguration"] != _PRIVATE:
        yield Change(
            f"Block all public access to s3://{name}",
            partial(s3.put_public_access_block, Bucket=name, PublicAccessBlockConfiguration=_PRIVATE),
        )
    rules = (lifecycle or {}).get("Rules", [])
    if all(rule.get("ID") != _UPLOAD_RULE["ID"] for rule in rules):
        # The call replaces every rule, so the owner's are sent again.
        merged = {"Rules": [*rules, _UPLOAD_RULE]}
        yield Change(
            f"Have s3://{name} discard unfinished uploads after a day",
            partial(s3.put_bucket_lifecycle_configuration, Bucket=name, LifecycleConfiguration=merged),
        )


def _exists(s3: Any, account: Account, name: str) -> bool:
    try:
        return unless("404", s3.head_bucket, Bucket=name, ExpectedBucketOwner=account.id) is not None
    except ClientError as error:
        if code(error) == "403":
            raise ElasticError(
                f"The bucket {name} is another account's, or these credentials may not use it. Give another --bucket."
            ) from error
        raise


def _role(iam: Any, name: str, grants: dict[str, tuple[str, Policy]]) -> Iterator[Change]:
    if not unless("NoSuchEntity", iam.get_role, RoleName=name):
        yield Change(
            f"Create the IAM role {name}",
            partial(iam.create_role, RoleName=name, AssumeRolePolicyDocument=json.dumps(policies.trust())),
        )
    for title, (purpose, policy) in grants.items():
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
