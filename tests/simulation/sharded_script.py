"""A worker whose script calls `job.shard()`. Without groups it takes part in one generation, and then restarts."""

from elastic_agent.protocol import messages as m
from elastic_agent.recovery.protocol import StateKind
from tests.simulation.elastic_script import ElasticScript


class ShardedScript(ElasticScript):
    kind = StateKind.SHARDED
    _place = None  # Its group's size and its shard, which a process keeps for good.

    def hear(self, order):
        if self._place and not self._place[0]:
            assert not isinstance(order, m.Suspend | m.Depart | m.Generation), "A shard was to outlive its generation."
        if isinstance(order, m.Generation):
            size = order.group_size
            before, self._place = self._place, (size, order.rank % (size or order.world_size))
            assert before in (None, self._place), "A process was to hold another shard."
            assert order.world_size % (size or 1) == 0, "A generation has part of a group."
        super().hear(order)

    def restore(self, group):
        source = "peer" if group.rank else (yield from super().restore(group))
        self.tracked = (yield from group.gather("checkpoints", self.tracked))[0]
        yield self.about(self.habits.write)
        self.later(2, self.agent.keep_spare)
        return source

    def send(self, message):
        if isinstance(message, m.Entered) and self.session.group_size:
            self.later(2, self.agent.keep_spare)
        super().send(message)
