"""With `init(bitwise=True)`, a job ends with the bits of plain `python`, whatever has happened to its workers."""

import textwrap

from tests.rig.bitwise import assert_equal_to_plain_python
from tests.rig.scripts import PREAMBLE, run_alone
from tests.rig.story import JOBS, Cue, checkpoint, freeze, join, kill, replace_all


def leave_on_a_notice(stage, visit):
    stage.warn(visit.node, seconds=2)
    return "await the next group"


def test_a_float32_transformer_through_every_kind_of_loss(stage, tmp_path):
    cues = [
        kill(at="gathering", step=6, node="b"),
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


def test_a_resume_may_turn_it_on_and_off_but_not_change_the_device(stage, tmp_path):
    script = tmp_path / "job.py"
    body = """
        from elastic_agent.parallel import determinism
        determinism._cpu_model = lambda: sys.argv[2]
        prepare()
        for step in steps(total=int(sys.argv[3])):
            train(step)
    """
    script.write_text(PREAMBLE.replace("init()", "init(bitwise=sys.argv[1] == 'on')") + textwrap.dedent(body))

    def run(*args):
        result = stage.run(script, nodes="a", args=args)
        return result.state, f"{stage.said()} {result.reason}"

    assert run("off", "Rome", "1")[0] == "succeeded"
    for args, state, text in [
        (("on", "Rome", "2"), "succeeded", "This run turns bitwise on."),
        (("on", "Milan", "3"), "failed", "it has Milan, not Rome. Run it on workers of one kind, or leave bitwise"),
        (("off", "Milan", "3"), "succeeded", "This run turns bitwise off"),
    ]:
        outcome, log = run(*args)
        assert outcome == state and text in log


def test_a_sharded_model_is_refused(tmp_path):
    script = tmp_path / "job.py"
    script.write_text(PREAMBLE.replace("init()", "init(bitwise=True)") + "job.shard(nn.Tanh())")
    code, output = run_alone(tmp_path, script)
    assert code and "job.shard() does not work with init(bitwise=True)" in output
