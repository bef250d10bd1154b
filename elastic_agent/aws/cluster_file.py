"""Finds and reads the file that a cluster was started from. It imports neither Ray nor boto3, which are slow."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from elastic_agent.aws.template import PLACEHOLDER
from elastic_agent.protocol.errors import ElasticError
from elastic_agent.protocol.spec import Submission

DEFAULT = Path("cluster.yaml")
_NEEDED = ("cluster_name", "provider.type", "provider.region", "auth.ssh_user")
_OPTIONAL = ("auth.ssh_private_key", "auth.ssh_proxy_command")
_REPAIR = "Correct it, or move it away and run `elastic-train init`."


class ClusterDown(ElasticError):
    """The file's cluster has no head."""


def choose(explicit: Path | None) -> Path | None:
    """The given file, else ./cluster.yaml once its placeholders are filled in, else None."""
    if explicit is None and (not DEFAULT.exists() or _placeholders(parse(DEFAULT))):
        return None
    load(file := explicit or DEFAULT)
    return file


def load(file: Path) -> dict[str, Any]:
    config = parse(file)
    if left := _placeholders(config):
        raise ElasticError(f"{file} still has placeholders ({', '.join(left)}). `elastic-train init` fills them in.")
    if (provider := _at(config, "provider.type")) is not None and str(provider).strip().lower() != "aws":
        raise ElasticError(f"{file} is for the provider {provider!r}, not AWS. Give that cluster's --address instead.")
    for key in _NEEDED + _OPTIONAL:
        if (value := _at(config, key)) is None and key in _NEEDED:
            raise ElasticError(f"The cluster file {file} has no {key}. {_REPAIR}")
        if value is not None and not (isinstance(value, str) and value.strip()):
            raise ElasticError(f"In the cluster file {file}, {key} must be text. Write it in quotes.")
    return config


def bound_for(file: Path, submission: Submission) -> Submission:
    """Notes whether `init` made the cluster. Every file that it has written links this package in so, edited or not."""
    by_init = "elastic-train.pth" in repr(parse(file).get("setup_commands"))
    return submission.model_copy(update={"on_cluster_of_init": by_init})


def read(file: Path) -> str:
    try:
        return file.read_text("utf-8-sig")
    except OSError as error:
        raise ElasticError(f"Cannot read the cluster file {file}: {error.strerror}. Check its path.") from None
    except UnicodeDecodeError:
        raise ElasticError(f"The cluster file {file} is not UTF-8 text. Save it as UTF-8.") from None


def parse(file: Path) -> dict[str, Any]:
    import yaml  # It is slow to import, and most commands have no cluster file.

    from elastic_agent.client import yaml_text

    text = read(file)
    try:
        yaml_text.check_size(text)
        config = yaml.load(text, yaml_text.Loader)
    except (yaml.YAMLError, ValueError) as error:  # A value that looks like a date but is none raises ValueError.
        raise ElasticError(f"The cluster file {file} {yaml_text.explain(error, text)}. {_REPAIR}") from None
    if not isinstance(config, dict):
        raise ElasticError(f"The cluster file {file} holds no settings. {_REPAIR}")
    return config


def _placeholders(config: dict[str, Any]) -> list[str]:
    return sorted(set(PLACEHOLDER.findall(repr(config))))  # In the file's text, comments would count too.


def _at(config: Any, key: str) -> Any:
    for part in key.split("."):
        config = config.get(part) if isinstance(config, dict) else None
    return config
