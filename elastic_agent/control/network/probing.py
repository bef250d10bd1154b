"""Finds out which nodes cannot reach each other. One agent on each node tries to connect to the others.

A job that takes steps is not probed. One that stands still may only be slow, so each node tries a few peers at a time.
All pairs are tried only once something has failed.
"""

from __future__ import annotations

from elastic_agent.control.context import Context
from elastic_agent.control.network.state import Pair, ProbeRound
from elastic_agent.control.state import Agent, State
from elastic_agent.protocol import messages as m

FEW_PEERS = 16
# Shares of the heartbeat timeout. A failed collective is blamed on the script after a whole one.
_TIMEOUT = 1 / 2
_PAUSE = 1 / 6


def watch(context: Context) -> set[Pair]:
    """Begins and ends rounds of probes. Returns the pairs of nodes that failed in a round that has just ended."""
    state, network = context.state, context.state.network
    if network.step != state.step or not state.mode.connected:
        network.step, network.moved_at = state.step, context.now
    since = context.now if state.mode.broken_at is None else state.mode.broken_at
    network.trouble_at = (network.trouble_at or since) if in_trouble(state) else None
    # An ordinary loss explains a failed collective within the pause. A round from before it is too old to wait for.
    paused = context.now - _PAUSE * state.spec.heartbeat_timeout
    urgent = network.trouble_at is not None and network.began_at < network.trouble_at < paused
    if urgent or not (current := network.round):
        _begin_if_due(context, urgent)
    elif _overdue(context) or current.asked.keys() & state.agents.keys() <= current.answers.keys():
        return _conclude(context, current)
    return set()


def note_probed(state: State, agent: Agent, probed: m.Probed) -> None:
    if (current := state.network.round) and current.number == probed.number:
        current.answers[agent.id] = probed.unreached


def in_doubt(state: State) -> bool:
    """Whether ranks that stand still may be about to be explained by a partition."""
    return bool(state.network.round or state.network.failed - state.network.cut)


def in_trouble(state: State) -> bool:
    """Whether a collective has failed, and nothing has explained that yet."""
    failings = (agent.worker.failing for agent in state.mode.connected)
    return state.mode.broken_at is not None or any(failing and failing.broken is not None for failing in failings)


def _begin_if_due(context: Context, urgent: bool) -> None:
    state, network, timeout = context.state, context.state.network, context.state.spec.heartbeat_timeout
    period = min(timeout, (state.spec.step_timeout or 2 * timeout) / 2)
    if not urgent and context.now - network.ended_at < (_PAUSE * timeout if in_doubt(state) else period):
        return
    probers = {a.node.id: a for a in reversed(state.agents.values()) if a.hello and a.hello.probe_port}
    thorough = urgent or bool(network.failed) or any(a in probers and b in probers for a, b in network.cut)
    since = min(network.moved_at, state.mode.forming_since)
    # After a stall of the driver, the workers know better how long they have stood still.
    still = max([context.now - since, *(a.worker.stall.seconds for a in state.mode.connected if a.worker.stall)])
    waiting = still > period and len({agent.node.id for agent in state.mode.connected}) > 1
    if len(probers) > 1 and (thorough or waiting):
        _begin(context, sorted(probers.values(), key=lambda agent: agent.id), thorough)
    else:
        network.round, network.failed = None, set()


def _begin(context: Context, probers: list[Agent], thorough: bool) -> None:
    network, timeout, others = context.state.network, context.state.spec.heartbeat_timeout, len(probers) - 1
    count = others if thorough else min(others, FEW_PEERS)
    distances = [1 + (network.rounds * count + each) % others for each in range(count)]
    network.rounds, network.began_at = network.rounds + 1, context.now
    nodes = {agent.id: agent.node.id for agent in probers}
    network.round = ProbeRound(network.rounds, nodes, count == others)
    for place, agent in enumerate(probers):
        peers = (probers[(place + distance) % len(probers)] for distance in distances)
        addresses = {peer.id: (peer.node.address, peer.hello.probe_port) for peer in peers if peer.hello}
        context.send([agent], m.Probe(number=network.rounds, peers=addresses, timeout=_TIMEOUT * timeout))


def _overdue(context: Context) -> bool:
    late = (context.now - context.state.network.began_at) / context.state.spec.heartbeat_timeout - _TIMEOUT
    return late > 1 or (late > _PAUSE and in_trouble(context.state))


def _conclude(context: Context, ended: ProbeRound) -> set[Pair]:
    """Two rounds in a row must agree, and both ends must answer in each: a node that has died is not cut off."""
    state, network = context.state, context.state.network
    nodes = {agent: node for agent, node in ended.asked.items() if agent in state.agents}
    heard = {node for agent, node in nodes.items() if agent in ended.answers}
    unreached = {
        (min(node, nodes[peer]), max(node, nodes[peer]))
        for agent, node in nodes.items()
        for peer in ended.answers.get(agent, ())
        if peer in nodes
    }
    failed = set(filter(heard.issuperset, unreached))
    if ended.complete and network.was_complete:
        healed = set(filter(heard.issuperset, network.cut - failed - network.failed))
        network.cut = network.cut - healed | failed & network.failed
    network.round, network.ended_at, network.failed, network.was_complete = None, context.now, failed, ended.complete
    return unreached
