"""`python -m elastic_agent.training.main SCRIPT [ARG...]`: runs a script as a worker's process."""

from __future__ import annotations

import os
import runpy
import sys
import traceback

from torch.distributed.elastic.multiprocessing.errors import get_error_handler

from elastic_agent.protocol.errors import ElasticError, UsageError
from elastic_agent.training import job, link


def run(script: str, args: list[str]) -> int:
    errors = get_error_handler()
    errors.initialize()
    script = os.path.abspath(script)
    sys.argv = [script, *args]
    sys.path.insert(0, os.path.dirname(script))
    try:
        try:
            runpy.run_path(script, run_name="__main__")
        except SystemExit as ending:
            if ending.code:
                raise
        job.script_succeeded()
    except Exception as error:
        _drop_own_frames(error, script)
        errors.record_exception(error)
        if isinstance(error, UsageError) or not isinstance(error, ElasticError):
            traceback.print_exception(error)
        if link.current:
            link.current.report_failure(error)
        return 1
    return 0


def _drop_own_frames(error: BaseException, script: str) -> None:
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename != script:
        frames = frames.tb_next
    if frames or isinstance(error, SyntaxError):
        error.__traceback__ = frames


if __name__ == "__main__":
    sys.exit(run(sys.argv[1], sys.argv[2:]))
