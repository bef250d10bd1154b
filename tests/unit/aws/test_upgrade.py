"""A cluster file from an earlier release still works, and `init` brings it up to date."""

import errno
import subprocess
import sys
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
HEAD = "head_start_ray_commands"
pytestmark = pytest.mark.usefixtures("account")


def test_the_old_file_is_still_read_by_the_commands_and_the_fleet(monkeypatch):
    FILE.write_text(OLD)
    monkeypatch.setenv(node_types.CONFIG_VARIABLE, str(FILE))
    assert cluster_file.choose(None) == FILE
    assert [kind.gpus for kind in node_types.read_node_types().types] == [4, 1, 4, 1]
    finding = next(examine(FILE))
    assert finding.verdict == "warning" and "unset LD_LIBRARY_PATH" in finding.text


def test_what_an_upgrade_starts_on_the_head_needs_only_what_the_old_file_installs():
    """An edited file keeps its set-up commands, and the packages that travel with a job do not reach Ray's monitor."""
    absent = ["tenacity", "jinja2", "typer", "torch", "numpy"]
    started = [template.PREPARE_MODULE, template.AUTOSTOP_MODULE, node_types.AWS_PROVIDER.rpartition(".")[0]]
    program = f"import sys; sys.modules.update(dict.fromkeys({absent})); import {', '.join(started)}"
    subprocess.run([sys.executable, "-c", program], check=True)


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
    assert f"65536;\r\n    {template.PREPARE} ray start --head".encode() in after
    for added in [template.PREPARE, *(" ".join(settings.values()) for settings in template.START_SETTINGS.values())]:
        after = after.replace(f"{added} ".encode(), b"")
    assert after == before
    assert client("s3").list_buckets()["Buckets"] == [] and "init --bucket team-checkpoints`" in output
    assert "Nothing to change" in run()


@pytest.mark.parametrize("style", [None, "'", '"', "|"])
def test_a_file_that_a_program_has_rewritten(style):
    text = yaml.safe_dump(yaml.safe_load(OLD), default_style=style)
    assert upgrade.missing(yaml.safe_load(upgrade.patched(text))) == {}


def test_a_variable_that_the_user_sets_is_left_to_them():
    text = OLD.replace("ulimit -n 65536;", "export LD_LIBRARY_PATH=/mine:$LD_LIBRARY_PATH;")
    assert "unset PYTHONWARNINGS" in upgrade.patched(text) and "unset LD_LIBRARY_PATH" not in upgrade.patched(text)


def test_a_command_that_cannot_be_extended_safely_is_left_and_reported():
    FILE.write_text(text := OLD.replace("ray stop\n  - >-", "ray stop\n  - &start >-", 1) + "  - *start\n")
    assert "put that before `ray start` yourself" in run()
    assert yaml.safe_load(FILE.read_text())[HEAD] == yaml.safe_load(text)[HEAD]


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("export A=1; B=2 ~/venv/bin/ray start", "export A=1; {} B=2 ~/venv/bin/ray start"),
        ("export A=1 && ray start", "export A=1 && ({} true) && ray start"),
        ("# ray start is next\nB=2 \\\n  ray start", "# ray start is next\n{} B=2 \\\n  ray start"),
    ],
)
def test_the_head_is_prepared_after_the_users_exports(command, expected):
    patched = yaml.safe_load(upgrade.patched(yaml.safe_dump({HEAD: [command]})))
    assert patched[HEAD][0].endswith(expected.format(template.PREPARE))


@pytest.mark.parametrize("text", [OLD, EDITED], ids=["unedited", "edited"])
def test_an_edit_during_the_question_is_kept(monkeypatch, text):
    FILE.write_text(text, "utf-8")
    monkeypatch.setattr("typer.confirm", lambda _: FILE.write_text(text + "# Later.\n", "utf-8"))
    with pytest.raises(ElasticError, match="has changed since"):
        run()
    assert FILE.read_text("utf-8") == text + "# Later.\n"


def test_the_file_survives_a_full_disk_and_keeps_its_link_and_mode(monkeypatch):
    (real := Path("real.yaml")).write_text(EDITED, "utf-8")
    real.chmod(0o600)
    FILE.symlink_to(real)

    def fill(path, *_, **__):
        path.write_bytes(b"")
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(ElasticError, match="No space left"):
        patch.setattr(Path, "write_text", fill)
        run()
    assert real.read_text("utf-8") == EDITED and not list(Path().glob(".real*"))
    run()
    assert FILE.is_symlink() and real.stat().st_mode & 0o777 == 0o600
    assert upgrade.missing(cluster_file.load(real)) == {}


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("s3://team${ENV}/jobs", (None, "")),
        ('s3://team"$ENV"/jobs', (None, "")),
        ("s3://team/jobs/$USER", ("team", "")),
        ('"s3://team/my jobs/"', ("team", "my jobs/")),
        ("s3://team", ("team", "")),
    ],
)
def test_storage_is_read_as_the_shell_would_or_not_at_all(value, expected):
    FILE.write_text(OLD.replace("s3://team-checkpoints/jobs", value))
    cluster = layout.read(FILE)
    assert (cluster.bucket, cluster.prefix) == expected
