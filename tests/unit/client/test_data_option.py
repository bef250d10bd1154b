"""--data, from what is typed to what is sent."""

from pathlib import Path

import pytest

from elastic_agent.client import options, submitting
from elastic_agent.protocol.errors import ElasticError
from tests.unit.cli.test_options import write
from tests.unit.client.test_sending import cluster  # noqa: F401


def sources(*typed, **others):
    return [str(each) for each in options.job_spec("src/job.py", False, (), "", {"data": typed, **others}, False).data]


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        (" S3://b/Sets/x/ : ./data/ \r\n", "s3://b/Sets/x:data"),
        ("s3://b:/mnt//x/", "s3://b:/mnt/x"),
        ("s3://b/:~/x", "s3://b:~/x"),
        ("s3://b/at 12:30:my data", "s3://b/at 12:30:my data"),
    ],
)
def test_ways_to_type_it(typed, meant):
    assert sources(typed, meant) == [meant]


@pytest.mark.parametrize(
    ("typed", "error"),
    [
        *((each, "takes s3://BUCKET/PREFIX:FOLDER") for each in ("s3://b/p", "s3://b/p:", "gs://b/p:x", "data:x")),
        *((f"s3://b/p:{each}", "FOLDER of its own") for each in (".", "/", "//", "~", "~me/x", "../x", "a/../..")),
        ("s3://b/p:src", "also hold the script"),
        ("s3://b/p:/scratch", "also hold --sync /scratch/run"),
        ("s3://b/p:other", "also hold --data s3://"),
        ("s3://b/p:other/inner", "also hold --data s3://"),
    ],
)
def test_mistakes(typed, error):
    with pytest.raises(ElasticError, match=error):
        sources(typed, "s3://b/q:other", sync="/scratch/run")


def test_every_way_to_submit_takes_it_and_leaves_the_local_copy_behind(cluster, monkeypatch):  # noqa: F811
    write(Path(), {"set[1]/x": "local", "set1/x": "", "src/set[1]/x": ""})
    Path("job.yaml").write_text("data:\n- s3://b/p:set[1]\n- s3://b/q:/mnt/q")
    revision = cluster.run("submit", "--data", "s3://b/p:set[1]", "--data", "s3://b/q:/mnt/q")
    spec = cluster.package.submission.spec
    assert [str(each) for each in spec.data] == ["s3://b/p:set[1]", "s3://b/q:/mnt/q"] and spec.may_use_s3
    assert {name for name in cluster.files() if name.endswith("/x")} == {"set1/x", "src/set[1]/x"}
    for command in (["submit", "--config", "job.yaml"], ["resume"]):
        assert cluster.run(*command) == revision
        assert cluster.package.submission.spec.data == spec.data
    monkeypatch.setattr(submitting, "connect", lambda spec: (spec, {}))
    assert submitting.pack("job.py", data="s3://b/p:set[1]").submission.spec.data == spec.data[:1]

    assert cluster.run("submit", "--data", "s3://b/new:set[1]") != revision
    assert cluster.changes == ["--data changed from `'s3://b/p:set[1]' s3://b/q:/mnt/q` to `'s3://b/new:set[1]'`."]
