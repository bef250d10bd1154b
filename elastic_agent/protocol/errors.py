"""Errors whose message is meant for the user."""

import operator
from typing import Any


class ElasticError(Exception):
    """Names a cause and the next move. Running the script again would not help."""


class UsageError(ElasticError):
    """The script uses the training API in a way that could not survive a resize."""


class StateOfOtherLoop(Exception):
    """A checkpoint was saved in another of the script's `job.steps` loops than the one that tries to load it."""


STATE_TORN = "The script wrote to its state while that was being sent to a new worker."
UNEQUAL_STATE = (
    "The tracked state holds different tensors on different workers. "
    "Change tracked objects alike on every rank, and only outside the inner loop."
)
SEPARATE_COPIES = (
    "The script trains with no process group, so each of its workers would train a separate copy of the model. "
    "Choose a DDP strategy, or submit it with --workers 1."
)


class StorageError(ElasticError):
    """Storage refused a request or could not be reached."""


class MissingKey(StorageError):
    """Nothing is stored under the key."""


class KeyExists(StorageError):
    """A write that must not replace anything found the key taken."""


class DamagedCheckpoint(ElasticError):
    """A checkpoint is incomplete or fails its checksums, so an older one is tried."""


class PeerLost(RuntimeError):
    """A collective cannot finish because its process group has been aborted."""


_EXTRAS = {
    "lightning": "pip install 'elastic-train[lightning]'",
    "pytorch_lightning": "pip install pytorch-lightning",
    "transformers": "pip install 'elastic-train[huggingface]'",
    "accelerate": "pip install 'elastic-train[huggingface]'",
}


def name_missing_extra(error: Exception) -> Exception:
    """Turns the import error of a missing framework into an ElasticError, since a retry would not install it."""
    missing = error.name if isinstance(error, ModuleNotFoundError) else None
    if missing == "horovod":
        return ElasticError("Horovod is not installed. Write `import elastic_agent.horovod as hvd` instead.")
    if missing in _EXTRAS:
        return ElasticError(
            f"The script needs {missing}, which its node does not have. Run `{_EXTRAS[missing]}` there, "
            "or list it in --requirements."
        )
    return error


def whole_number(name: str, value: Any, least: int = 1) -> int:
    if not hasattr(value, "__index__") or operator.index(value) < least:
        raise UsageError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return operator.index(value)
