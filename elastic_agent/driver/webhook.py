"""Posts text to a webhook, in the form that Slack takes. The URL is a secret, so no error repeats it."""

from __future__ import annotations

import asyncio
import html

from elastic_agent import retries

# The end of a job waits for its last post, so all attempts together get only this long.
DEADLINE = 10.0
_ATTEMPTS = 4
# Of a long text, the start names the failure, and the end of its traceback has the exception.
_HEAD, _TAIL = 600, 1400


class NotPosted(Exception):
    """The message says why, and is safe to log."""


class _NotTaken(NotPosted):
    """The endpoint did not take the post, so another attempt will not show it twice."""


async def post(url: str, text: str) -> None:
    try:
        async with asyncio.timeout(DEADLINE):
            await retries.retry_async(lambda: _attempt(url, _body(text)), _NotTaken, attempts=_ATTEMPTS)
    except TimeoutError:
        raise NotPosted(f"it gave no answer in {DEADLINE:g} s") from None


def _body(text: str) -> dict[str, object]:
    if len(text) > _HEAD + _TAIL:
        text = f"{text[:_HEAD]}\n...\n{text[-_TAIL:]}"
    # Slack reads <...> as a mention or a link even with its other markup off. It decodes only &amp;, &lt; and &gt;.
    escaped = html.escape(text.encode(errors="replace").decode(), quote=False)
    return {"text": escaped, "mrkdwn": False, "unfurl_links": False, "unfurl_media": False}


async def _attempt(url: str, body: dict[str, object]) -> None:
    try:
        import aiohttp  # It comes with ray[default], which a head needs only for the command line and for this.

        async with (
            aiohttp.ClientSession(trust_env=True) as session,
            session.post(url, json=body, allow_redirects=False) as response,
        ):
            status = response.status
    except Exception as error:  # Only the error's type is kept, since its text may hold the URL.
        unsent = not isinstance(error, ImportError) and isinstance(error, aiohttp.ClientConnectorError)
        raise (_NotTaken if unsent else NotPosted)(f"the head cannot reach it ({type(error).__name__})") from None
    if status >= 300:
        raise (_NotTaken if status == 429 or status >= 500 else NotPosted)(f"it answered with HTTP status {status}")
