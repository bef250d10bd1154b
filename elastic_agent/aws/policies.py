"""The IAM policies of a cluster's nodes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from elastic_agent.aws.template import CLUSTER_NAME, WORKER_ROLE

Policy = dict[str, Any]


@dataclass(frozen=True)
class Account:
    id: str
    partition: str


def trust() -> Policy:
    return _policy({"Effect": "Allow", "Principal": {"Service": "ec2.amazonaws.com"}, "Action": "sts:AssumeRole"})


def storage(account: Account, bucket: str) -> Policy:
    arn = f"arn:{account.partition}:s3:::{bucket}"
    return _policy(
        _allow(["s3:ListBucket", "s3:ListBucketMultipartUploads"], [arn]),
        _allow(["s3:GetObject", "s3:PutObject", "s3:DeleteObject", "s3:AbortMultipartUpload"], [f"{arn}/*"]),
    )


def reading(account: Account, bucket: str) -> Policy:
    arn = f"arn:{account.partition}:s3:::{bucket}"
    return _policy(_allow(["s3:ListBucket"], [arn]), _allow(["s3:GetObject"], [f"{arn}/*"]))


def key_use(account: Account, key: str, writes_to: str | None) -> Policy:
    """Lets S3, and nothing else, decrypt with the key for a node. `writes_to` is a bucket that it also encrypts for."""
    statements = [_allow(["kms:Decrypt"], [key], {"kms:ViaService": "s3.*"})]
    if writes_to:
        arn = f"arn:{account.partition}:s3:::{writes_to}"
        # S3 names the bucket if that has a bucket key, and the object otherwise.
        within = {"kms:EncryptionContext:aws:s3:arn": [arn, f"{arn}/*"]}
        statements.append(_allow(["kms:GenerateDataKey"], [key], {"kms:ViaService": "s3.*", **within}))
    return _policy(*statements)


def autoscaling(account: Account, region: str) -> Policy:
    """Lets the head run Ray's autoscaler and read prices. `ray up` makes the key pair and security group."""
    ec2, iam = f"arn:{account.partition}:ec2:{region}", f"arn:{account.partition}:iam::{account.id}"
    instances, ours = [f"{ec2}:{account.id}:instance/*"], f"{CLUSTER_NAME}*"
    parts = ("image", "key-pair", "network-interface", "security-group", "spot-instances-request", "subnet", "volume")
    return _policy(
        _allow(["ec2:DescribeInstances", "ec2:DescribeInstanceTypes", "ec2:DescribeSubnets"], ["*"]),
        _allow(["ec2:DescribeSpotPriceHistory", "pricing:GetProducts"], ["*"]),
        _allow(["ec2:RunInstances"], instances, {"aws:RequestTag/ray-cluster-name": ours}),
        _allow(["ec2:RunInstances"], [f"{ec2}:*:{part}/*" for part in parts]),
        _allow(["ec2:CreateTags"], [f"{ec2}:{account.id}:*/*"], {"ec2:CreateAction": "RunInstances"}),
        _allow(["ec2:CreateTags", "ec2:TerminateInstances"], instances, {"ec2:ResourceTag/ray-cluster-name": ours}),
        _allow(["iam:PassRole"], [f"{iam}:role/{WORKER_ROLE}"], {"iam:PassedToService": "ec2.amazonaws.com*"}),
        # An account's first spot request makes this role, in the name of whoever asks.
        _allow(
            ["iam:CreateServiceLinkedRole"],
            [f"{iam}:role/aws-service-role/spot.amazonaws.com/*"],
            {"iam:AWSServiceName": "spot.amazonaws.com"},
        ),
    )


def _allow(actions: list[str], resources: list[str], like: Policy | None = None) -> Policy:
    condition = {"Condition": {"StringLike": like}} if like else {}
    return {"Effect": "Allow", "Action": actions, "Resource": resources, **condition}


def _policy(*statements: Policy) -> Policy:
    return {"Version": "2012-10-17", "Statement": list(statements)}
