"""The shipped cluster.yaml, what the fleet relies on in it, and which file a command uses."""

import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from elastic_agent.aws import cluster_file, template
from elastic_agent.protocol.errors import ElasticError

ROOT, FILE = Path(__file__).parents[3], Path("cluster.yaml")
SHIPPED = template.render(template.ClusterSettings())
FILLED = template.render(
    template.ClusterSettings("us-east-1", "us-east-1a,us-east-1b", "mine", "ami-0a", "2.61.0", "2.13.0")
)


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_shipped_file_is_the_template():
    assert (ROOT / FILE).read_text() == SHIPPED, "Run: python -m elastic_agent.aws.template > cluster.yaml"


def test_ray_accepts_it_and_adds_no_commands_of_its_own():
    from ray.autoscaler._private.util import prepare_config, validate_config

    validate_config(config := prepare_config(yaml.safe_load(FILLED)))
    assert "torch" not in str(config["head_setup_commands"]) and "torch==2.13.0" in str(config["worker_setup_commands"])
    for key in ("head_setup_commands", "worker_setup_commands", "head_start_ray_commands", "worker_start_ray_commands"):
        assert all("~/venv" in command for command in config[key])
        subprocess.run(["bash", "-n", "-c", "\n".join(config[key])], check=True)


@pytest.mark.parametrize(
    ("node", "setting"), [("head", "AUTOSCALER_MAX_LAUNCH_BATCH=1"), ("worker", "NCCL_SOCKET_IFNAME=^lo,docker,veth")]
)
def test_ray_starts_without_what_the_image_and_the_launcher_export(node, setting):
    command = yaml.safe_load(FILLED)[f"{node}_start_ray_commands"][-1]
    inherited = {"LD_LIBRARY_PATH": "/usr/local/cuda/lib", "PYTHONWARNINGS": "ignore", "PATH": "/usr/bin:/bin"}
    inherited["HOME"] = str(Path.cwd())  # It has no venv, so the head's preparation fails.
    shell = subprocess.run(
        ["bash", "-c", f"ray() {{ env; }}; {command}"], env=inherited, capture_output=True, text=True
    )
    assert setting in shell.stdout.splitlines()
    assert "LD_LIBRARY_PATH" not in shell.stdout and "PYTHONWARNINGS" not in shell.stdout


def test_node_types_are_what_the_fleet_expects():
    types = yaml.safe_load(FILLED)["available_node_types"]
    assert all(t["node_config"]["MetadataOptions"]["HttpTokens"] == "required" for t in types.values())
    head = types.pop("head")
    assert head["resources"] == {"CPU": 0} and "InstanceMarketOptions" not in head["node_config"]
    markets = {"spot": [], "on-demand": []}
    for name, worker in types.items():
        market = "spot" if "InstanceMarketOptions" in worker["node_config"] else "on-demand"
        assert worker["labels"] == {"elastic-train/node-type": name, "elastic-train/market": market}
        assert (worker["min_workers"], worker["max_workers"], worker["resources"]) == (0, 8, {"CPU": 4, "GPU": 1})
        markets[market].append(worker["node_config"]["InstanceType"])
    assert markets["spot"] == markets["on-demand"] == [gpu.name for gpu in template.DEFAULT_TYPES]


def test_the_default_counts_once_it_is_filled_in():
    assert cluster_file.choose(None) is None
    FILE.write_text(SHIPPED)
    assert cluster_file.choose(None) is None
    FILE.write_text(FILLED + "# <REGION>\n", "utf-8-sig", newline="\r\n")
    assert cluster_file.choose(None) == FILE
    assert cluster_file.choose(other := FILE.rename("other.yaml")) == other


def test_a_named_file_must_exist_and_be_filled_in():
    with pytest.raises(ElasticError, match="Cannot read"):
        cluster_file.choose(FILE)
    FILE.write_text(SHIPPED)
    with pytest.raises(ElasticError, match=r"placeholders \(<BUCKET>"):
        cluster_file.choose(FILE)


def test_the_provider_in_capitals():
    FILE.write_text(FILLED.replace("type: aws", "type: AWS"))
    assert cluster_file.choose(None) == FILE


BROKEN = {
    "aliases expand": b"a0: &a0 [x]\n"
    + b"".join(b"a%d: &a%d [*a%d, *a%d]\n" % (n + 1, n + 1, n, n) for n in range(60)),
    "not valid YAML at line 2": b"a: 1\n\tb: 2",
    "not valid YAML": b"a: 2020-99-99",
    "holds no settings": b"",
    "not UTF-8": FILLED.encode("utf-16"),
    "has no provider.region": FILLED.replace("  region:", "  regoin:").encode(),
    "has no provider.type": b"cluster_name: a\nprovider: aws",
    "ssh_user must be text": FILLED.replace("ubuntu", "[1]").encode(),
    "not AWS": FILLED.replace("type: aws", "type: gcp").encode(),
}


@pytest.mark.parametrize("message", BROKEN)
def test_a_broken_file_is_never_a_reason_to_run_locally(message):
    FILE.write_bytes(BROKEN[message])
    with pytest.raises(ElasticError, match=message):
        cluster_file.choose(None)


def test_choosing_and_the_options_of_init_load_neither_ray_nor_boto3():
    check = "import sys, elastic_agent.cli.commands.init; sys.exit(bool({'ray', 'boto3'} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", check], cwd=ROOT, check=True)
