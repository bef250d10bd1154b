"""The files that name a job's packages, as users really have them."""

import pytest

from elastic_agent.packages import reading
from elastic_agent.protocol.errors import ElasticError
from elastic_agent.protocol.packages import split_logins
from tests.unit.cli.test_options import write

PROJECT = '[project]\nname = "Mine"\ndependencies = ["a>1"]\n[project.optional-dependencies]\nx = ["b", "mine[x]"]\n'
SOURCES = """[project]
name = "mine"
dependencies = ["g[e]>1", "private", "torch", "member"]
[tool.uv]
index = [{name = "ours", url = "https://ours/simple"}, {name = "cu", url = "https://download.pytorch.org/whl/cu128"}]
[tool.uv.sources]
g = {git = "https://host/g", branch = "main"}
private = {index = "ours"}
torch = [{index = "cu"}]
member = {workspace = true}
"""
LOCK = """package = [
    {name = "g", version = "2", source = {git = "https://host/g?branch=main#abc"}},
    {name = "member", version = "1", source = {editable = "libs/member"}},
    {name = "private", version = "3", source = {registry = "https://ours/simple"}},
]"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_file_saved_on_windows(tmp_path, encoding):
    text = "\ufeffnumpy>=2 \r\n\r\n# Comment \\\r\n  rich \\\r\n>=13  # Why\r\n"
    (tmp_path / "requirements.txt").write_bytes(text.encode(encoding))
    assert reading.find(tmp_path, pytest.fail) == ("requirements.txt", ("numpy>=2", "rich >=13"))


@pytest.mark.parametrize(
    ("files", "lines"),
    [
        ({"pyproject.toml": "[tool.ruff]\nline-length = 100"}, []),
        ({"pyproject.toml": "[tool.ruff]", "requirements.txt": "-e .\n# Nothing else"}, []),
        ({"pyproject.toml": PROJECT}, ["a>1"]),
        ({"pyproject.toml": PROJECT, "requirements.txt": "c"}, ["c"]),
        (
            {"pyproject.toml": PROJECT, "requirements.txt": "-e .[x]", "src/a.py": ""},
            ["a>1", "b", *["--import-from ./src"] * 2],
        ),
        ({"requirements.txt": "-e .\n-e lib", "setup.py": "", "lib/setup.py": ""}, [".", "./lib"]),
        (
            {"requirements.txt": "-rmore/r.txt\n-c c.txt", "more/r.txt": "-f=w\na", "more/w/a": "", "c.txt": "a<2"},
            ["--find-links ./more/w", "a", "--constrain a<2"],
        ),
        (
            {"requirements.txt": "a @ file:///croot/a_1/work\n-e git+https://host/b#egg=b\n-i https://host/simple"},
            ["a", "git+https://host/b#egg=b", "--index-url https://host/simple"],
        ),
        (
            {
                "pyproject.toml": SOURCES,
                "uv.lock": LOCK,
                "requirements.txt": "older",
                "libs/member/pyproject.toml": PROJECT,
            },
            [
                *("g[e] @ git+https://host/g@abc", "--index https://ours/simple", "private", "torch"),
                *("a>1", "--import-from ./libs/member", "--prefer private==3"),
            ],
        ),
    ],
)
def test_what_a_folder_asks_for(tmp_path, files, lines):
    write(tmp_path, files)
    assert list(reading.find(tmp_path, pytest.fail)[1]) == lines


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("requirements.txt", "-r requirements.txt", "includes itself"),
        ("requirements.txt", "-r gone.txt", "Cannot read .*gone.txt"),
        ("requirements.txt", "-e ../elsewhere", "'../elsewhere'"),
        ("pyproject.toml", "[project", "not valid TOML"),
        ("pyproject.toml", "project = 1", "wrong form"),
    ],
)
def test_a_bad_file_is_an_error_only_if_it_was_asked_for(tmp_path, name, text, message):
    write(tmp_path, {name: text})
    with pytest.raises(ElasticError, match=message):
        reading.Reader(tmp_path).read(tmp_path / name)
    warnings = []
    assert reading.find(tmp_path, warnings.append) == ("", ()) and len(warnings) == 1


def test_logins_become_variables():
    public = "a @ git+ssh://git@host/a@v1", "-i https://me:${TOKEN}@host/simple", "b @ git+https://host/b@v1"
    lines, logins = split_logins([*public, "-f https://me:p@ss@a.b/x", "c @ git+https://token@a.b/c@v1"])
    first, second = "ELASTIC_TRAIN_LOGIN_A_B", "ELASTIC_TRAIN_LOGIN_A_B_2"
    assert lines == (*public, f"-f https://${{{first}}}@a.b/x", f"c @ git+https://${{{second}}}@a.b/c@v1")
    assert logins == {first: "me:p@ss", second: "token"}
    assert split_logins(lines) == (lines, {})
