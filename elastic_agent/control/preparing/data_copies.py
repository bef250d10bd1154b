"""Follows the copying of --data."""

from __future__ import annotations

from elastic_agent.control.context import Context
from elastic_agent.control.preparing import needs
from elastic_agent.control.state import Agent, Need
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.status import describe_bytes

# Another attempt may read all of the data again.
_PAUSE_AFTER_FAILURE = 600.0


def hear(context: Context, agent: Agent, message: m.DataProgress | m.DataFailed | m.DataReady) -> None:
    match message:
        case m.DataProgress():
            _note_progress(context, agent, message)
        case m.DataFailed():
            _refuse(context, agent, message.url, message.reason)
        case m.DataReady():
            agent.copying = None
            needs.meet(context, agent, Need.DATA)


def _note_progress(context: Context, agent: Agent, progress: m.DataProgress) -> None:
    agent.copying = progress
    if progress.digest and context.state.data_digests.setdefault(progress.url, progress.digest) != progress.digest:
        reason = "It has changed since the first node listed it. Put it back, or resume the job to use the new data."
        _refuse(context, agent, progress.url, reason)
    elif progress.whole:
        contents = f"{progress.files:,} file{'s' * (progress.files != 1)}, {describe_bytes(progress.size)}"
        context.warn_once(f"Node {agent.node.address} has {progress.url} ({contents}).", "info")


def _refuse(context: Context, agent: Agent, url: str, reason: str) -> None:
    """A job that needs the node fails, since it would otherwise pay for nodes that can never train."""
    state, text = context.state, f"Node {agent.node.address} cannot copy --data {url}. {reason}"
    if needs.prepared(state) < state.fewest_workers or not state.has_trained:
        return context.finish("failed", text)
    context.record("warning", text)
    needs.give_up_node(context, agent.node.id, _PAUSE_AFTER_FAILURE)
