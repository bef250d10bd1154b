"""Python imports this at its start, so every process of a part writes its stacks when it is asked to, or crashes."""

import faulthandler
import os
import sys
from importlib import machinery, util


def _listen():
    file = os.open(f"{os.environ['EVIDENCE_LOGS']}/{os.getpid()}.stacks", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    faulthandler.register(int(os.environ["EVIDENCE_STACK_SIGNAL"]), file)
    faulthandler.enable(file)


if "EVIDENCE_LOGS" in os.environ:
    _listen()
    os.register_at_fork(after_in_child=_listen)

# The machine may have a module of this name too, which this one hides.
if hidden := machinery.PathFinder.find_spec(__name__, [path for path in sys.path if path != os.path.dirname(__file__)]):
    hidden.loader.exec_module(util.module_from_spec(hidden))
