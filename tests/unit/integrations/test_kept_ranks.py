"""Which scripts keep a rank that a change of workers would make stale."""

import ast

import pytest

from elastic_agent.integrations.in_place.kept_ranks import Script

RANK = "rank = int(os.environ['RANK'])\n"


def script(source):
    """The script is running at each line that calls `train()` or `main()`."""
    lines = [at for at, line in enumerate(source.splitlines(), 1) if line.strip() in ("train()", "main()")]
    return Script({ast.parse(source): lines})


def hook(body, before="", after=""):
    return f"{before}class Log:\n  def on_log(self, state):\n    {body}\n{after}train()"


def kept_in(method, line):
    return f"  def {method}(self, state):\n    {line}\n"


@pytest.mark.parametrize(
    ("source", "name"),
    [
        (hook("if rank == 0: save()", RANK), "rank"),
        (hook("if is_first(): save()", RANK + "def is_first(): return rank == 0\n"), "rank"),
        (hook("save(rank)", "def start():\n  global rank\n  rank = dist.get_rank()\n"), "rank"),
        (hook("writer.add(1)", RANK + "if rank == 0:\n  writer = Writer()\n"), "writer"),
        (hook("writer.add(1)", RANK + "writer = Writer() if rank == 0 else None\n"), "writer"),
        (hook("save(self.on)", RANK, kept_in("__init__", "self.on = state") + "Log(rank == 0)\n"), "self.on"),
        (hook("save(self.on)", RANK, kept_in("__init__", "self.on = rank == 0")), "self.on"),
        (hook("save(self.on)", "", kept_in("on_train_begin", "self.on = state.is_world_process_zero")), "self.on"),
        (RANK + "def score(rows): return rows[rank]\nTrainer(compute_metrics=score)\ntrain()", "rank"),
        ("def main():\n  train()\n" + hook("save(rank)", "", RANK).replace("train()", "main()"), "rank"),
    ],
)
def test_a_rank_that_training_reads_is_found(source, name):
    assert script(source).read_in_training()[1] == name


@pytest.mark.parametrize(
    "source",
    [
        hook("if state.is_world_process_zero: save()", RANK),
        hook("if rank == 0: print(state)", RANK),
        hook("rank = state.process_index; save(rank)", RANK),
        hook("use(device)", RANK + "if rank != -1:\n  device = 'cuda'\n"),
        hook("self.file.write('')", "", kept_in("on_train_begin", "if state.is_global_zero: self.file = open('a')")),
        RANK + "def download(): return rank\ndownload()\ntrain()",
        RANK + "def main():\n  prepare(rank)\n  train()\nfire(main)\nmain()",
    ],
)
def test_a_rank_that_is_asked_for_or_not_used_in_training_is_no_obstacle(source):
    assert script(source).read_in_training() is None


@pytest.mark.parametrize(
    ("source", "name"),
    [
        (RANK + "train()\nif rank == 0: save()", "rank"),
        (RANK + "def finish():\n  if rank == 0: save()\ntrain()\nfinish()", "rank"),
        (RANK + "for fold in folds:\n  if rank == 0: save()\n  train()", "rank"),
        ("def main():\n  on = trainer.is_global_zero\n  train()\n  if on: save()\nmain()", "on"),
        (RANK + "def main():\n  on = rank == 0\n  train()\n  if on: save()\nmain()", "on"),
        (RANK + "prepare(rank)\ntrain()\nif rank == 0: print('done')", None),
        ("train()\n" + RANK + "if rank == 0: save()", None),
    ],
)
def test_a_rank_that_is_read_after_the_training_is_found(source, name):
    assert script(source).read_later() == name


def test_a_callback_that_only_some_ranks_add_is_found():
    assert script(
        "if trainer.is_world_process_zero():\n  trainer.add_callback(Log())\ntrain()"
    ).chooses_callbacks_by_rank()
    assert script(RANK + "callbacks = [Log()] if rank == 0 else []\ntrain()").chooses_callbacks_by_rank()
    assert not script(RANK + "if rank == 0:\n  prepare()\ncallbacks = [Log()]\ntrain()").chooses_callbacks_by_rank()
