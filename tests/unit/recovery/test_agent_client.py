"""What a worker asks of its agent before it leaves."""

from types import SimpleNamespace

from elastic_agent.recovery.agent_client import AgentClient


def test_a_leaver_stores_its_files_at_every_boundary_until_its_peers_are_ready():
    asked = []
    client = SimpleNamespace(_planned=None, _departure=4, _ask=asked.append)
    assert [AgentClient.prepared(client), AgentClient.prepared(client)] == [4, 4]
    assert [request.until for request in asked] == ["noted", "noted"]
