"""Checks the region's vCPU quotas, which in a new account are often 0 for GPUs."""

from __future__ import annotations

import re

from botocore.exceptions import BotoCoreError, ClientError

from elastic_agent.aws.api import Aws
from elastic_agent.aws.doctor.finding import Verdicts, unanswered
from elastic_agent.aws.layout import ClusterLayout, NodeLayout

# The on-demand and the spot quota's codes, by the start of an instance type's name. The first match counts.
_CODES = {
    r"g|vt": ("L-DB2E81BA", "L-3819A6DF"),
    r"p5": ("L-417A185B", "L-C4BD4855"),
    r"p": ("L-417A185B", "L-7212CCBC"),
    r"[acdhimrtz]\d": ("L-1216C47A", "L-34B43A08"),
}


def by_code(cluster: ClusterLayout) -> dict[str, list[NodeLayout]]:
    sharing: dict[str, list[NodeLayout]] = {}
    for node in cluster.nodes:
        if codes := next((codes for start, codes in _CODES.items() if re.match(start, node.instance_type)), None):
            sharing.setdefault(codes[node.spot], []).append(node)
    return sharing


def subject(nodes: list[NodeLayout]) -> str:
    types = ", ".join(dict.fromkeys(node.instance_type for node in nodes))
    return f"{'Spot' if nodes[0].spot else 'On-demand'} quota for {types}"


def check(aws: Aws, cluster: ClusterLayout, code: str, nodes: list[NodeLayout]) -> Verdicts:
    try:
        quota = aws.client("service-quotas").get_service_quota(ServiceCode="ec2", QuotaCode=code)["Quota"]["Value"]
    except (BotoCoreError, ClientError) as error:
        yield "unchecked", f"It could not be read, and may be 0: see {code} in Service Quotas. {unanswered(error)}"
        return
    listed = aws.client("ec2").describe_instance_types(InstanceTypes=sorted({node.instance_type for node in nodes}))
    vcpus = {info["InstanceType"]: info["VCpuInfo"]["DefaultVCpus"] for info in listed["InstanceTypes"]}
    workers = [vcpus[node.instance_type] for node in nodes if not node.head]
    head = sum(vcpus[node.instance_type] for node in nodes if node.head)
    if quota >= (wanted := head + cluster.max_nodes * max(workers, default=0)):
        yield "ok", f"{quota:g} vCPUs"
        return
    none = quota < (head or min(workers))
    effect = "so none of these can launch" if none else f"too few for {cluster.max_nodes} nodes, which take {wanted}"
    fallback = not (head or nodes[0].spot) and any(node.spot for node in cluster.workers)
    text = (
        f"It is {quota:g} vCPUs, {effect}. {'Only --on-demand-after needs them. ' * fallback}"
        "Ask for more, with room for replacements:\n"
        f"aws service-quotas request-service-quota-increase --region {aws.region} --service-code ec2 "
        f"--quota-code {code} --desired-value {2 * wanted}"
    )
    yield "failed" if none and not fallback else "warning", text
