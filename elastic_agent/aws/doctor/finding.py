"""The result of one check."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal, ParamSpec

from botocore.exceptions import BotoCoreError, ClientError

from elastic_agent.aws import api

P = ParamSpec("P")
Verdict = Literal["ok", "warning", "unchecked", "failed"]
Verdicts = Iterator[tuple[Verdict, str]]


@dataclass(frozen=True)
class Finding:
    verdict: Verdict
    subject: str
    text: str


def checked(subject: str, check: Callable[P, Verdicts], *args: P.args, **kwargs: P.kwargs) -> Iterator[Finding]:
    """A look-up that AWS refuses or does not answer says nothing about the subject, which is then unchecked."""
    try:
        for verdict, text in check(*args, **kwargs):
            yield Finding(verdict, subject, text)
    except (BotoCoreError, ClientError) as error:
        yield Finding("unchecked", subject, unanswered(error))


def unanswered(error: BotoCoreError | ClientError) -> str:
    if not isinstance(error, ClientError):
        return f"{str(error).rstrip('.')}. Try again."
    if api.denied(error):
        return f"These credentials may not call {error.operation_name} ({api.code(error)}). Use ones that may."
    return f"AWS answered {error.operation_name} with: {api.cause(error)}."
