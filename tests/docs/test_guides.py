"""Each guide's script is taken from its page and run through what the page describes, without Ray."""

import asyncio
import json
import re
import shutil

import pytest
import torch

from elastic_agent.cli.commands.export import export
from tests.rig import manual
from tests.rig.processes import ForkedScript
from tests.rig.stage import Stage
from tests.rig.story import JOBS, Cue, kill, wait_for

# Each sample is named by its guide and by words that only it has.
SAMPLES = {
    "before": ("convert-ddp", "DistributedSampler"),
    "after": ("convert-ddp", "job.steps("),
    "unchanged": ("unchanged-script", "--resume"),
    "best": ("best-model", "def evaluate"),
    "change": ("change-a-job", "--lr"),
    "stuck": ("stuck-job", "def publish"),
    "lora": ("lora", "Trainer("),
    "adapter": ("lora", "AutoPeftModel"),
    "exact": ("lora", "exact("),
}
PRELOAD = ("transformers.trainer", "transformers.models.gpt2.modeling_gpt2", "peft")

TINY_MODEL = """
import sys
from tokenizers.pre_tokenizers import ByteLevel
from transformers import GPT2Config, GPT2LMHeadModel, GPT2Tokenizer

vocab = {token: number for number, token in enumerate(["<|endoftext|>", *sorted(ByteLevel.alphabet())])}
GPT2Tokenizer(vocab=vocab, merges=[]).save_pretrained(sys.argv[1])
config = GPT2Config(vocab_size=len(vocab), n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
GPT2LMHeadModel(config).save_pretrained(sys.argv[1])
"""


def sample(name):
    guide, words = SAMPLES[name]
    return manual.python_sample(f"docs/guides/{guide}.md", words)


def write(folder, source):
    folder.mkdir(exist_ok=True)
    (folder / "job.py").write_text(source)
    return folder / "job.py"


def replaced(source, old, new):
    assert source.count(old) == 1, old
    return source.replace(old, new)


def with_fault_point(source, line, step="step.index", rank="job.rank"):
    """Puts the fault point "stepped" in place of the line that starts with `line`."""
    (found,) = re.findall(rf"{re.escape(line)}.*", source)
    visit = f"faults.where.update(step={step}, rank={rank}); faults.point('stepped')"
    return f"import sys\nsys.path.append({str(JOBS)!r})\nimport points as faults\n{replaced(source, found, visit)}"


def run_alone(script, *args, preload=()):
    code, output = ForkedScript([str(script), *args], {}, script.parent, preload).wait()
    assert code == 0, output


def next_run(stage):
    """A stage for another submission of the same job."""
    (folder := stage.folder / "again").mkdir()
    return Stage(folder, stage.location)


def test_no_sample_is_left_out():
    guides = [page for page in manual.PAGES if page.startswith("docs/guides/")]
    assert {each for each in manual.samples(guides) if each.language == "python"} == set(map(sample, SAMPLES))


def test_the_diffs_lead_from_the_script_before_to_the_script_after():
    diffs = [each for each in manual.samples() if each.language == "diff"]
    assert {each.page for each in diffs} == {sample("before").page}
    scripts = {"-": sample("before").text.splitlines(), "+": sample("after").text.splitlines()}
    assert [line for each in diffs for line in each.text.splitlines() if line[1:] not in scripts[line[0]]] == []


def test_the_script_before_the_conversion_trains(stage, tmp_path):
    script = write(tmp_path / "job", replaced(sample("before").text, "range(10)", "range(1)"))
    assert stage.run(script, nodes="ab", min_workers=2).state == "succeeded"
    assert stage.output("model.pt").keys() == {"0.weight", "0.bias", "2.weight", "2.bias"}


def test_the_converted_script_ends_with_the_same_model_when_a_node_is_killed(stage, tmp_path):
    source = with_fault_point(replaced(sample("after").text, "epochs=10", "epochs=1"), "time.sleep(")
    source = f"import torch\ntorch.set_default_dtype(torch.float64)\n{source}"
    result = stage.run(write(tmp_path / "job", source), kill(at="stepped", step=20, rank=0), nodes="ab")
    assert (result.state, result.step) == ("succeeded", 64)
    assert "2 -> 1" in stage.said("resize")

    run_alone(write(tmp_path / "alone", source))
    torch.testing.assert_close(stage.output("model.pt"), torch.load(tmp_path / "alone/model.pt"), rtol=0, atol=1e-9)


def test_the_unchanged_script_resumes_by_its_flag(stage, tmp_path):
    def kill_once_saved(stage, visit):
        wait_for(lambda: stage.status().checkpoint_age is not None, "the first epoch's save")
        stage.kill(visit.node)

    source = with_fault_point(sample("unchanged").text, "time.sleep(", step="epoch", rank="dist.get_rank()")
    cue = Cue(kill_once_saved, at="stepped", step=1, rank=1)
    options = {"args": ("--epochs", "2"), "resume_args": ("--resume", "{latest}")}
    result = stage.run(write(tmp_path / "job", source), cue, nodes="ab", **options)
    assert (result.state, result.failures) == ("succeeded", 0)
    assert re.findall(r"epoch (\d): loss", stage.said("output")) == ["0", "1"]
    assert stage.output("last.pt")[0] == 2


def test_the_best_model_outlives_a_node_and_is_exported(stage, tmp_path):
    source = with_fault_point(sample("best").text, "job.log(loss=")
    result = stage.run(write(tmp_path / "job", source), kill(at="stepped", step=100, rank=0), nodes="ab")

    losses = {row["step"]: row["val_loss"] for row in stage.rows() if "val_loss" in row}
    best = min(losses, key=losses.get)
    assert (result.state, result.step) == ("succeeded", best + 10 * 8)
    said = export("job", stage.location, tmp_path / "best.pt", "best", [], False)
    assert f"at step {best}, where val_loss was {losses[best]:.5g}" in said


def test_a_job_is_scaled_and_cancelled_and_goes_on_with_new_settings(stage, tmp_path):
    def change(stage):
        stage.scale(1, 1, ())
        wait_for(lambda: stage.status().world_size == 1, "the job to shrink")
        stage.cancel()

    script = write(tmp_path / "job", with_fault_point(sample("change").text, "time.sleep("))
    cue = Cue(lambda stage, visit: stage.meanwhile(change), at="stepped", step=2, rank=0)
    first = stage.run(script, cue, nodes="ab", min_workers=2, args=("--total", "100000"), revision="first")
    assert (first.state, first.checkpoint_step) == ("cancelled", first.step)

    again, total = next_run(stage), first.step + 3
    second = again.run(script, nodes="a", args=("--lr", "1e-3", "--total", str(total)), revision="second")
    assert (second.state, second.step) == ("succeeded", total)
    assert "optimizer.lr is 0.001, not 0.003" in again.said()
    assert again.rows()[-1]["lr"] == pytest.approx(0, abs=1e-12)


def test_status_and_stacks_find_the_stuck_line_and_cancel_keeps_the_steps(stage, tmp_path):
    def look(stage):
        try:
            wait_for(lambda: "no sign of work" in (stage.status().reason or ""), "the job to be seen as stuck", 40)
            stacks.append(asyncio.run_coroutine_threadsafe(stage._driver.stacks(), stage._loop).result())
        finally:
            stage.cancel()

    stacks, source = [], with_fault_point(sample("stuck").text, "job.log(loss=")
    cue = Cue(lambda stage, visit: stage.meanwhile(look), at="stepped", step=29, rank=0)
    result = stage.run(write(tmp_path / "job", source), cue, nodes="ab", min_workers=2)
    assert (result.state, result.checkpoint_step) == ("cancelled", 30)
    assert [text.count(" in publish") for text in stacks] == [1]


def test_lora_goes_on_with_fewer_workers_and_its_adapter_loads(stage, tmp_path):
    def submit(stage, nodes, steps):
        stage.preload = PRELOAD
        for node in nodes:  # Each node's folder stands for the submitted one.
            shutil.copytree(script.parent, stage.folder / "nodes" / node)
        args = ("--model", model, "--steps", str(steps))
        return stage.run(script, nodes=nodes, min_workers=len(nodes), args=args, revision=str(steps))

    model, script = str(tmp_path / "model"), write(tmp_path / "job", sample("lora").text)
    run_alone(write(tmp_path / "build", TINY_MODEL), model, preload=PRELOAD)
    (script.parent / "corpus.txt").write_text("The quick brown fox jumps over the lazy dog. " * 20)
    result = submit(stage, "ab", steps=2)
    assert (result.state, result.step) == ("succeeded", 2)

    result = submit(again := next_run(stage), "a", steps=4)
    assert (result.state, result.step) == ("succeeded", 4)
    assert "at step 2" in again.said("resume")

    (home := tmp_path / "home").mkdir()
    adapter = again.download(home / "lora") / "adapter"
    assert json.loads((adapter / "adapter_config.json").read_text())["r"] == 8
    trained = "assert all(value.any() for name, value in model.named_parameters() if 'lora_B' in name)"
    run_alone(write(home, sample("adapter").text + trained), preload=PRELOAD)

    # The 900 characters make 28 samples, which are 4 steps of 8.
    exact = sample("exact").text + sample("lora").text + "assert trainer.state.epoch == 1"
    run_alone(write(script.parent, exact), "--model", model, "--steps", "4", preload=PRELOAD)
