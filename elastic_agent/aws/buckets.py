"""Reads and extends the settings of the bucket that jobs are stored in."""

from __future__ import annotations

from typing import Any

from botocore.exceptions import ClientError

from elastic_agent.aws.api import code, denied, unless
from elastic_agent.aws.policies import Account
from elastic_agent.jobstore import deletion, lease
from elastic_agent.protocol.errors import ElasticError

Rule = dict[str, Any]
UPLOAD_RULE: Rule = {
    "ID": "elastic-train-abandoned-uploads",
    "Status": "Enabled",
    "Filter": {"Prefix": ""},
    "AbortIncompleteMultipartUpload": {"DaysAfterInitiation": 1},
}
_SIZE_DEFAULT = "TransitionDefaultMinimumObjectSize"


def old_versions_rule(prefix: str) -> Rule:
    """In a versioned bucket a delete only adds a marker, so pruning would free nothing. No current object expires."""
    return {
        "ID": f"elastic-train-old-versions-{prefix.rstrip('/')}"[:255],
        "Status": "Enabled",
        "Filter": {"Prefix": prefix},
        "NoncurrentVersionExpiration": {"NoncurrentDays": 1},
        "Expiration": {"ExpiredObjectDeleteMarker": True},
    }


def exists(s3: Any, account: Account, name: str) -> bool:
    try:
        return unless("404", s3.head_bucket, Bucket=name, ExpectedBucketOwner=account.id) is not None
    except ClientError as error:
        if code(error) == "403":
            raise ElasticError(
                f"The bucket {name} is another account's, or these credentials may not use it. Give another --bucket."
            ) from error
        raise


def lifecycle(s3: Any, name: str) -> dict[str, Any]:
    return unless("NoSuchLifecycleConfiguration", s3.get_bucket_lifecycle_configuration, Bucket=name) or {}


def lacks(current: dict[str, Any], rule: Rule) -> bool:
    if any(each.get("ID") == rule["ID"] for each in current.get("Rules", [])):
        return False
    return not ("NoncurrentVersionExpiration" in rule and rules_old_versions(current, rule["Filter"]["Prefix"]))


def add_rules(s3: Any, name: str, rules: list[Rule]) -> None:
    """The call replaces the whole configuration, so the owner's part is sent again, as it is at this moment."""
    current = lifecycle(s3, name)
    if not (rules := [rule for rule in rules if lacks(current, rule)]):
        return
    owners = [dict(rule) for rule in current.get("Rules", [])]
    for rule in owners:
        if "Prefix" in rule:  # S3 does not take this older form beside rules that have a filter.
            rule["Filter"] = {"Prefix": rule.pop("Prefix")}
    size = {_SIZE_DEFAULT: current[_SIZE_DEFAULT]} if _SIZE_DEFAULT in current else {}
    s3.put_bucket_lifecycle_configuration(Bucket=name, LifecycleConfiguration={"Rules": [*owners, *rules]}, **size)


def rules_old_versions(current: dict[str, Any], prefix: str) -> bool:
    """Whether a rule, even a disabled one, deals with any old version under the prefix. S3 obeys the shorter of two."""
    for rule in current.get("Rules", []):
        scope = rule.get("Filter") or rule
        start = scope.get("And", scope).get("Prefix", "")
        overlaps = start.startswith(prefix) or prefix.startswith(start)
        if overlaps and (rule.get("NoncurrentVersionExpiration") or rule.get("NoncurrentVersionTransitions")):
            return True
    return False


def holds_only_jobs(s3: Any, name: str, prefix: str) -> bool:
    """Whether everything under the prefix, deleted or not, is known to have been written by a job."""
    folders, jobs = set(), set()
    try:
        for page in s3.get_paginator("list_object_versions").paginate(Bucket=name, Prefix=prefix):
            for key in {version["Key"] for version in page.get("Versions", [])} - {prefix}:
                folder, _, rest = key.removeprefix(prefix).partition("/")
                if not (deletion.is_own(rest) or rest == lease.WRITE_TEST):
                    return False
                folders.add(folder)
                if rest.startswith("runs/"):
                    jobs.add(folder)
    except ClientError as error:
        if not denied(error):
            raise
        return False
    return folders == jobs


def default_key(s3: Any, name: str) -> str | None:
    """The customer's KMS key that encrypts new objects, as an ARN, an id or an alias. AWS's own needs no grant."""
    found = unless("ServerSideEncryptionConfigurationNotFoundError", s3.get_bucket_encryption, Bucket=name)
    for rule in found["ServerSideEncryptionConfiguration"]["Rules"] if found else ():
        key = rule.get("ApplyServerSideEncryptionByDefault", {}).get("KMSMasterKeyID")
        if key and not key.endswith("alias/aws/s3"):
            return str(key)
    return None
