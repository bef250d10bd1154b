import asyncio
import subprocess

import pytest

from elastic_agent import retries
from elastic_agent.client import bundle
from elastic_agent.protocol.spec import JobSpec
from tests.rig.installs import bare_python


def failing(times):
    errors = [OSError(number) for number in range(times)]

    def action():
        if errors:
            raise errors.pop(0)
        return "done"

    return action


def test_pauses_double_up_to_ten_seconds_and_each_failure_is_reported():
    pauses, failures = [], []

    assert retries.retry(failing(8), OSError, failures.append, sleep=pauses.append) == "done"

    assert pauses == [0.25, 0.5, 1, 2, 4, 8, 10, 10]
    assert [error.args[0] for error in failures] == list(range(8))


def test_the_last_error_is_raised_when_the_attempts_run_out():
    with pytest.raises(OSError, match="2"):
        retries.retry(failing(8), OSError, attempts=3, sleep=lambda _: None)


def test_other_errors_are_not_retried():
    with pytest.raises(OSError, match="0"):
        retries.retry(failing(1), KeyError)


def test_a_coroutine_is_retried():
    action, failures = failing(1), []

    assert asyncio.run(retries.retry_async(lambda: asyncio.to_thread(action), OSError, failures.append)) == "done"
    assert len(failures) == 1


@pytest.mark.parametrize(("installed", "used"), [((), "sent"), (("tenacity",), "venv")])
def test_tenacity_travels_with_a_job_and_yields_to_an_installed_copy(tmp_path, installed, used):
    bundle.packages(tmp_path / "sent", JobSpec(name="job", script="job.py", storage="/a/folder"))
    python = bare_python(tmp_path / "venv", "pydantic", *installed)
    program = "from elastic_agent import retries; print(retries.tenacity.__file__)"

    found = subprocess.check_output([python, "-c", program], env={"PYTHONPATH": tmp_path / "sent"}, cwd=tmp_path)

    assert found.decode().startswith(str(tmp_path / used))
