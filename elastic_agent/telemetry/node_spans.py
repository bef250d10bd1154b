"""Records which nodes a run holds and how many workers train, as a series of changes."""

from __future__ import annotations

from dataclasses import dataclass, field

from elastic_agent.control.state import State
from elastic_agent.protocol.history import NodeSpan, WorldSize
from elastic_agent.telemetry import status


@dataclass
class NodeSpans:
    size: int = 0
    spans: dict[str, NodeSpan] = field(default_factory=dict)  # The spans that have not ended, by node.

    def resized(self, state: State, time: float) -> list[WorldSize]:
        size = state.mode.world_size if status.is_formed(state) else min(self.size, len(state.mode.holders))
        before, self.size = self.size, size
        return [WorldSize(time=time, step=state.step, size=size)] if size != before else []

    def changed(self, state: State, time: float) -> list[NodeSpan]:
        held = {a.node.id: a.node for a in status.present(state) if a.hello or a.node.id in state.nodes}
        changes = [_close(state, self.spans.pop(node), time) for node in sorted(self.spans.keys() - held.keys())]
        for node in held.values():
            span, machine = self.spans.get(node.id), state.nodes.get(node.id, node).machine
            # A node's instance type may become known only later.
            if not span or (node.id in state.nodes and machine and machine.launched and not span.launched):
                start = span.start if span else time
                self.spans[node.id] = NodeSpan(node=node.id, address=node.address, start=start, **dict(machine or ()))
                changes.append(self.spans[node.id])
        return changes


def _close(state: State, span: NodeSpan, time: float) -> NodeSpan:
    gone = span.node in state.unconfirmed_nodes or span.node not in state.nodes
    ending = "preempted" if span.node in state.notices else "lost" if gone else "released"
    return span.model_copy(update={"end": time, "ending": ending})
