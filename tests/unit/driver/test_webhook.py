"""One post to a webhook."""

import asyncio
import threading

import pytest

from elastic_agent.driver import webhook as posting
from tests.rig.webhook import SECRET


def post(webhook, text="hello"):
    asyncio.run(posting.post(webhook.url, text))


def test_text_cannot_mention_link_or_format(webhook):
    post(webhook, 'my_job_1 <!channel> <http://a|b> &lt; *x* "é" \udc80')
    assert webhook.texts == ['my_job_1 &lt;!channel&gt; &lt;http://a|b&gt; &amp;lt; *x* "é" ?']
    assert webhook.posts[0]["mrkdwn"] is False


def test_a_long_text_keeps_its_start_and_its_end(webhook):
    post(webhook, "Job failed." + "x" * 10**6 + "ValueError")
    (text,) = webhook.texts
    assert text.startswith("Job failed.") and text.endswith("ValueError") and len(text) < 3000


def test_a_busy_endpoint_is_tried_again(webhook):
    webhook.answer = iter([429, 503, 200]).__next__
    post(webhook)
    assert len(webhook.posts) == 3


@pytest.mark.parametrize("status", [307, 404])
def test_a_refusal_or_a_redirect_is_final(webhook, status):
    webhook.answer = lambda: status
    with pytest.raises(posting.NotPosted, match=f"HTTP status {status}$"):
        post(webhook)
    assert len(webhook.posts) == 1


def test_a_slow_endpoint_gets_one_post_and_a_deadline(webhook, monkeypatch):
    monkeypatch.setattr(posting, "DEADLINE", 2)
    over = threading.Event()
    webhook.answer = lambda: over.wait() and 200
    with pytest.raises(posting.NotPosted, match="no answer in 2 s"):
        post(webhook)
    over.set()
    assert len(webhook.posts) == 1


def test_the_error_for_a_dead_endpoint_does_not_name_it(webhook):
    webhook.close()
    with pytest.raises(posting.NotPosted, match="cannot reach it") as caught:
        post(webhook)
    assert SECRET not in str(caught.value) and "127.0.0.1" not in str(caught.value)
