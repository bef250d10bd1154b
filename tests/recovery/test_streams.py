"""Streamed data through losses and joins. The S3 server is real."""

import json

import boto3
import torch

from tests.rig.processes import ForkedScript
from tests.rig.story import JOBS, Cue, Trace, checkpoint, join, kill, replace_all

SCRIPT = JOBS / "streamed.py"
ROWS = 101


def put_shard(url, number, padding=400):
    bucket, _, prefix = url.removeprefix("s3://").partition("/")
    lines = [json.dumps({"id": id, "text": "x" * padding}) + "\n" for id in range(ROWS)[number::3]]
    boto3.Session().client("s3").put_object(Bucket=bucket, Key=f"{prefix}/{number}.jsonl", Body="".join(lines))


def batches(trace):
    """Each step's samples, from the last time that it was taken."""
    taken = {}
    for row in trace.rows():
        taken.setdefault(row["step"], {}).setdefault(row["world_size"], {})[row["rank"]] = row["ids"]
    last = {step: list(sizes.values())[-1] for step, sizes in taken.items()}
    return [[id for _, ids in sorted(last[step].items()) for id in ids] for step in sorted(last)]


def test_a_stream_from_s3_goes_through_a_kill_a_join_an_outage_and_a_total_loss(proxy, stage, bucket, tmp_path):
    for number in range(3):
        put_shard(url := f"{bucket}/data", number)
    (alone := tmp_path / "alone").mkdir()
    undisturbed = Trace(alone / "trace.jsonl")
    code, output = ForkedScript(
        [str(SCRIPT), url, '{"epochs": 2}'], {"STORY_TRACE": str(undisturbed.path)}, alone
    ).wait()
    assert code == 0, output
    expected = batches(undisturbed)
    assert [len(batch) for batch in expected] == ([12] * 8 + [5]) * 2
    first, second = sum(expected[:9], []), sum(expected[9:], [])  # noqa: RUF017
    assert sorted(first) == sorted(second) == list(range(ROWS)) != first != second

    def outage(stage, visit):
        proxy.rule = lambda method, path: None if "will be retried" in stage.said("warning") else 403

    cues = kill(rank=1, step=2), join("c", step=4), Cue(outage, step=7, rank=0), *checkpoint(16)
    args = [url, '{"epochs": 2, "num_workers": 1}']
    result = stage.run(SCRIPT, *cues, replace_all("d", step=16), nodes="ab", args=args, checkpoint_every=0.01)
    assert (result.state, result.step, result.failures) == ("succeeded", 18, 0)
    assert stage.trace.world_sizes() == [2, 1, 2, 1]
    assert "Reading the data failed, and will be retried" in stage.said("warning")
    assert batches(stage.trace) == expected
    torch.testing.assert_close(stage.output(), torch.load(alone / "outputs/result.pt"), rtol=0, atol=1e-9)

    def total(trace, node, what):
        return [row[what] for row in trace.rows(what) if row["node"] == node]

    # Of the epoch's six windows: the last two, and one of the next epoch ahead of need.
    epoch = sum(total(undisturbed, None, "bytes")) / 2
    assert 0 < sum(total(stage.trace, "d", "bytes")) < 0.6 * epoch
    assert total(stage.trace, "d", "parsed") == expected[16] + expected[17]
    second_rank = next(row["node"] for row in stage.trace.rows() if row["rank"] == 1)
    assert total(stage.trace, second_rank, "parsed")[:12] == expected[0][6:] + expected[1][6:]

    proxy.rule = lambda method, path: None
    put_shard(url, 1, padding=401)
    result = stage.run(SCRIPT, nodes="a", args=[url, '{"epochs": 3}'])
    assert (result.state, result.failures, stage.trace.rows()) == ("failed", 0, [])
    assert "1.jsonl has 14414 bytes, not 14380" in result.reason


def test_ranks_that_read_different_rows_are_stopped_before_they_train_on_them(stage):
    stage.node_env["b"] = {"DIFFERS": "30"}
    result = stage.run(SCRIPT, nodes="ab", args=["Numbers", '{"total": 9, "shuffle": false}'])
    assert (result.state, result.failures) == ("failed", 0)
    assert "Ranks 0 and 1 read different rows for step 2" in result.reason
    assert batches(stage.trace) == [list(range(12)), list(range(12, 24))]
    assert "Numbers has no state_dict()" in stage.said("warning")


def test_a_slow_replay_after_a_total_loss_is_no_hang(stage):
    stage.node_env["z"] = {"ROW_SECONDS": "0.3"}
    cues, args = (*checkpoint(4), replace_all("z", step=4)), ["Numbers", '{"total": 6, "shuffle": false}']
    result = stage.run(SCRIPT, *cues, nodes="a", args=args, checkpoint_every=0.01, step_timeout=3)
    assert result.state == "succeeded" and len({row["pid"] for row in stage.trace.of("z")}) == 1
    assert batches(stage.trace) == [list(range(at, at + 12)) for at in range(0, 72, 12)]
