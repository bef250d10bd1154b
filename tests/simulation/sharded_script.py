"""A worker whose script calls `job.shard()`. It takes part in one generation, and the driver then restarts it."""

from elastic_agent.protocol import messages as m
from elastic_agent.recovery.protocol import StateKind
from tests.simulation.elastic_script import ElasticScript


class ShardedScript(ElasticScript):
    kind = StateKind.SHARDED
    _has_generation = False

    def hear(self, order):
        assert not isinstance(order, m.Suspend | m.Depart), "A sharded script was to outlive its generation."
        if isinstance(order, m.Generation):
            assert not self._has_generation, "A sharded script got a second generation."
            self._has_generation = True
        super().hear(order)

    def restore(self, group):
        source = "peer" if group.rank else (yield from super().restore(group))
        self.tracked = (yield from group.gather("checkpoints", self.tracked))[0]
        yield self.about(self.habits.write)
        self.later(2, self.agent.keep_spare)
        return source
