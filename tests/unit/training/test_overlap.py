"""Which scripts let a newcomer go without a micro-batch."""

import pytest

from elastic_agent.training.overlap import needs_a_micro_batch

LOOP = """def forward(self, x):
    self.entropy = x.mean()
{elsewhere}
for step in job.steps(data):
    for x, y in step:
        loss = criterion(model(x), y)
        step.backward(loss)
        {inside}
    optimizer.step()
    {after}
"""


@pytest.mark.parametrize(
    ("inside", "after", "elsewhere", "needed"),
    [
        ("step.average(loss=loss)", "job.log(loss=step.loss, norm=model.weight.norm())", "", False),
        ("pass", "job.log(loss=loss.item())", "", True),
        ("meter.update(loss.item())", "print(meter.mean)", "", True),
        ("record(seen, y)", "print(max(seen))", "", True),
        ("last['y'] = y", "print(last['y'])", "", True),
        ("pass", "pass", "job.every(9, lambda: print(loss))", True),
        ("pass", "print(model.entropy)", "", True),
    ],
)
def test_a_script_that_uses_the_inner_loops_values_after_it(tmp_path, inside, after, elsewhere, needed):
    (script := tmp_path / "job.py").write_text(LOOP.format(inside=inside, after=after, elsewhere=elsewhere))
    assert needs_a_micro_batch(str(script), 5) == needed
    assert needs_a_micro_batch(str(script), 9)


@pytest.mark.parametrize(
    ("first", "inside", "needed"),
    [
        ("pass", "loss = model(x); step.backward(loss)", False),
        ("pass", "yield x.cuda()", True),
        ("pass", "self.loss = model(x)", True),
        ("pass", "losses.append(model(x))", True),
        ("global loss", "loss = model(x)", True),
    ],
)
def test_an_inner_loop_in_a_function_whose_caller_may_use_its_values(tmp_path, first, inside, needed):
    source = f"def train(self, step, losses):\n    {first}\n    for x in step:\n        {inside}\n"
    (script := tmp_path / "job.py").write_text(source)
    assert needs_a_micro_batch(str(script), 3) == needed
