"""Makes AWS clients whose calls fail within seconds, and turns their errors into messages for the user."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import boto3
from botocore import exceptions
from botocore.config import Config

from elastic_agent.protocol.errors import ElasticError

_SHORT_TIMEOUTS = Config(connect_timeout=4, read_timeout=15, retries={"mode": "standard", "total_max_attempts": 2})
_BAD_CREDENTIALS = {"AuthFailure", "ExpiredToken", "InvalidClientTokenId", "RequestExpired", "SignatureDoesNotMatch"}
_SIGN_IN = "Run `aws configure` or `aws sso login`, or set AWS_PROFILE."


class Aws:
    def __init__(self, region: str | None, **credentials: Any) -> None:
        self._session: Any = boto3.Session(region_name=region, **credentials)
        self._clients: dict[str, Any] = {}
        if self._session.get_credentials() is None:
            raise ElasticError(f"No AWS credentials were found. {_SIGN_IN}")
        if not self._session.region_name:
            raise ElasticError("No AWS region is set. Give --region, such as us-east-1.")
        self.region: str = self._session.region_name

    def client(self, service: str) -> Any:
        if service not in self._clients:
            self._clients[service] = self._session.client(service, config=_SHORT_TIMEOUTS)
        return self._clients[service]


def unless(absent: str, call: Callable[..., Any], **arguments: Any) -> Any:
    """Returns the call's answer, or None if AWS gives the error code `absent`."""
    try:
        return call(**arguments)
    except exceptions.ClientError as error:
        if code(error) != absent:
            raise
    return None


def code(error: exceptions.ClientError) -> str:
    return error.response.get("Error", {}).get("Code", "")


def denied(error: Exception) -> bool:
    """Whether the caller lacks a permission. An answer to S3's HEAD has no body, so its code is the HTTP status."""
    if not isinstance(error, exceptions.ClientError):
        return False
    return "AccessDenied" in code(error) or code(error) in ("UnauthorizedOperation", "403")


def cause(error: exceptions.ClientError) -> str:
    # EC2 ends a refusal with a thousand characters that only an administrator can decode.
    message = error.response.get("Error", {}).get("Message", "").partition(" Encoded authorization")[0]
    return f"{message.rstrip('.')} ({code(error)})"


@contextlib.contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except exceptions.ClientError as error:
        if code(error) in _BAD_CREDENTIALS:
            raise ElasticError(f"AWS does not accept these credentials: {cause(error)}. {_SIGN_IN}") from error
        move = "Use credentials that are allowed to do this." if denied(error) else "Put that right and try again."
        raise ElasticError(f"AWS refused {error.operation_name}: {cause(error)}. {move}") from error
    except (exceptions.ConnectionError, exceptions.HTTPClientError) as error:
        raise ElasticError(f"AWS cannot be reached. {error}. Check the network and the region's name.") from error
    except exceptions.BotoCoreError as error:
        raise ElasticError(f"The AWS settings cannot be used: {str(error).rstrip('.')}. {_SIGN_IN}") from error
