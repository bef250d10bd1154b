"""Runs each of the GPU tests in a process of its own, so that one that hangs costs no other."""

import os

import pytest

from tests.gpu.evidence.part import REHEARSAL, record

_FOLDER = "tests/gpu/"


class _Plugin:
    def __init__(self):
        self.names, self.failure = [], None

    def pytest_collectreport(self, report):
        if report.failed:  # A file that cannot be imported becomes a part that fails, and the others still run.
            self.names.append(report.nodeid.removeprefix(_FOLDER))

    def pytest_collection_finish(self, session):
        # Tests with no transport use CUDA directly, so the stand-in cannot serve them.
        items = [each for each in session.items if not REHEARSAL or any("transport" in f for f in each.fixturenames)]
        # Those over gloo only explain a failure of those over NCCL, so they come last.
        self.names += sorted((each.nodeid.removeprefix(_FOLDER) for each in items), key=lambda name: "[gloo" in name)

    def pytest_runtest_logreport(self, report):
        if not report.passed:
            crash = getattr(report.longrepr, "reprcrash", None)
            self.failure = self.failure or " ".join(str(crash.message if crash else report.longrepr).split())[:300]


def run(part, folder):
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # The machine's own plugins are slow to import.
    options = ["-q", "-s", "-m", "gpu", f"--basetemp={folder}", "-p", "no:cacheprovider", "-p", "no:faulthandler"]
    options += ["-p", "pytest_timeout", "--timeout=0"]
    chosen = ["--collect-only", _FOLDER] if part == "list" else [_FOLDER + part]
    code = pytest.main([*options, *chosen], plugins=[plugin := _Plugin()])
    if part == "list" and plugin.names:
        record(parts=plugin.names)
    else:
        assert not (code or plugin.failure), plugin.failure or f"pytest ended with {code!r}. See output.log."
