"""Simulated I/O for recovery/protocol.py, which makes every decision here as it does in a real worker."""

import contextlib
import signal
from typing import NamedTuple

from elastic_agent.protocol import messages as m
from elastic_agent.protocol.errors import STATE_TORN, PeerLost
from elastic_agent.recovery import protocol
from tests.simulation.clock import until
from tests.simulation.network import Group

# Every rank's post goes to every other. In a large group, a few stand for all.
_MOST_POSTS = 4


class Offer(NamedTuple):
    """What a holder sends. It is `torn` if the script writes to the state before that has been read."""

    tracked: tuple
    replica: int
    torn: bool


class Rendezvous:
    def __init__(self, script, order):
        self._script, self.number, self.group_size = script, order.number, order.group_size
        self.posts, self.groups, self.ended = set(), [], False
        self.everyone = self.open("everyone", order.rank, order.world_size)

    def open(self, name, rank, size):
        keys = {f"{name}/{poster}" for poster in range(min(size, _MOST_POSTS))}
        if rank < _MOST_POSTS:
            self._script.send(m.StoreEntries(generation=self.number, values={f"{name}/{rank}": ""}))
        group = Group(self._script, (self.number, name), rank, size, lambda: keys <= self.posts, self.fail)
        self.groups.append(group)
        if self.ended:
            group.abort()
        return group

    def end(self):
        self.ended = True
        for group in self.groups:
            group.abort()

    def fail(self, reason="A collective failed."):
        self.end()
        self._script.send(m.Broken(generation=self.number, reason=reason))


class Session:
    def __init__(self, script, kind):
        self._script, self._rendezvous_by_number = script, {}
        self._kind, self._me, self._departure = kind, protocol.Participant(), 0
        self._current = self._planned = self._entered = self._last_sum = self._rank = None
        self.overlap, self.sending, self._overwritten = protocol.Overlap.NONE, False, False
        self.overlaps = kind is protocol.StateKind.REPLICATED
        self.group = self.published = self.save_order = None
        self.group_size = 0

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

    def enter_as_holder(self):
        self._me.load("kept")
        yield from self.regroup()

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

    def repair_shards(self, odd, group):
        holders = [rank for rank in range(group.size) if rank not in odd]
        with contextlib.suppress(PeerLost):
            if group is self.group:
                yield from self._transfer_shards(self._entered, group, holders, f"repair{self._me.commits}")

    def regroup(self, admitting=False):
        me, script = self._me, self._script
        while True:
            yield from until(lambda: self._current and not self._current.ended)
            rendezvous, everyone = self._current, self._current.everyone
            script.send(m.Arrived(generation=rendezvous.number))
            self.group_size = rendezvous.group_size
            try:
                position = me.position(admitting, script.tracked.step, self.overlap)
                positions = yield from everyone.gather("table", position)
                for number in [number for number in self._rendezvous_by_number if number < rendezvous.number]:
                    self._rendezvous_by_number.pop(number).end()
                match plan := protocol.plan_regroup(positions, self._kind, self.group_size):
                    case protocol.LoadCheckpoint():
                        yield from self._restore(rendezvous, plan)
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

    def _restore(self, rendezvous, plan):
        script, group = self._script, rendezvous.everyone
        if not script.sharded:  # Every rank reads a part.
            yield from script.world.store.reach(script.send)
            yield from group.gather("read")
        if group.rank in plan.ranks:
            if self._overwritten and not script.world.store.newest:
                script.exit(-signal.SIGKILL)
                yield from until(lambda: False)
            self._me.load((yield from script.restore(self._within(rendezvous))))

    def _hand_over(self, rendezvous, plan):
        group = rendezvous.everyone
        for part in rendezvous.groups[1:]:
            part.abort()
        if len(plan.holders) < group.size and self.group_size:
            with contextlib.suppress(*[PeerLost] * (group.rank in plan.holders)):
                yield from self._transfer_shards(rendezvous, group, plan.holders, "across")
        elif group.rank not in plan.holders:
            yield from self._receive(group, plan)
        elif len(plan.holders) < group.size:
            with contextlib.suppress(PeerLost):
                yield from self._send(rendezvous, plan)
        self._me.admit(plan)
        yield from self._enter(rendezvous, range(group.size))

    def _receive(self, group, plan):
        script = self._script
        offers = yield from group.gather("layout")
        self._me.overwrite()
        self._overwritten = True
        yield script.about(script.habits.write)
        if not plan.overlap:
            yield from group.gather("transfer")
        elif group.aborted or any(offers[rank].torn for rank in plan.holders):
            yield from until(lambda: group.aborted)
            raise PeerLost("The transfer broke off.")
        script.tracked, script.replica, _ = offers[plan.holders[0]]

    def _send(self, rendezvous, plan):
        def send_aside():
            yield seconds
            self.sending = False
            if torn and not rendezvous.ended:
                self.overlap, self.overlaps = protocol.Overlap.NONE, False
                rendezvous.fail(STATE_TORN)

        script = self._script
        seconds, torn = script.about(script.habits.write), bool(plan.overlap) and script.random.random() < 0.1
        yield from rendezvous.everyone.gather("layout", Offer(script.tracked, script.replica, torn))
        if plan.overlap:
            self.sending = True
            script.spawn(send_aside())
        else:
            yield seconds
            yield from rendezvous.everyone.gather("transfer")

    def _within(self, rendezvous):
        rank = rendezvous.everyone.rank
        return rendezvous.open("first", rank, self.group_size) if self.group_size else rendezvous.everyone

    def _transfer_shards(self, rendezvous, group, holders, name):
        """Each shard travels by itself, so a loss may leave a new group with only some of them."""
        script, size = self._script, self.group_size
        number, shard = divmod(group.rank, size)
        assert holders == [rank for first in holders[::size] for rank in range(first, first + size)]
        across = rendezvous.open(f"{name}/{shard}", number, group.size // size)
        yield script.about(script.habits.write)
        states = yield from across.gather("transfer", (script.tracked, script.replica))
        if group.rank not in holders:
            script.tracked, script.replica = states[holders[0] // size]

    def _enter(self, rendezvous, holders):
        script, self._entered, everyone = self._script, rendezvous, rendezvous.everyone
        if len(holders) == everyone.size:
            self.group = everyone
            self.publish()
        else:
            self.group = rendezvous.open(f"part{holders}", holders.index(everyone.rank), len(holders))
        self._overwritten = False
        step, source = script.tracked.step, self._me.enter()
        script.send(m.Entered(generation=self.generation, step=step, source=source, checkpoint=script.loaded))
        before, self._rank = self._rank, self.group.rank
        if before is None or before > self._rank == 0:
            yield from script.files.fetch()
