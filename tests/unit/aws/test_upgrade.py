"""A cluster file from an earlier release still works, and `init` brings it up to date."""

from pathlib import Path

import pytest
import yaml

from autoscaler import node_types
from elastic_agent.aws import cluster_file, layout, template, upgrade
from elastic_agent.aws.doctor import examine
from elastic_agent.protocol.errors import ElasticError
from tests.rig.account import FILE, IMAGE, client, run

OLD = (Path(__file__).parents[2] / "fixtures/cluster-files/first.yaml").read_text()
EDITED = OLD.replace("VolumeSize: 150", "VolumeSize: 400").replace("auth:\n", "# Caf\u00e9's jump host.\nauth:\n")
pytestmark = pytest.mark.usefixtures("account")


def test_the_old_file_is_still_read_by_the_commands_and_the_fleet(monkeypatch):
    FILE.write_text(OLD)
    monkeypatch.setenv(node_types.CONFIG_VARIABLE, str(FILE))
    assert cluster_file.choose(None) == FILE
    assert [kind.gpus for kind in node_types.read_node_types().types] == [4, 1, 4, 1]
    finding = next(examine(FILE))
    assert finding.verdict == "warning" and "unset LD_LIBRARY_PATH" in finding.text


def test_an_unedited_file_is_written_anew_with_its_choices():
    FILE.write_text(OLD)
    before = layout.read(FILE)
    run()
    after = layout.read(FILE)
    assert (after.region, after.bucket, after.max_nodes) == ("us-west-2", "team-checkpoints", 3)
    assert after.nodes == before.nodes
    assert template.unedited(FILE.read_text()) and upgrade.missing(cluster_file.load(FILE)) == {}

    run("--max-nodes=5", "--image=latest")
    after = layout.read(FILE)
    assert (after.bucket, after.max_nodes, after.workers[0].image) == ("team-checkpoints", 5, IMAGE)


def test_another_region_gets_its_own_image_and_default_bucket():
    run("--image=ami-0a", "--gpu-types=g5.xlarge")
    run("--region=us-west-2")
    cluster = layout.read(FILE)
    assert cluster.bucket == "elastic-train-123456789012-us-west-2"
    assert {(node.instance_type, node.image) for node in cluster.workers} == {("g5.xlarge", IMAGE)}


def test_an_edited_file_gains_the_start_settings_and_loses_nothing():
    FILE.write_text(EDITED, "utf-8", newline="\r\n")
    before = FILE.read_bytes()
    with pytest.raises(ElasticError, match="Nothing was changed"):
        run(answer="n\n")
    assert FILE.read_bytes() == before

    output = run("--max-nodes=9")
    assert "it does not get --max-nodes" in output and "edits:\n    unset LD_LIBRARY_PATH;" in output
    assert upgrade.missing(cluster_file.load(FILE)) == {}
    after = FILE.read_bytes()
    for added in upgrade.missing(yaml.safe_load(EDITED)).values():
        after = after.replace(f"{added} ".encode(), b"")
    assert after == before
    assert [bucket["Name"] for bucket in client("s3").list_buckets()["Buckets"]] == ["team-checkpoints"]
    assert "Nothing to change" in run()


@pytest.mark.parametrize("style", [None, "'", '"', "|"])
def test_a_file_that_a_program_has_rewritten(style):
    text = yaml.safe_dump(yaml.safe_load(OLD), default_style=style)
    assert upgrade.missing(yaml.safe_load(upgrade.patched(text))) == {}


def test_a_variable_that_the_user_sets_is_left_to_them():
    text = OLD.replace("ulimit -n 65536;", "export LD_LIBRARY_PATH=/mine:$LD_LIBRARY_PATH;")
    assert "unset PYTHONWARNINGS" in upgrade.patched(text) and "unset LD_LIBRARY_PATH" not in upgrade.patched(text)


def test_a_command_that_cannot_be_extended_safely_is_left_and_reported():
    FILE.write_text(text := OLD.replace("ray stop\n  - >-", "ray stop\n  - &start\n    >-", 1))
    assert "put that before `ray start` yourself" in run()
    assert FILE.read_text() == text
