"""Settings that come from the environment."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

NAMESPACE = "elastic-train"  # Of all named actors.
# Holds the submission, in base64: Ray expands ${...} in the variables that it passes on.
SUBMISSION_VARIABLE = "ELASTIC_TRAIN_SUBMISSION"


def home() -> Path:
    return Path.home() / ".elastic-train"


def default_storage() -> str:
    return os.environ.get("ELASTIC_TRAIN_STORAGE") or str(home() / "storage")


def adopt_aws_settings(env: Mapping[str, str]) -> None:
    """The actors use storage too, so the job's AWS settings are theirs as well as the script's."""
    os.environ.update({name: value for name, value in env.items() if name.startswith("AWS_")})
