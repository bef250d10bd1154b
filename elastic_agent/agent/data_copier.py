"""`python -m elastic_agent.agent.data_copier ORDER`: copies one --data source, and prints messages for the driver.

It is a process of its own because listing and reading a million objects would hold up the agent's heartbeats.
"""

from __future__ import annotations

import os
import re
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from elastic_agent import retries
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.base import Frozen
from elastic_agent.protocol.errors import ElasticError, StorageError, UsageError
from elastic_agent.storage.files import files_at
from elastic_agent.storage.mirror import Mirror

T = TypeVar("T")

_REPORT_EVERY = 1.0
# An instance's credentials may fail to come for a moment, but a node that has none never gets any.
_CREDENTIALS_WITHIN = 20.0
_KMS_KEY = re.compile(r"arn:[\w-]+:kms:[\w-]+:\d+:key/[\w-]+")


class CopyOrder(Frozen):
    url: str
    folder: str
    aside: str
    timeout: float  # How long a request may keep failing.


class Copier:
    def __init__(self, order: CopyOrder) -> None:
        self._order = order
        self._mirror: Mirror | None = None
        self._trouble: str | None = None

    def copy(self) -> None:
        order, files = self._order, self._persist(lambda: files_at(self._order.url))
        if not (listed := self._persist(lambda: files.find(lambda name: True))):
            raise UsageError("There is nothing at that URL. Check its prefix, which takes no wildcards.")
        self._mirror = Mirror(listed, Path(order.folder), Path(order.aside))
        self._mirror.fill(lambda file, start, stop: self._persist(lambda: files.read(file, start, stop)))

    def progress(self) -> m.DataProgress:
        report = m.DataProgress(url=self._order.url, trouble=self._trouble)
        if mirror := self._mirror:
            facts = {"digest": mirror.digest, "files": mirror.count, "size": mirror.size, "done": mirror.done}
            return report.model_copy(update=facts)
        return report

    def _persist(self, request: Callable[[], T]) -> T:
        began = time.monotonic()

        def failed(error: StorageError) -> None:
            self._trouble, waited = str(error), time.monotonic() - began
            if _refusal(error, self._order.url):
                raise error
            if type(_root_cause(error)).__name__ == "NoCredentialsError" and waited > _CREDENTIALS_WITHIN:
                raise UsageError("It has no AWS credentials. Give the nodes an instance profile, or keys with --env.")
            if waited > self._order.timeout:
                raise UsageError(f"For {self._order.timeout:g} s (--storage-timeout), it {error}.")

        result = retries.retry(request, StorageError, failed)
        self._trouble = None
        return result


def _root_cause(error: BaseException) -> BaseException:
    return _root_cause(error.__cause__) if isinstance(error, ElasticError) and error.__cause__ else error


def _refusal(error: Exception, url: str) -> str | None:
    """Explains an answer of S3 that no retry would change."""
    response: Any = getattr(_root_cause(error), "response", None)
    answer = response.get("Error", {}) if isinstance(response, dict) else {}
    code, text, bucket = answer.get("Code") or "", answer.get("Message") or "", url.split("/")[2]
    if code == "NoSuchBucket":
        return f"There is no bucket {bucket}. Check its name."
    if code == "InvalidObjectState":
        return "Some of its objects are archived. Restore them first."
    if code in ("InvalidAccessKeyId", "SignatureDoesNotMatch"):
        return f"S3 does not accept the node's credentials ({code}). Check any that --env gives."
    if code not in ("AccessDenied", "AllAccessDisabled") and (not code.startswith("KMS.") or "Throttl" in code):
        return None
    if key := _KMS_KEY.search(text):
        return f"It may not use the data's KMS key ({code}). To allow that: `elastic-train init --kms-key {key[0]}`."
    # S3 does not always say that it was the key's policy that refused.
    return (
        f"S3 refused the read ({code}). To allow it: `elastic-train init --read-bucket {bucket}`, "
        "with `--kms-key ARN` if the data is under a KMS key."
    )


def main(order: CopyOrder) -> None:
    copier, ended = Copier(order), threading.Event()

    def end_with_the_agent() -> None:
        os.read(sys.stdin.fileno(), 1)  # The agent never writes, so this returns when the agent dies.
        os._exit(1)

    def report() -> None:
        while not ended.wait(_REPORT_EVERY):
            _say(copier.progress())

    threading.Thread(target=end_with_the_agent, daemon=True).start()
    (reporting := threading.Thread(target=report, daemon=True)).start()
    last: m.Message
    try:
        copier.copy()
        last = copier.progress().model_copy(update={"whole": True})
    except ElasticError as error:
        last = m.DataFailed(url=order.url, reason=_refusal(error, order.url) or str(error))
    except OSError as error:
        last = unusable_disk(order.url, error)
    ended.set()
    reporting.join()
    _say(last)


def unusable_disk(url: str, error: OSError) -> m.DataFailed:
    advice = "FOLDER must be inside a folder that the job may write in, on a disk with room."
    return m.DataFailed(url=url, reason=f"It cannot use {error.filename or 'its disk'} ({error.strerror}). {advice}")


def _say(message: m.Message) -> None:
    sys.stdout.buffer.write(message.encode())
    sys.stdout.buffer.flush()


if __name__ == "__main__":
    main(CopyOrder.from_json(sys.argv[1]))
