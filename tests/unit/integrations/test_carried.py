"""Which variables a loop carries along, as read from its source."""

import textwrap

import pytest

from elastic_agent.integrations.accelerate.carried import Line


@pytest.fixture
def line(tmp_path):
    def at(number, source):
        (file := tmp_path / "job.py").write_text(textwrap.dedent(source).strip())
        return Line(str(file), number)

    return at


def test_only_what_is_assigned_before_it_is_read_is_temporary(line):
    source = """
        for epoch in epochs(3):
            total = 0
            for x, y in loader:
                total += train(x, y)
            if total < best:
                best, path = total, f"{epoch}.pt"
            stale, scale = stale + 1, 2
        load(path)
        def train(x, y):
            return scale * model(x, y)
    """
    assert line(1, source).temporaries() == {"epoch", "total", "x", "y"}


@pytest.mark.parametrize(
    ("after", "read"),
    [("print(f'{epoch}')", {"epoch"}), ("loss = test(); print(loss)", set()), ("[loss for loss in scores]", set())],
)
def test_what_the_code_after_a_loop_reads(line, after, read):
    assert line(1, f"for epoch in epochs(3):\n    loss = train()\n{after}").read_after() == read


@pytest.mark.parametrize(
    ("header", "body", "count"),
    [
        ("x, y in loader", "train(x, y)", None),
        ("i, x in enumerate(loader)", "print(i)", None),
        ("i, x in enumerate(loader)", "print(i, file=table)", "i"),
        ("i, x in bar", "train(x, i % 2)", "i"),
        ("x in islice(loader, 3)", "train(x)", "the count of islice()"),
        ("_, x in zip(range(3), loader)", "train(x)", "the count of range()"),
    ],
)
def test_a_count_of_batches_matters_unless_it_is_only_printed(line, header, body, count):
    assert line(2, f"bar = tqdm(enumerate(loader))\nfor {header}:\n    {body}").count() == count
