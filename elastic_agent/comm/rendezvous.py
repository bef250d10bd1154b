"""Creates the process groups of one generation, whose ranks find each other through a store that the driver relays."""

from __future__ import annotations

import hashlib
import threading
from collections.abc import Callable
from datetime import timedelta

import torch.distributed as dist

from elastic_agent.comm.process_group import Group
from elastic_agent.protocol import store_codec
from elastic_agent.protocol.errors import PeerLost
from elastic_agent.protocol.messages import Broken, Generation, Message, StoreEntries


class ChannelStore(dist.Store):
    """A rendezvous store that the driver relays. It has no server to lose, and `close` ends its waits."""

    def __init__(self, publish: Callable[[str, str], None]) -> None:
        super().__init__()
        self._publish = publish
        self._values: dict[str, str] = {}  # The values are encoded by `store_codec`.
        self._changed = threading.Condition()
        self._closed = False

    def set(self, key: str, value: str | bytes) -> None:
        self._publish(key, store_codec.pack(value.encode() if isinstance(value, str) else bytes(value)))

    def get(self, key: str) -> bytes:
        self.wait([key])
        return store_codec.unpack(self._values[key])

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        # The timeout is ignored, since the driver ends a generation that takes too long to form.
        with self._changed:
            self._changed.wait_for(lambda: self._closed or self.check(keys))
            if self._closed:
                raise PeerLost("The generation ended while its group was forming.")

    def check(self, keys: list[str]) -> bool:
        return all(key in self._values for key in keys)

    def clone(self) -> ChannelStore:
        return self

    def receive(self, values: dict[str, str]) -> None:
        with self._changed:
            self._values |= values
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()


class Rendezvous:
    """Owns one generation's groups. When any of them fails, it aborts them all and tells the driver."""

    def __init__(self, order: Generation, address: str, send: Callable[[Message], None]) -> None:
        self.number, self.group_size = order.number, order.group_size
        self.store = ChannelStore(lambda key, value: send(StoreEntries(generation=order.number, values={key: value})))
        self._address, self._send = address, send
        self._lock = threading.RLock()
        self._groups: list[Group] = []
        self.ended: str | None = None
        self.everyone = self._open(order.rank, order.world_size)

    def subgroup(self, ranks: list[int]) -> Group:
        """Opens a group of only these ranks, which must include this one."""
        # The name is in every store key, so it must not grow with the number of ranks.
        name = hashlib.sha256(str(ranks).encode()).hexdigest()[:16]
        return self._open(ranks.index(self.everyone.rank()), len(ranks), name)

    def abort_subgroups(self) -> None:
        with self._lock:
            for group in self._groups[1:]:
                group.abort_with("The newcomers have been admitted.")

    def end(self, reason: str) -> None:
        with self._lock:
            self.ended = self.ended or reason
            for group in self._groups:
                group.abort_with(reason)
        self.store.close()

    def _open(self, rank: int, size: int, name: str = "everyone") -> Group:
        with self._lock:
            group = Group(dist.PrefixStore(name, self.store), rank, size, self._address, self.fail)
            self._groups.append(group)
            if self.ended:
                group.abort_with(self.ended)
            return group

    def fail(self, reason: str) -> None:
        self.end(reason)
        self._send(Broken(generation=self.number, reason=reason))
