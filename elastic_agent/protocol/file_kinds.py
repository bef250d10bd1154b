"""What a file's name says about it: whether it is a log or a save, and which save it is a part of."""

from __future__ import annotations

import re

# A number that tells the parts of one save apart, or else one that tells saves apart.
_NUMBER = re.compile(r"((?:rank|shard|part|layer|expert|__)[-_]?\d+|\d+-of-\d+)|\d+", re.IGNORECASE)
_LOG = re.compile(r"\.(log|out|err|csv|tsv|jsonl|wandb)$|tfevents[^/]*$|log[^/]*\.txt$", re.IGNORECASE)
_MODEL = re.compile(r"\.(pt|pth|ckpt|safetensors|distcp|bin)(\.[\w-]+)?$", re.IGNORECASE)
_SAVE = re.compile(
    r"ckpt|checkpoint|snapshot|(^|[^a-z])(state|saved?|last|latest|model|weights|resume)s?([^a-z]|$)|\.(pkl|pickle|npz|h5)$",
    re.IGNORECASE,
)
_NO_SAVE = re.compile(r"\.(png|jpe?g|gif|svg|pdf|mp4|wav|html|md|ya?ml|pyc?|lock|tmp)$|(config|args)[^/]*\.json$", re.I)


def named_like_a_log(path: str) -> bool:
    return bool(_LOG.search(path))


def named_like_a_model(path: str) -> bool:
    return bool(_MODEL.search(path))


def named_like_a_save(path: str) -> bool:
    """Whether a script may resume from the file. `path` starts at the folder in which the script is known to write."""
    if _NO_SAVE.search(path) or named_like_a_log(path):
        return False
    return named_like_a_model(path) or bool(_SAVE.search(path))


def kind_of(path: str) -> str:
    """The path without its save's number: `step-10/rank1.pt` and `step-20/rank1.pt` match, but not `rank2.pt`."""
    return _NUMBER.sub(lambda match: match[1] or "#", path)


def numbers_of(path: str) -> list[int]:
    """The numbers that `kind_of` leaves out."""
    return [int(match[0]) for match in _NUMBER.finditer(path) if not match[1]]


def is_of_one_rank(kind: str) -> bool:
    return bool(re.search(r"(rank|shard|__)[-_]?\d", kind, re.IGNORECASE))
