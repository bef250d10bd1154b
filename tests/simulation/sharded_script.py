"""A script that calls `job.shard()`, after training/fsdp_session.py."""

from elastic_agent.protocol import messages as m
from elastic_agent.protocol.errors import PeerLost
from tests.simulation.clock import until
from tests.simulation.elastic_script import ElasticScript
from tests.simulation.membership import Membership


class ShardedMembership(Membership):
    def admit(self, generation=0):
        script = self._script
        yield from until(lambda: self._current)
        self._entered, self.group = self._current, self._current.everyone
        script.send(m.Arrived(generation=self.generation))
        self.publish()
        try:
            source = "peer" if self.group.rank else (yield from script.restore())
            script.tracked = (yield from self.group.gather("checkpoints", script.tracked))[0]
            yield script.about(script.habits.write)
            yield from self.group.gather("loaded")
        except PeerLost:
            yield from self.regroup()
        yield from self.report_entry(source)
        script.later(2, script.worker.keep_spare)

    def hear(self, order):
        assert not isinstance(order, m.Suspend | m.Depart), "A sharded script was to outlive its generation."
        assert not (isinstance(order, m.Generation) and self._current), "A sharded script got a second generation."
        super().hear(order)

    def regroup(self, admitting=False):
        yield from until(lambda: False)


class ShardedScript(ElasticScript):
    sharded = True

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.membership = ShardedMembership(self)
