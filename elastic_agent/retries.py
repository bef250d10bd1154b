"""The project's one back-off. Pauses between attempts start at 0.25 s and double up to 10 s."""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from elastic_agent import carried

carried.make_importable("tenacity")

import tenacity  # noqa: E402

T = TypeVar("T")
Errors = type[Exception] | tuple[type[Exception], ...]
OnFailure = Callable[[Any], object]


def retry(
    action: Callable[[], T],
    errors: Errors,
    on_failure: OnFailure | None = None,
    *,
    attempts: int | None = None,
    sleep: Callable[[float], Any] = time.sleep,
) -> T:
    """Calls `action` until it raises none of `errors`, or raises its last error after `attempts` calls.

    `on_failure` is given each error before the pause. It and `sleep` can end the retries by raising.
    """
    return tenacity.Retrying(sleep=sleep, **_policy(errors, on_failure, attempts))(action)


async def retry_async(
    action: Callable[[], Awaitable[T]],
    errors: Errors,
    on_failure: OnFailure | None = None,
    *,
    attempts: int | None = None,
) -> T:
    """Like `retry`, for an action that is awaited."""

    async def attempt() -> T:  # tenacity would not await what a lambda returns.
        return await action()

    return await tenacity.AsyncRetrying(**_policy(errors, on_failure, attempts))(attempt)


def _policy(errors: Errors, on_failure: OnFailure | None, attempts: int | None) -> dict[str, Any]:
    return {
        "stop": tenacity.stop_after_attempt(attempts) if attempts else tenacity.stop_never,
        "retry": tenacity.retry_if_exception_type(errors),
        "wait": tenacity.wait_exponential(multiplier=0.25, max=10),
        "before_sleep": lambda state: on_failure and on_failure(state.outcome.exception()),
        "reraise": True,
    }
