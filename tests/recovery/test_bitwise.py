"""With `init(bitwise=True)`, a job ends with the bits of plain `python`, whatever has happened to its workers."""

from tests.rig.bitwise import assert_equal_to_plain_python
from tests.rig.story import JOBS, Cue, checkpoint, freeze, join, kill, replace_all


def leave_on_a_notice(stage, visit):
    stage.warn(visit.node, seconds=2)
    return "await the next group"


def test_a_float32_transformer_through_every_kind_of_loss(stage, tmp_path):
    cues = [
        kill(step=6, node="b"),
        freeze(at="forward", step=8, node="c"),
        join("e", "f", step=9),
        Cue(leave_on_a_notice, at="after", step=12, node="e"),
        *checkpoint(16),
        replace_all("g", "h", step=16),
    ]
    stage.node_env = {node: {"THREADS": str(1 + place % 3)} for place, node in enumerate("abcdefgh")}
    stage.node_env["a"]["FORWARD_SECONDS"] = "4"
    stage.run(JOBS / "transformer.py", *cues, nodes="abcd", args=["19"], checkpoint_every=0.01)
    assert_equal_to_plain_python(stage, tmp_path, "19")
    assert stage.trace.world_sizes()[:5] == [4, 3, 2, 4, 3]
    assert "To suit their speeds" in stage.said()
    scales = {row["step"]: row["scale"] for row in stage.trace.rows()}
    assert scales[2] == scales[1] / 2  # The GradScaler has seen the overflow.
