# `elastic-train init` replaces this file only while it is unedited. Checksum: 5d5b1615cb64
# For `ray up cluster.yaml`. `elastic-train init` fills in any values in angle brackets; see docs/guides/aws.md.
cluster_name: elastic-train  # The head's role manages only clusters whose names start like this.
# Twice ELASTIC_TRAIN_MAX_NODES, below, so that replacements can boot while warned nodes still train.
max_workers: 8
upscaling_speed: 8
idle_timeout_minutes: 2
auth_mode: token  # `ray up` makes ~/.ray/auth_token if there is none, and copies it to the nodes.

provider:
  type: aws
  region: <REGION>
  availability_zone: <ZONES>
  cache_stopped_nodes: false  # A stopped node's disk would still be billed.

auth:
  ssh_user: ubuntu

head_node_type: head
# Spot types are tried in this order. On-demand types are used only under --on-demand-after.
available_node_types:
  head:
    resources: {CPU: 0}  # So that it takes no workers.
    node_config:
      InstanceType: m5.large
      ImageId: <IMAGE>
      IamInstanceProfile: {Name: elastic-train-head}
      MetadataOptions: {HttpTokens: required, HttpEndpoint: enabled}
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 100, VolumeType: gp3, DeleteOnTermination: true}}
  spot-g6-xlarge:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 4, GPU: 1}
    labels: {elastic-train/node-type: spot-g6-xlarge, elastic-train/market: spot}
    node_config:
      InstanceType: g6.xlarge
      ImageId: <IMAGE>
      IamInstanceProfile: {Name: elastic-train-worker}
      MetadataOptions: {HttpTokens: required, HttpEndpoint: enabled}
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 150, VolumeType: gp3, DeleteOnTermination: true}}
      InstanceMarketOptions: {MarketType: spot}
  spot-g5-xlarge:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 4, GPU: 1}
    labels: {elastic-train/node-type: spot-g5-xlarge, elastic-train/market: spot}
    node_config:
      InstanceType: g5.xlarge
      ImageId: <IMAGE>
      IamInstanceProfile: {Name: elastic-train-worker}
      MetadataOptions: {HttpTokens: required, HttpEndpoint: enabled}
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 150, VolumeType: gp3, DeleteOnTermination: true}}
      InstanceMarketOptions: {MarketType: spot}
  spot-g4dn-xlarge:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 4, GPU: 1}
    labels: {elastic-train/node-type: spot-g4dn-xlarge, elastic-train/market: spot}
    node_config:
      InstanceType: g4dn.xlarge
      ImageId: <IMAGE>
      IamInstanceProfile: {Name: elastic-train-worker}
      MetadataOptions: {HttpTokens: required, HttpEndpoint: enabled}
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 150, VolumeType: gp3, DeleteOnTermination: true}}
      InstanceMarketOptions: {MarketType: spot}
  on-demand-g6-xlarge:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 4, GPU: 1}
    labels: {elastic-train/node-type: on-demand-g6-xlarge, elastic-train/market: on-demand}
    node_config:
      InstanceType: g6.xlarge
      ImageId: <IMAGE>
      IamInstanceProfile: {Name: elastic-train-worker}
      MetadataOptions: {HttpTokens: required, HttpEndpoint: enabled}
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 150, VolumeType: gp3, DeleteOnTermination: true}}
  on-demand-g5-xlarge:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 4, GPU: 1}
    labels: {elastic-train/node-type: on-demand-g5-xlarge, elastic-train/market: on-demand}
    node_config:
      InstanceType: g5.xlarge
      ImageId: <IMAGE>
      IamInstanceProfile: {Name: elastic-train-worker}
      MetadataOptions: {HttpTokens: required, HttpEndpoint: enabled}
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 150, VolumeType: gp3, DeleteOnTermination: true}}
  on-demand-g4dn-xlarge:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 4, GPU: 1}
    labels: {elastic-train/node-type: on-demand-g4dn-xlarge, elastic-train/market: on-demand}
    node_config:
      InstanceType: g4dn.xlarge
      ImageId: <IMAGE>
      IamInstanceProfile: {Name: elastic-train-worker}
      MetadataOptions: {HttpTokens: required, HttpEndpoint: enabled}
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 150, VolumeType: gp3, DeleteOnTermination: true}}

file_mounts:
  ~/elastic-train/elastic_agent: "./elastic_agent"
  ~/elastic-train/autoscaler: "./autoscaler"
rsync_exclude: ["**/__pycache__"]

# Every new node runs these, so they install with uv, which is quick.
setup_commands:
  - >-
    test -x ~/venv/bin/pip || python3 -m venv ~/venv || (sudo apt-get update &&
    sudo apt-get -o DPkg::Lock::Timeout=300 install -y python3-venv && python3 -m venv ~/venv)
  - ~/venv/bin/pip install uv
  - ~/venv/bin/uv pip install -p ~/venv 'ray[default]==<RAY_VERSION>' 'boto3>=1.36' 'psutil>=6' 'pydantic>=2.5,<3' tenacity
  - echo ~/elastic-train > "$(~/venv/bin/python -c 'import site; print(site.getsitepackages()[0])')/elastic-train.pth"
  - grep -q '~/venv/bin' ~/.bashrc || echo 'export PATH=~/venv/bin:$PATH' >> ~/.bashrc
head_setup_commands: []
worker_setup_commands:
  - ~/venv/bin/uv pip install -p ~/venv 'torch==<TORCH_VERSION>' numpy

# The image's LD_LIBRARY_PATH would hide torch's own CUDA and cuDNN, and Ray's launcher turns Python's warnings off.
# Nodes are launched one to a call, since Ray waits 10 minutes for the rest of a call that EC2 grants in part.
# With these health checks, Ray marks a silent node dead in about 10 s instead of a minute.
# autoscaler.aws.prepare keeps each job in one zone, and sets up the safeguards against nodes that bill for nothing.
head_start_ray_commands:
  - ~/venv/bin/ray stop
  - >-
    unset LD_LIBRARY_PATH; unset PYTHONWARNINGS; export AUTOSCALER_MAX_LAUNCH_BATCH=1;
    export PATH=~/venv/bin:$PATH AWS_DEFAULT_REGION=<REGION> RAY_USAGE_STATS_ENABLED=0;
    export ELASTIC_TRAIN_STORAGE=s3://<BUCKET>/jobs ELASTIC_TRAIN_MAX_NODES=4;
    export RAY_health_check_period_ms=1000 RAY_health_check_timeout_ms=2000 RAY_health_check_failure_threshold=3;
    export AUTOSCALER_UPDATE_INTERVAL_S=2;
    ulimit -n 65536;
    ~/venv/bin/python -m autoscaler.aws.prepare;
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
# NCCL must not choose an interface that other nodes cannot reach, such as Docker's.
worker_start_ray_commands:
  - ~/venv/bin/ray stop
  - >-
    unset LD_LIBRARY_PATH; unset PYTHONWARNINGS; export NCCL_SOCKET_IFNAME=^lo,docker,veth;
    export PATH=~/venv/bin:$PATH AWS_DEFAULT_REGION=<REGION> RAY_USAGE_STATS_ENABLED=0;
    ulimit -n 65536;
    ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
