"""The text of cluster.yaml. `python -m elastic_agent.aws.template` prints the one that ships with placeholders."""

from __future__ import annotations

import hashlib
import json
import re
from dataclasses import dataclass

CLUSTER_NAME, HEAD_ROLE, WORKER_ROLE = "elastic-train", "elastic-train-head", "elastic-train-worker"
PLACEHOLDER = re.compile(r"<(?:REGION|ZONES|BUCKET|IMAGE|RAY_VERSION|TORCH_VERSION)>")
DEFAULT_MAX_NODES = 4
JOBS_PREFIX = "jobs/"
_ON_EVERY_NODE = {"LD_LIBRARY_PATH": "unset LD_LIBRARY_PATH;", "PYTHONWARNINGS": "unset PYTHONWARNINGS;"}
_ON_HEAD = {"AUTOSCALER_MAX_LAUNCH_BATCH": "export AUTOSCALER_MAX_LAUNCH_BATCH=1;"}
_ON_WORKERS = {"NCCL_SOCKET_IFNAME": "export NCCL_SOCKET_IFNAME=^lo,docker,veth;"}
# What each node's `ray start` must come after, by the variable that it concerns. The file's comments say why.
START_SETTINGS = {
    "head_start_ray_commands": _ON_EVERY_NODE | _ON_HEAD,
    "worker_start_ray_commands": _ON_EVERY_NODE | _ON_WORKERS,
}
# It comes right before the head's `ray start`, which runs even if it fails.
PREPARE_MODULE = "autoscaler.aws.prepare"
PREPARE = f"~/venv/bin/python -m {PREPARE_MODULE};"
AUTOSTOP_MODULE, NEVER = "elastic_agent.aws.autostop", "never"
_LEAST_FREE_GIB = 20
_STAMP = "# `elastic-train init` replaces this file only while it is unedited. Checksum: "


@dataclass(frozen=True)
class GpuType:
    name: str
    cpus: int
    gpus: int


DEFAULT_TYPES = (GpuType("g6.xlarge", 4, 1), GpuType("g5.xlarge", 4, 1), GpuType("g4dn.xlarge", 4, 1))


@dataclass(frozen=True)
class ClusterSettings:
    region: str = "<REGION>"
    zones: str = "<ZONES>"
    bucket: str = "<BUCKET>"
    image: str = "<IMAGE>"
    ray: str = "<RAY_VERSION>"
    torch: str = "<TORCH_VERSION>"
    types: tuple[GpuType, ...] = DEFAULT_TYPES
    max_nodes: int = DEFAULT_MAX_NODES
    packages: str = "."  # The folder that holds elastic_agent and autoscaler.
    root_device: str = "/dev/sda1"  # Under any other name than the image's, the disk would be a second, unused one.
    image_gib: int = 0
    autostop: str = NEVER


def autostop_command(time: str) -> str:
    return f"~/venv/bin/python -m {AUTOSTOP_MODULE} {time};"


def render(settings: ClusterSettings) -> str:
    body = _body(settings)
    return f"{_STAMP}{_checksum(body)}\n{body}"


def unedited(text: str) -> bool:
    first, _, body = text.partition("\n")
    return first == _STAMP + _checksum(body)


def _checksum(body: str) -> str:
    return hashlib.sha256(body.encode()).hexdigest()[:12]


def _body(s: ClusterSettings) -> str:
    workers = "".join(_worker(s, gpu, market) for market in ("spot", "on-demand") for gpu in s.types)
    shared = f"export PATH=~/venv/bin:$PATH AWS_DEFAULT_REGION={s.region} RAY_USAGE_STATS_ENABLED=0;"
    on_head, on_workers = (" ".join(settings.values()) for settings in START_SETTINGS.values())
    autostop = "" if s.autostop == NEVER else f"{autostop_command(s.autostop)}\n    "
    return f"""\
# For `ray up cluster.yaml`. `elastic-train init` fills in any values in angle brackets; see docs/guides/aws.md.
cluster_name: {CLUSTER_NAME}  # The head's role manages only clusters whose names start like this.
# Twice ELASTIC_TRAIN_MAX_NODES, below, so that replacements can boot while warned nodes still train.
max_workers: {2 * s.max_nodes}
upscaling_speed: {2 * s.max_nodes}
idle_timeout_minutes: 2
auth_mode: token  # `ray up` makes ~/.ray/auth_token if there is none, and copies it to the nodes.

provider:
  type: aws
  region: {s.region}
  availability_zone: {s.zones}
  cache_stopped_nodes: false  # A stopped node's disk would still be billed.

auth:
  ssh_user: ubuntu

head_node_type: head
# Spot types are tried in this order. On-demand types are used only under --on-demand-after.
available_node_types:
  head:
    resources: {{CPU: 0}}  # So that it takes no workers.
{_node_config(s, "m5.large", HEAD_ROLE, disk=100)}{workers}
file_mounts:
  ~/elastic-train/elastic_agent: {json.dumps(s.packages + "/elastic_agent", ensure_ascii=False)}
  ~/elastic-train/autoscaler: {json.dumps(s.packages + "/autoscaler", ensure_ascii=False)}
rsync_exclude: ["**/__pycache__"]

# Every new node runs these, so they install with uv, which is quick.
setup_commands:
  - >-
    test -x ~/venv/bin/pip || python3 -m venv ~/venv || (sudo apt-get update &&
    sudo apt-get -o DPkg::Lock::Timeout=300 install -y python3-venv && python3 -m venv ~/venv)
  - ~/venv/bin/pip install uv
  - ~/venv/bin/uv pip install -p ~/venv 'ray[default]=={s.ray}' 'boto3>=1.36' 'psutil>=6' 'pydantic>=2.5,<3' tenacity
  - echo ~/elastic-train > "$(~/venv/bin/python -c 'import site; print(site.getsitepackages()[0])')/elastic-train.pth"
  - grep -q '~/venv/bin' ~/.bashrc || echo 'export PATH=~/venv/bin:$PATH' >> ~/.bashrc
head_setup_commands: []
worker_setup_commands:
  - ~/venv/bin/uv pip install -p ~/venv 'torch=={s.torch}' numpy

# The image's LD_LIBRARY_PATH would hide torch's own CUDA and cuDNN, and Ray's launcher turns Python's warnings off.
# Nodes are launched one to a call, since Ray waits 10 minutes for the rest of a call that EC2 grants in part.
# With these health checks, Ray marks a silent node dead in about 10 s instead of a minute.
# {PREPARE_MODULE} keeps each job in one zone, and sets up the safeguards against nodes that bill for nothing.
head_start_ray_commands:
  - ~/venv/bin/ray stop
  - >-
    {on_head}
    {shared}
    export ELASTIC_TRAIN_STORAGE=s3://{s.bucket}/{JOBS_PREFIX.rstrip("/")} ELASTIC_TRAIN_MAX_NODES={s.max_nodes};
    export RAY_health_check_period_ms=1000 RAY_health_check_timeout_ms=2000 RAY_health_check_failure_threshold=3;
    export AUTOSCALER_UPDATE_INTERVAL_S=2;
    ulimit -n 65536;
    {autostop}{PREPARE}
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
# NCCL must not choose an interface that other nodes cannot reach, such as Docker's.
worker_start_ray_commands:
  - ~/venv/bin/ray stop
  - >-
    {on_workers}
    {shared}
    ulimit -n 65536;
    ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
"""


def _worker(s: ClusterSettings, gpu: GpuType, market: str) -> str:
    name = f"{market}-{gpu.name.replace('.', '-')}"
    spot = "      InstanceMarketOptions: {MarketType: spot}\n" if market == "spot" else ""
    return f"""\
  {name}:
    min_workers: 0
    max_workers: {2 * s.max_nodes}
    resources: {{CPU: {gpu.cpus}, GPU: {gpu.gpus}}}
    labels: {{elastic-train/node-type: {name}, elastic-train/market: {market}}}
{_node_config(s, gpu.name, WORKER_ROLE, disk=150)}{spot}"""


def _node_config(s: ClusterSettings, instance_type: str, role: str, disk: int) -> str:
    disk = max(disk, s.image_gib + _LEAST_FREE_GIB)
    return f"""\
    node_config:
      InstanceType: {instance_type}
      ImageId: {s.image}
      IamInstanceProfile: {{Name: {role}}}
      MetadataOptions: {{HttpTokens: required, HttpEndpoint: enabled}}
      BlockDeviceMappings:
        - {{DeviceName: {s.root_device}, Ebs: {{VolumeSize: {disk}, VolumeType: gp3, DeleteOnTermination: true}}}}
"""


if __name__ == "__main__":
    print(render(ClusterSettings()), end="")
