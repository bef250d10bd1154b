"""How a script that calls `init()` regroups, after recovery/agent_client.py, rendezvous.py and membership.py."""

import contextlib

from elastic_agent.protocol import messages as m
from elastic_agent.protocol.errors import PeerLost
from tests.simulation.clock import until
from tests.simulation.network import Group

NO_STATE = -1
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
            self._script.send(m.Post(generation=self.number, key=f"{name}/{rank}", value=""))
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


class Membership:
    def __init__(self, script):
        self._script, self._rendezvous_by_number = script, {}
        self._current = self._planned = self._entered = self._tally = self._rank = None
        self._departure, self._source = 0, "peer"
        self.closed, self.group, self.published, self.save_order = NO_STATE, None, None, None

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
            case m.Posts() if order.generation in self._rendezvous_by_number:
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

    def agree(self, kind, ballot=None):
        try:
            return self._close((yield from self.group.gather(kind, ballot)))
        except PeerLost:
            return (yield from self.regroup())

    def regroup(self, admitting=False):
        while True:
            yield from until(lambda: self._current and not self._current.ended)
            rendezvous = self._current
            self._script.send(m.Arrived(generation=rendezvous.number))
            try:
                places = yield from rendezvous.everyone.gather("table", (self.closed, admitting))
                for number in [number for number in self._rendezvous_by_number if number < rendezvous.number]:
                    self._rendezvous_by_number.pop(number).end()
                holders = [rank for rank, (closed, _) in enumerate(places) if closed != NO_STATE]
                if not holders:
                    if rendezvous.everyone.rank == 0:
                        self._source, self.closed = (yield from self._script.restore()), 0
                    continue
                ahead = max(holders, key=lambda rank: places[rank][0])
                newest = places[ahead][0]
                if all(places[rank] == (newest, True) for rank in holders):
                    yield from self._hand_over(rendezvous, holders, newest)
                    return None
                tally = (yield from rendezvous.everyone.gather("spread", self._tally))[ahead]
            except PeerLost:
                continue
            if self.closed == NO_STATE or (admitting and self.closed == newest):
                continue
            if self.closed < newest - 1:
                raise PeerLost("This worker's state is out of date.")
            missed = self._close(tally) if self.closed < newest else None
            yield from self._enter(rendezvous, holders)
            return missed

    def _close(self, tally):
        self.closed, self._tally = self.closed + 1, tally
        return tally

    def _hand_over(self, rendezvous, holders, newest):
        script, group = self._script, rendezvous.everyone
        for part in rendezvous.groups[1:]:
            part.abort()
        if len(holders) < group.size:
            yield script.about(script.habits.write)
            if self.closed == NO_STATE:
                script.tracked = (yield from group.gather("transfer"))[holders[0]]
            else:
                with contextlib.suppress(PeerLost):
                    yield from group.gather("transfer", script.tracked)
        self.closed = newest + 1
        yield from self._enter(rendezvous, range(group.size))

    def _enter(self, rendezvous, holders):
        self._entered, everyone = rendezvous, rendezvous.everyone
        if len(holders) == everyone.size:
            self.group = everyone
            self.publish()
        else:
            self.group = rendezvous.open(f"part{holders}", holders.index(everyone.rank), len(holders))
        source, self._source = self._source, "kept"
        yield from self.report_entry(source)

    def report_entry(self, source):
        script = self._script
        script.send(
            m.Entered(generation=self.generation, step=script.tracked.step, source=source, checkpoint=script.loaded)
        )
        before, self._rank = self._rank, self.group.rank
        if before is None or before > self._rank == 0:
            yield from script.files.fetch()
