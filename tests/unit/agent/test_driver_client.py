"""When an agent decides that it is cut off from its driver, with the times scaled down."""

import asyncio
import socket

import pytest

from elastic_agent.agent import driver_client
from elastic_agent.protocol.spec import Invitation


@pytest.fixture
def head(monkeypatch):
    """A driver that accepts nothing, with room in its backlog for the agent's connection and one knock."""
    monkeypatch.setattr(driver_client, "CUT_OFF_AFTER", 0.3)
    monkeypatch.setattr(driver_client, "_KNOCK_AFTER", 0.05)
    monkeypatch.setattr(driver_client, "_CONNECT_TIMEOUT", 0.2)
    with socket.create_server(("127.0.0.1", 0), backlog=1) as listener:
        yield listener


def link_to(head, exists=None):
    invitation = Invitation(worker=1, host="127.0.0.1", port=head.getsockname()[1], secret="s", threads=1)
    return driver_client.DriverClient(invitation, lambda: exists)


async def stays_until(link, end):
    running = asyncio.create_task(link.run(print))
    assert not (await asyncio.wait([running], timeout=1.5))[0]
    end()
    assert await running is False


def test_a_stalled_driver_cuts_nobody_off_and_a_lost_one_does(head):
    asyncio.run(stays_until(link_to(head), head.close))


def test_a_driver_that_is_being_restarted_is_waited_for(head):
    link = link_to(head, exists=True)
    link.connections = 1
    head.close()
    asyncio.run(stays_until(link, lambda: setattr(link, "_driver_exists", lambda: False)))
