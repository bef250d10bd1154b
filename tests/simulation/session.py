"""Simulated I/O for recovery/protocol.py, which makes every decision here as it does in a real worker."""

import contextlib

from elastic_agent.protocol import messages as m
from elastic_agent.protocol.errors import PeerLost
from elastic_agent.recovery import protocol
from tests.simulation.clock import until
from tests.simulation.network import Group

# Every rank's post goes to every other. In a large group, a few stand for all.
_MOST_POSTS = 4


class Rendezvous:
    def __init__(self, script, order):
        self._script, self.number = script, order.number
        self.posts, self.groups, self.ended = set(), [], False
        self.everyone = self.open("everyone", order.rank, order.world_size)

    def open(self, name, rank, size):
        keys = {f"{name}/{poster}" for poster in range(min(size, _MOST_POSTS))}
        if rank < _MOST_POSTS:
            self._script.send(m.StoreEntries(generation=self.number, values={f"{name}/{rank}": ""}))
        group = Group(self._script, (self.number, name), rank, size, lambda: keys <= self.posts, self._failed)
        self.groups.append(group)
        if self.ended:
            group.abort()
        return group

    def end(self):
        self.ended = True
        for group in self.groups:
            group.abort()

    def _failed(self):
        self.end()
        self._script.send(m.Broken(generation=self.number, reason="A collective failed."))


class Session:
    def __init__(self, script, kind):
        self._script, self._rendezvous_by_number = script, {}
        self._kind, self._me, self._departure = kind, protocol.Participant(), 0
        self._current = self._planned = self._entered = self._last_sum = self._rank = None
        self.group = self.published = self.save_order = None

    @property
    def generation(self):
        return self._entered.number

    def hear(self, order):
        if isinstance(order, m.Suspend) or (isinstance(order, m.Generation) and not order.planned):
            for rendezvous in self._rendezvous_by_number.values():
                rendezvous.end()
            self._rendezvous_by_number, self._planned, self._departure, self.save_order = {}, None, 0, None
        match order:
            case m.Generation():
                rendezvous = self._rendezvous_by_number[order.number] = Rendezvous(self._script, order)
                if order.planned and self._current:
                    self._planned = rendezvous
                else:
                    self._current = rendezvous
            case m.Depart():
                self._departure = order.generation
            case m.StoreEntries() if order.generation in self._rendezvous_by_number:
                self._rendezvous_by_number[order.generation].posts.update(order.values)
            case m.Save():
                self.save_order = order

    def prepared(self):
        if self.group is not self._entered.everyone:
            return self.generation
        return self._planned.number if self._planned and self._planned.everyone.connected else self._departure

    def publish(self):
        self.published = self.generation, self.group

    def admit(self, generation=0):
        if self._planned and self._planned.number == generation:
            self._current, self._planned = self._planned, None
        elif generation and generation == self._departure:
            self._current = None
        yield from self.regroup(admitting=True)

    def agree(self, point, values=None):
        try:
            self._last_sum = yield from self.group.gather(point, values)
        except PeerLost:
            return (yield from self.regroup())
        self._me.commit()
        return self._last_sum

    def repair(self, odd):
        if odd:
            self._me.discard()
        yield from self.admit()

    def regroup(self, admitting=False):
        me, script = self._me, self._script
        while True:
            yield from until(lambda: self._current and not self._current.ended)
            rendezvous, everyone = self._current, self._current.everyone
            script.send(m.Arrived(generation=rendezvous.number))
            try:
                positions = yield from everyone.gather("table", me.position(admitting, script.tracked.step))
                for number in [number for number in self._rendezvous_by_number if number < rendezvous.number]:
                    self._rendezvous_by_number.pop(number).end()
                match plan := protocol.plan_regroup(positions, self._kind):
                    case protocol.LoadCheckpoint() if everyone.rank in plan.ranks:
                        me.load((yield from script.restore(everyone)))
                    case protocol.Reinstate() if everyone.rank == plan.rank:
                        me.reinstate()
                    case protocol.Admit():
                        yield from self._hand_over(rendezvous, plan)
                        return None
                    case protocol.CatchUp():
                        shared_sum = (yield from everyone.gather("spread", self._last_sum))[plan.ahead]
            except PeerLost:
                continue
            if isinstance(plan, protocol.CatchUp) and (verdict := me.catch_up(plan, admitting)) != "wait":
                self._last_sum = shared_sum
                yield from self._enter(rendezvous, plan.holders)
                return shared_sum if verdict == "finish" else None

    def _hand_over(self, rendezvous, plan):
        script, group = self._script, rendezvous.everyone
        for part in rendezvous.groups[1:]:
            part.abort()
        if len(plan.holders) < group.size:
            yield script.about(script.habits.write)
            if group.rank not in plan.holders:
                script.tracked, script.replica = (yield from group.gather("transfer"))[plan.holders[0]]
            else:
                with contextlib.suppress(PeerLost):
                    yield from group.gather("transfer", (script.tracked, script.replica))
        self._me.admit(plan)
        yield from self._enter(rendezvous, range(group.size))

    def _enter(self, rendezvous, holders):
        script, self._entered, everyone = self._script, rendezvous, rendezvous.everyone
        if len(holders) == everyone.size:
            self.group = everyone
            self.publish()
        else:
            self.group = rendezvous.open(f"part{holders}", holders.index(everyone.rank), len(holders))
        step, source = script.tracked.step, self._me.enter()
        script.send(m.Entered(generation=self.generation, step=step, source=source, checkpoint=script.loaded))
        before, self._rank = self._rank, self.group.rank
        if before is None or before > self._rank == 0:
            yield from script.files.fetch()
