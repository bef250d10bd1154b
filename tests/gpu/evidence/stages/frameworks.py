"""Measures what a join, a kill and a notice cost an unchanged Trainer or Lightning script with 1 GB of state."""

from tests.gpu.evidence.resizes import tell
from tests.gpu.evidence.stages.events import join_kill_and_notice, size_of

_IMPORTS = {"trainer": "transformers.trainer", "lightning": "pytorch_lightning"}


def run(part, folder):
    size, width = size_of("1GB")
    script, preload = f"resized_{part}.py", (_IMPORTS[part],)
    tell(lambda stage: join_kill_and_notice(stage, size), folder, width, script=script, preload=preload)
