"""Computes a submission's revision, which tells submissions apart without giving their secrets away.

A plain digest of a PIN could be reversed by trying every PIN. Secrets therefore get an HMAC, whose key is never sent.
"""

from __future__ import annotations

import contextlib
import hashlib
import hmac
import json
import os
import secrets
import tempfile
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path

from elastic_agent import debug
from elastic_agent.filesync.inventory import Inventory
from elastic_agent.protocol.packages import LOGIN_PREFIX, split_logins
from elastic_agent.protocol.spec import EARLIER_FUNCTION_MODULE, FUNCTION_MODULE, Submission
from elastic_agent.storage.environment import home


class Fingerprints:
    @cached_property
    def _key(self) -> bytes:
        file, new = home() / "fingerprint-key", secrets.token_bytes(32)
        with contextlib.suppress(OSError):  # Without a writable home folder, each submission has its own key.
            if not file.exists():
                file.parent.mkdir(parents=True, exist_ok=True)
                with tempfile.NamedTemporaryFile(dir=file.parent, buffering=0) as draft:
                    draft.write(new)
                    os.link(draft.name, file)
        return file.read_bytes() if os.access(file, os.R_OK) else new

    @property
    def key_id(self) -> str:
        return self.of_parts("key", ())

    def of_file(self, name: str, file: Path) -> str:
        return self.of_parts(f"file {name}", [file.read_bytes()])

    def of_env(self, env: Mapping[str, str]) -> dict[str, str]:
        # Neither debug logging nor the login to a package index makes it another job.
        names = (name for name in env if name != debug.VARIABLE and not name.startswith(LOGIN_PREFIX))
        return {name: self.of_parts(f"env {name}", [os.fsencode(env[name])]) for name in names}

    def of_parts(self, label: str, parts: Iterable[bytes]) -> str:
        digest = hmac.new(self._key, os.fsencode(label) + b"\0", "sha256")
        for part in parts:
            digest.update(part)
        return digest.hexdigest()[:32]


def revised(submission: Submission, inventory: Inventory, call: str = "") -> Submission:
    """Returns the submission with its revision filled in. `call` fingerprints a function and its arguments."""
    spec = submission.spec
    # Checkpoints hold the revision, so it must not change when the module that calls a function moves.
    script = EARLIER_FUNCTION_MODULE if spec.script == FUNCTION_MODULE else spec.script
    requirements, _ = split_logins(submission.requirements)
    facts = script, spec.args, requirements, inventory.public, inventory.private, inventory.env, call
    revision = hashlib.sha256(json.dumps([*facts, *map(str, spec.data)], sort_keys=True).encode()).hexdigest()[:32]
    return submission.with_settings(revision=revision)
