"""The reference's samples run, the manual's commands parse, and its links lead somewhere."""

import ast
import builtins
import inspect
import re
import shutil
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
import typer

import elastic_agent
from elastic_agent.cli.app import app
from elastic_agent.client import options
from tests.rig import manual
from tests.rig.processes import ForkedScript

CLI = typer.main.get_command(app)

# Samples run as they are printed, so their thousands of steps are cut short from outside.
THREE_STEPS = """
import elastic_agent

def _init_and_stop_early(seed=0, init=elastic_agent.init):
    job = init(seed)
    job.every(3, job.stop)
    return job

elastic_agent.init = _init_and_stop_early
"""

# What the fragments take for granted.
GIVEN = """
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import cross_entropy, cross_entropy as loss_fn
from torch.nn.utils import clip_grad_norm_
from torch.utils.data import TensorDataset

class Block(nn.Linear):
    pass

def Net():
    return nn.Sequential(Block(4, 8), nn.ReLU(), Block(8, 3))

def set_up(module):
    job = elastic_agent.init()
    optimizer = torch.optim.AdamW(job.replicate(module).parameters())
    job.track(model=module, optimizer=optimizer)
    return job, module, optimizer

def steps():
    return job.steps(dataset, global_batch=8, micro_batch=4, total=3)

def train(step):
    for x, y in step:
        step.backward(loss_fn(model(x), y))
    optimizer.step()

def assert_trained():
    assert step.index == 2 and 0 < step.loss < 10
    assert [state["step"] for state in optimizer.state.values()] == [3] * len(list(model.parameters()))

images, labels = torch.randn(20, 4), torch.arange(20) % 3
dataset = TensorDataset(images, labels)
"""

# A line `<<PAGE: WORDS>>` stands for the page's Python sample that has those words.
SCRIPTS = {
    "readme": """
        <<README.md: job.steps(>>
        assert_trained()
    """,
    "loop": """
        <<docs/reference/api.md: job.replicate(>>
        assert_trained()
        Net().load_state_dict(torch.load("outputs/model.pt"))
    """,
    "tokens": """
        job, model, optimizer = set_up(nn.Embedding(3, 3))
        dataset = TensorDataset(torch.randint(3, (20, 2)), torch.stack([labels, torch.full((20,), -100)], 1))
        for step in steps():
            <<docs/reference/api.md: weight=>>
            optimizer.step()
        assert_trained()
    """,
    "evaluation": """
        job, model, optimizer = set_up(Net())
        val_set = dataset
        <<docs/reference/api.md: def score>>
        assert_trained()
        assert step.metrics["accuracy"] in (0, 0.25, 0.5, 0.75, 1)
    """,
    "loops": """
        job, model, optimizer = set_up(Net())
        corpus = labelled = dataset
        <<docs/reference/loops.md: job.steps(>>
        assert step.index == 2 and [state["step"] for state in optimizer.state.values()] == [1, 1]
        Net().load_state_dict(torch.load("pretrained.pt"))
    """,
    "passes": """
        from torch.nn.functional import normalize, softplus

        parts = {name: nn.Linear(4, 4) for name in ("image", "text", "generator", "critic")}
        model = nn.ModuleDict(parts)
        model.log_scale, generator, critic = nn.Parameter(torch.zeros(())), model.generator, model.critic
        job, model, optimizer = set_up(model)
        job.track(critic_optimizer=(critic_optimizer := torch.optim.SGD(critic.parameters())))
        log_probability, reward = lambda x, y: model.image(x)[:, 0], lambda x, y: y[:, 0]
        dataset = TensorDataset(images, -images)
        for step in steps():
            <<docs/reference/passes.md: critic_optimizer>>
            <<docs/reference/passes.md: def embed>>
            <<docs/reference/passes.md: step.rows>>
        assert [optimizer.state[each]["step"] for each in (generator.bias, model.log_scale)] == [3, 3]
        assert optimizer.state[model.image.bias]["step"] == 15
    """,
    "stream": """
        import pathlib, types

        def tokenizer(text, **options):
            return types.SimpleNamespace(input_ids=list(text.encode()))

        def loss_fn(output, tokens):
            return output.square().mean()

        pathlib.Path("corpus/train").mkdir(parents=True)
        pathlib.Path("corpus/train/0.jsonl").write_text('{"text": "abc"}\\n' * 1030)
        job, model, optimizer = set_up(nn.Embedding(128, 2))
        <<docs/reference/data.md: def sample>>
        assert_trained()
    """,
    "sharded": """
        <<docs/reference/fsdp.md: job.shard(>>
        assert_trained()
        <<docs/reference/fsdp.md: get_model_state_dict>>
        Net().load_state_dict(torch.load("outputs/model.pt"))
    """,
    "meta-device": """
        class Rotary(nn.Module):
            def __init__(self):
                super().__init__()
                self.register_buffer("frequencies", torch.empty(3))

            def forward(self, x):
                return x * self.frequencies

        def frequencies():
            return torch.tensor([1.0, 2.0, 3.0])

        <<docs/reference/fsdp.md: def init>>
        job = elastic_agent.init()
        with torch.device("meta"):
            model = Net().append(Rotary())
        optimizer = torch.optim.AdamW(job.shard(model, wrap=Block, init=init).parameters())
        job.track(model=model, optimizer=optimizer)
        for step in steps():
            train(step)
        assert_trained()
        assert model[-1].frequencies.equal(frequencies()) and model[0].weight.full_tensor().abs().max() < 0.2
    """,
    "horovod": """
        <<docs/reference/horovod.md: import>>
        hvd.init()
        assert hvd.allreduce(images).equal(images)
    """,
    # The job is real, and the two services are not.
    "trackers": """
        from unittest.mock import Mock

        wandb, mlflow = Mock(run=None), Mock(**{"active_run.return_value": None, "search_runs.return_value": []})
        job, model, optimizer = set_up(Net())
        for step in steps():
            train(step)
            <<docs/reference/monitoring.md: wandb>>
            <<docs/reference/monitoring.md: mlflow>>
        wandb.init.assert_called_with(id=job.run_id, resume="allow")
        wandb.init().log.assert_called_with({"loss": step.loss}, step=2)
        mlflow.start_run.assert_called_with(run_name=job.run_id)
    """,
}
FIRST_JOB = "<<docs/guides/convert-ddp.md: job.steps(>>"
READING_WEIGHTS = """
    import safetensors.torch
    import torch
    from torch import nn

    exported, model = (nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 2)) for _ in range(2))
    <<docs/reference/checkpoints.md: load_file>>
    exported, model = model, exported
    <<docs/reference/checkpoints.md: dcp.load>>
    torch.testing.assert_close(model.state_dict(), exported.state_dict(), rtol=0, atol=0)
"""

# These are not run. Each has its reason, and the names that it takes for granted.
ONLY_RESOLVED = {
    ("docs/reference/python.md", "elastic_agent.submit("): ("needs a Ray cluster", {"train", "model"}),
    ("docs/reference/python.md", "tune.Tuner("): ("needs a Ray cluster", {"train"}),
    ("docs/reference/huggingface.md", "elastic_agent.epochs("): ("Accelerate takes seconds to import", {"accelerator"}),
    ("docs/reference/data.md", "load_dataset("): ("`datasets` takes seconds to import", {"datasets", "sample"}),
}


def run(source, folder):
    (folder / "sample.py").write_text(source)
    code, output = ForkedScript([str(folder / "sample.py")], {}, folder).wait()
    assert code == 0, output


def test_no_sample_is_left_out():
    known = [sample for script in [*SCRIPTS.values(), FIRST_JOB, READING_WEIGHTS] for sample in manual.named_in(script)]
    known += [manual.python_sample(*place) for place in ONLY_RESOLVED]
    for sample in manual.samples():
        where = f"{sample.page}, line {sample.line}"
        if sample.language in ("python", "diff"):
            in_a_guide = sample.page.startswith("docs/guides/")  # test_guides.py answers for those.
            assert in_a_guide or sample in known, f"{where}: add this sample to SCRIPTS, or else to ONLY_RESOLVED."
        elif sample.language not in ("yaml", *manual.SHELLS):
            assert sample.language in ("", "text"), f"{where}: nothing checks {sample.language}."
            code = re.search(r"^(\$ |elastic-train [a-z-]|import |script:)|\bjob\.\w+\(", sample.text, re.MULTILINE)
            assert not code, f"{where}: name this sample's language, so that it is checked."


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_python_sample_runs(name, tmp_path):
    run(THREE_STEPS + GIVEN + manual.fill(SCRIPTS[name]), tmp_path)


def test_the_first_guides_commands_run_and_their_results_can_be_read(stage, tmp_path, monkeypatch):
    (script := tmp_path / "job.py").write_text(THREE_STEPS + manual.fill(FIRST_JOB))
    result = stage.run(script, nodes="a")
    assert (result.state, result.step) == ("succeeded", 3)

    for name in ("first", "NAME"):
        shutil.copytree(Path(stage.location, "job"), tmp_path / "jobs" / name)
    monkeypatch.setenv("ELASTIC_TRAIN_STORAGE", str(tmp_path / "jobs"))
    monkeypatch.chdir(tmp_path)
    typed = [words for words in manual.commands("docs/guides/convert-ddp.md") if words[0] not in ("submit", "verify")]
    for words in [*typed, ["export", "NAME"], ["download", "NAME", "--checkpoint", "-o", "checkpoint"]]:
        assert not app(words, standalone_mode=False), words
    assert Path("first.html").exists() and Path("first.safetensors").exists()
    run(manual.fill(READING_WEIGHTS), tmp_path)


@pytest.mark.parametrize(("page", "words"), ONLY_RESOLVED)
def test_a_sample_that_cannot_run_here_uses_names_and_arguments_that_exist(page, words):
    from elastic_agent.client.handle import Handle
    from elastic_agent.client.submitting import pack

    tree = ast.parse(manual.python_sample(page, words).text)
    compile(tree, page, "exec")
    imports = [node for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
    real = {"elastic_agent": elastic_agent, "job": Handle.__new__(Handle)}
    exec(compile(ast.Module(imports, []), page, "exec"), real)

    names = [node for node in ast.walk(tree) if isinstance(node, ast.Name)]
    assigned = {name.id for name in names if isinstance(name.ctx, ast.Store)}
    assert {name.id for name in names} - assigned - real.keys() - vars(builtins).keys() == ONLY_RESOLVED[page, words][1]

    def resolve(node):
        if isinstance(node, ast.Attribute) and (owner := resolve(node.value)):
            return getattr(owner, node.attr)
        return real.get(node.id) if isinstance(node, ast.Name) else None

    job_options = {*options.JobOptions.__annotations__, *inspect.signature(pack).parameters}
    for node in ast.walk(tree):
        resolve(node)
        if isinstance(node, ast.Call) and (function := resolve(node.func)):
            given = inspect.signature(function).bind(*node.args, **{each.arg: each for each in node.keywords})
            assert given.arguments.get("options", {}).keys() <= job_options


def test_the_public_names():
    names = {getattr(elastic_agent, name).__name__ for name in elastic_agent.__all__}
    assert names >= {"ElasticError", "Handle", "Job", "Step", "exact", "init", "log", "stream", "submit"}
    assert not hasattr(elastic_agent, "Missing")


def check_flags(words):
    """Parses a command's options. Only the parser runs, so `--install-completion` installs nothing."""
    command, words = (CLI, words) if words[0].startswith("-") else (CLI.commands[words[0]], words[1:])
    command.make_parser(command.context_class(command, **CLI.context_settings)).parse_args(list(words))


def check_command(words):
    check_flags(words)
    if words[0].startswith("-") or "--help" in words:
        return
    given = CLI.commands[words[0]].make_context(words[0], words[1:]).params
    if words[0] == "submit":
        settings = {name: given[name] for name in options.JobOptions.__annotations__}
        options.job_spec(str(given["script"]), given["module"], given["args"] or (), "job", settings, False)
    assert all((manual.ROOT / word).exists() for word in words if word.startswith("examples/"))


@pytest.mark.parametrize("page", manual.PAGES)
def test_commands_and_job_files_parse(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("job.yaml").write_text("script: job.py")
    for sample in manual.samples([page]):
        if sample.language == "yaml":
            Path("job.yaml").write_text(sample.text)
            check_command(["submit", "--config", "job.yaml"])
    for words in manual.commands(page):
        check_command(words)
    # In a sentence, a command may lack its arguments and its last option's value.
    for text in manual.quoted(page):
        first, *rest = re.sub(r"[][]", "", text).split() or [""]
        if rest and (first == "elastic-train" or first in CLI.commands):
            check_flags([*rest, "VALUE"] if first == "elastic-train" else [first, *rest, "VALUE"])


@pytest.mark.parametrize(
    ("line", "error"),
    [
        ("sumbit job.py", "sumbit"),
        ("submit job.py --wrokers 2", "--wrokers"),
        ("submit job.py --checkpoint-every 5", "with its unit"),
        ("export", "Missing argument"),
    ],
)
def test_a_wrong_command_would_be_noticed(line, error):
    with pytest.raises((KeyError, typer.TyperException, elastic_agent.ElasticError)) as raised:
        check_command(line.split())
    assert error in getattr(raised.value, "format_message", raised.value.__str__)()


def test_the_manual_has_every_command_and_option_and_its_tables_no_others():
    quoted = {word for page in manual.PAGES for text in manual.quoted(page) for word in re.findall(r"[\w-]+", text)}
    parameters = [each for command in CLI.commands.values() for each in command.params if each.opts[0][0] == "-"]
    assert CLI.commands.keys() <= quoted
    assert [each.opts for each in parameters if quoted.isdisjoint(each.opts)] == []
    for page in manual.PAGES:
        rows = re.findall(r"^\| `(-[\w-]+)", (manual.ROOT / page).read_text("utf-8"), re.MULTILINE)
        assert set(rows) <= {name for each in parameters for name in each.opts}, page


def test_every_page_that_the_source_names_exists():
    folders = ("elastic_agent", "autoscaler", "benchmarks", "examples")
    files = [path for folder in folders for path in (manual.ROOT / folder).rglob("*") if path.is_file()]
    files += [manual.ROOT / "cluster.yaml", manual.ROOT / "Makefile"]
    named = {
        page for path in files if path.suffix != ".pyc" for page in re.findall(r"docs/[\w/-]+\.md", path.read_text())
    }
    assert "docs/reference/api.md" in named
    assert named - set(manual.PAGES) == set()


@pytest.mark.parametrize("page", [*manual.PAGES, *(page.name for page in manual.ROOT.glob("C*.md"))])
def test_links_and_anchors_resolve(page):
    for link in manual.links(page):
        if not (parts := urlsplit(unquote(link))).scheme:
            target = ((manual.ROOT / page).parent / (parts.path or Path(page).name)).resolve()
            assert target.exists(), link
            assert not parts.fragment or parts.fragment in manual.anchors(target), link
