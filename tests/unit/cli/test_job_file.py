"""`submit --config`, as far as what would be sent."""

from pathlib import Path

import pytest

from elastic_agent.cli import app
from elastic_agent.cli.commands import submit
from elastic_agent.protocol.errors import ElasticError

CLEAN = """\
script: src/train.py
args: [--lr, 1e-3, 010, "two words"]
name: 010
workers: 2:8
storage: runs
max-failures: 0
local: yes
env:
  FLAG: no
  RATE: 1e-3
  EMPTY:
"""


@pytest.fixture
def sent(tmp_path, monkeypatch):
    def run(text, *args):
        Path("project/job.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        app.app(["submit", "--config", "project/job.yaml", *args], standalone_mode=False)
        return packages.pop()

    packages = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(submit, "submit_embedded", lambda package, faults: packages.append(package) or 0)
    for script in map(Path, ("project/src/train.py", "other/try.py")):
        script.parent.mkdir(parents=True)
        script.touch()
    return run


def test_values_stay_as_typed_and_paths_start_at_the_file(sent, tmp_path):
    package = sent(CLEAN)
    spec = package.submission.spec
    assert (spec.name, spec.min_workers, spec.max_workers, spec.max_failures) == ("010", 2, 8, 0)
    assert spec.args == ("--lr", "1e-3", "010", "two words")
    assert (package.selection.folder / spec.script, spec.storage) == (
        tmp_path / "project/src/train.py",
        f"{tmp_path}/project/runs",
    )
    assert package.submission.env == {"FLAG": "no", "RATE": "1e-3", "EMPTY": ""}


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n").replace("src/", "src\\"),
        CLEAN.encode("utf-16"),
        CLEAN.replace(": ", ":\t").replace("\n", " \t\n\n"),
        CLEAN.replace("max-failures", "Max_Failures").replace("workers", "--workers").replace("yes", "TRUE"),
        CLEAN.replace('[--lr, 1e-3, 010, "two words"]', "--lr\xa01e-3 010 'two words'"),
        CLEAN.partition("env")[0] + "env: [FLAG=no, RATE=1e-3, EMPTY=]",
        f"---\n{CLEAN}sync:\ndetach: off\n---\n",
    ],
    ids=["windows", "powershell", "tabs", "spelling", "args in a line", "env in a list", "nothing added"],
)
def test_other_ways_to_write_it(sent, text):
    assert sent(text) == sent(CLEAN)


def test_flags_override_it(sent, tmp_path):
    submission = sent(CLEAN, "--workers", "3", "--env", "FLAG=yes", "--storage", "here", "--", "--lr", "1").submission
    spec = submission.spec
    assert (spec.script, spec.args, spec.max_workers, spec.storage) == (
        "train.py",
        ("--lr", "1"),
        3,
        f"{tmp_path}/here",
    )
    assert submission.env == {"FLAG": "yes", "RATE": "1e-3", "EMPTY": ""}
    assert sent(CLEAN, "other/try.py").selection.folder == tmp_path / "other"
    assert sent(CLEAN, "--").submission.spec.args == ()
    assert sent(CLEAN + "on-demand-after: 5m", "--on-demand-after", "Never") == sent(CLEAN)
    assert sent(CLEAN + "detach: true", "--no-detach") == sent(CLEAN)
    assert sent(CLEAN.replace("local: yes", "cluster: gone.yaml\ndetach: true"), "--local") == sent(CLEAN)


def test_options_that_repeat_or_hold_arguments(sent):
    lines = "sync: [/a, ., b/]\nexclude: ./data\nignore: [x, y]\nresume-args: --from {latest}\nidle-timeout: never"
    typed = ["--sync", "/a", "--sync", "b", "--exclude", "/data", "--ignore", "x", "--ignore", "y"]
    spec = sent(CLEAN, *typed, "--resume-args", "--from {latest}", "--idle-timeout", "never").submission.spec
    assert (spec.sync_paths, spec.exclude, spec.ignore) == (("/a", "b"), ("/data",), ("x", "y"))
    assert (spec.resume_args, spec.idle_timeout) == (("--from", "{latest}"), None)
    assert sent(CLEAN + lines).submission.spec == spec
    assert sent(CLEAN, "--resume-args=--resume").submission.spec.resume_args == ("--resume",)


def test_a_module_and_a_list_of_world_sizes(sent, tmp_path):
    package = sent("script: src.train\nmodule: true\nworkers: [2, 4]\nlocal: true")
    spec = package.submission.spec
    assert (spec.script, spec.module, spec.world_sizes) == ("src.train", True, (2, 4))
    assert package.selection.folder == tmp_path / "project"


BROKEN = {
    "line 2: there is no key 'wokers'. Did you mean workers?": "name: a\nwokers: 2",
    "Did you mean gpus-per-worker or gpu?": "gpus: 1",
    "The keys are script, args,": "config: other.yaml",
    "line 3: max_failures is also given at line 1": "max-failures: 1\nname: a\nmax_failures: 2",
    "line 3: A is also given at line 2": "env:\n  A: 1\n  A: 2",
    "line 2: it has a character that is not allowed": "env:\n\tA: 1",
    "lines 1 to 2: mapping values": "name:\xa0a\nlocal: true",
    "lines 3 to 5: mapping values": "name: a\nenv:\n  A:secret\n\n  B: 2",
    "line 2: mapping values": "local: true\nname: a: b",
    "line 1: it has a character that is not allowed": "```yaml\nname: a\n```",
    "line 2: a key needs a colon and a space": "name: a\nworkers:2:8\nlocal: true",
    "line 2: KEY begins with ! or &": "env:\n  KEY: !secret",
    "line 2: TOKEN begins with ! or &": "env:\n  TOKEN: &secret",
    "line 1: env: --env takes NAME=VALUE": "env: [secret]",
    "line 1: max-failures: ": "max-failures: many",
    "line 1: local takes true or false": "local: maybe",
    "line 1: name takes one value": "name: [a]",
    "line 2: args cannot be split": "script: a.py\nargs: it's",
    "line 2: args has a backslash": "script: a.py\nargs: --data data\\train",
    "line 1: env seems to hold several": "env:\n  A=secret\n  B=2",
    "line 2: env seems to hold several": "name: a\nenv: A=secret B=2",
    "line 1: storage runs on into the next line": "storage: s3://b/runs\n  budget:200",
    "line 1: checkpoint-every: --checkpoint-every takes a time": "checkpoint-every: 600",
    "line 2: workers: ": "name: a\nworkers: 8:2",
    "line 3: a second document": "name: a\n---\nname: b",
    "names no script": "name: a",
    "holds no settings": "# Nothing yet",
    "not UTF-8": "name: é".encode("latin-1") + b"\n",
    "expand to too much": "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60)),
    "nested too deeply": "args: " + "[" * 60,
    "too large": "#" * 2**21,
}


@pytest.mark.parametrize("message", BROKEN)
def test_a_mistake_is_named(sent, message):
    with pytest.raises(ElasticError) as refusal:
        sent(BROKEN[message])
    assert message in str(refusal.value)
    assert "secret" not in str(refusal.value)
