"""Many agents in one process. Each has its own connection, and sends what a real agent and its worker would."""

from __future__ import annotations

import contextlib
import functools
import heapq
import itertools
import random
import selectors
import socket
import struct
import time
from collections import defaultdict
from collections.abc import Callable
from multiprocessing.connection import Connection

from elastic_agent.protocol import messages as m
from elastic_agent.protocol import store_codec
from elastic_agent.protocol.batches import BatchPlan, DataDigest
from elastic_agent.protocol.exchange import UNNUMBERED, frame, unframe
from elastic_agent.protocol.manifest import CheckpointId, Layout, Piece, Shard
from elastic_agent.protocol.spec import Invitation

# Steps this short make a script report as often as it ever does.
STEP = 0.05
BEAT_PERIOD, _REPORT_PERIOD, _STALL_PERIOD = 0.25, 0.2, 0.5
_PLAN = BatchPlan(samples=10**9, global_batch=10**6, micro_batch=1, shuffle=True, seed=0)
_CONFIRM, _ENTRIES = b'["Confirm"', b'["StoreEntries"'


def serve(driver: Connection) -> None:
    """Takes an Invitation, an agent's number to lose it, or "beats" to count them. It ends with the driver."""
    with contextlib.suppress(ConnectionError, EOFError):
        Crowd(driver).run()


class Crowd:
    def __init__(self, driver: Connection) -> None:
        self.driver, self.selector = driver, selectors.DefaultSelector()
        self.agents: dict[int, LightAgent] = {}
        self.beats = 0
        self._told: dict[int, list[tuple[LightAgent, m.Generation]]] = defaultdict(list)
        self._lost_at: float | None = None
        self._timers: list[tuple[float, int, float, LightAgent, Callable[[], None]]] = []
        self._order, self._began = itertools.count(), time.monotonic()

    @property
    def step(self) -> int:
        return int((time.monotonic() - self._began) / STEP)

    def run(self) -> None:
        self.selector.register(self.driver, selectors.EVENT_READ)
        while True:
            for key, _ in self.selector.select(0.001):
                if key.data:
                    key.data.read()
                else:
                    self._obey(self.driver.recv())
            now = time.monotonic()
            for _ in range(100):  # Then it reads again, even if it is behind.
                if not self._timers or self._timers[0][0] > now:
                    break
                _, _, period, agent, action = heapq.heappop(self._timers)
                if agent.id in self.agents:
                    action()
                    heapq.heappush(self._timers, (now + period, next(self._order), period, agent, action))

    def every(self, period: float, agent: LightAgent, action: Callable[[], None]) -> None:
        first = time.monotonic() + random.uniform(0, period)
        heapq.heappush(self._timers, (first, next(self._order), period, agent, action))

    def note_told(self, agent: LightAgent, order: m.Generation) -> None:
        """Agents answer only once all have heard, or this one process would delay the news for the later ones."""
        self._told[order.number].append((agent, order))
        if len(self._told[order.number]) == order.world_size:
            if self._lost_at:
                self.driver.send(time.monotonic() - self._lost_at)
            for told, its_order in self._told.pop(order.number):
                told.regroup(its_order)

    def _obey(self, command: Invitation | int | str) -> None:
        if isinstance(command, Invitation):
            self.agents[command.worker] = LightAgent(self, command)
        elif isinstance(command, int):
            self._lost_at = time.monotonic()
            self.selector.unregister(lost := self.agents.pop(command).socket)
            lost.close()
        else:
            self.driver.send(self.beats)


class LightAgent:
    def __init__(self, crowd: Crowd, invitation: Invitation) -> None:
        self._crowd, self.id = crowd, invitation.worker
        self.socket = socket.create_connection((invitation.host, invitation.port))
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket.sendall(b"%s%d\n" % (invitation.secret.encode(), self.id))
        crowd.selector.register(self.socket, selectors.EVENT_READ, self)
        self._unread, self._greeted = b"", False
        self._sent = self._received = self._awaited = 0
        self._order: m.Generation | None = None
        self._save: m.Save | None = None
        self._logged: int | None = None  # The last step, while it trains.

    def read(self) -> None:
        if self.id not in self._crowd.agents:
            return
        if not (data := self.socket.recv(2**18)):
            raise ConnectionError
        *lines, self._unread = (self._unread + data).split(b"\n")
        for number, line in map(unframe, lines):
            self._received = number or self._received
            if line.startswith(_ENTRIES):  # Only counted: one process could not parse what a thousand do.
                self._count_entries(line.count(b"everyone/"))
            elif not line.startswith(_CONFIRM):
                self._obey(m.decode(line))
            elif not self._greeted:
                self._greet()

    def _greet(self) -> None:
        self._greeted = True
        self._send(m.Hello(agent=self.id, pid=self.id, torch="2.13.0", device="0", free_port=1, probe_port=1))
        self._send(m.Warm())
        self._crowd.every(BEAT_PERIOD, self, self._beat)

    def _obey(self, order: m.Message) -> None:
        match order:
            case m.Launch():
                self._send(m.Initialized())
                self._send(m.HasGpu(memory=2**34))
                self._send(m.Ready(plan=_PLAN, data=DataDigest(exact="", sums=()), total_steps=10**9))
                self._crowd.every(_REPORT_PERIOD, self, self._report_progress)
                self._crowd.every(_REPORT_PERIOD, self, self._report_metrics)
                self._crowd.every(_STALL_PERIOD, self, self._report_stall)
            case m.Generation():
                self._save = self._save if order.planned else None
                self._crowd.note_told(self, order)
            case m.Save():
                self._save = order
            case m.Probe():
                self._send(m.Probed(number=order.number, unreached=()))

    def regroup(self, order: m.Generation) -> None:
        if self._order and not order.planned:
            self._send(m.Broken(generation=self._order.number, reason="A collective failed: Connection reset by peer"))
        self._order, self._awaited, self._logged = order, 2 * order.world_size, None
        self._send(m.Arrived(generation=order.number))
        self._set_entry(order, f"everyone/listener/{order.rank}", b'[["10.0.%d.%d", 40000]]' % divmod(self.id, 256))

    def _count_entries(self, count: int) -> None:
        order = self._order
        assert order
        before, self._awaited = self._awaited, self._awaited - count
        if before > order.world_size >= self._awaited:
            # As gloo's: a host name, an address with some stray bytes in its padding, and a number for each peer.
            address = b"ip-10-0-0-%d" % self.id + random.randbytes(48) + bytes(104)
            self._set_entry(order, f"everyone/gloo/0/{order.rank}", address + _numbers(order.world_size - 1))
        if before > 0 == self._awaited:
            self._logged = self._crowd.step
            self._send(m.Entered(generation=order.number, step=self._logged, source="kept"))

    def _set_entry(self, order: m.Generation, key: str, value: bytes) -> None:
        self._send(m.StoreEntries(generation=order.number, values={key: store_codec.pack(value)}))

    def _beat(self) -> None:
        self._crowd.beats += 1
        self.socket.sendall(_beat(self.id, self._received))

    def _report_stall(self) -> None:
        self.socket.sendall(_stalled(self._crowd.step, self._logged is None))

    def _report_progress(self) -> None:
        if self._logged is not None:
            self._send_line(_progress(self._crowd.step))
            if self._save and self._order:
                self._send(_shard(self._save, self._order))
                self._save = None

    def _report_metrics(self) -> None:
        if self._logged is not None:
            step = self._crowd.step
            self._send_line(_logged(max(self._logged, step - round(_REPORT_PERIOD / STEP)), step))
            self._logged = step

    def _send(self, message: m.Message) -> None:
        self._send_line(message.encode())

    def _send_line(self, line: bytes) -> None:
        self._sent += 1
        self.socket.sendall(frame(self._sent, line))


@functools.cache
def _numbers(count: int) -> bytes:
    return struct.pack(f"<{count}q", *range(count))


@functools.cache
def _beat(pid: int, received: int) -> bytes:
    return frame(UNNUMBERED, m.Beat(script_pid=pid, received=received).encode())


@functools.cache
def _stalled(step: int, excused: bool) -> bytes:
    return frame(UNNUMBERED, m.Stalled(collectives=3 * step, seconds=0, idle=0, excused=excused).encode())


@functools.cache
def _progress(step: int) -> bytes:
    return m.Progress(step=step, started=True, metrics={"loss": 1 / (1 + step)}).encode()


@functools.cache
def _logged(after: int, last: int) -> bytes:
    rows = (m.Row(step=step, values={"loss": 1 / (1 + step)}) for step in range(after + 1, last + 1))
    return m.Logged(rows=tuple(rows)).encode()


def _shard(save: m.Save, order: m.Generation) -> m.ShardSaved:
    piece = Piece(tensor=0, first_row=order.rank, rows=1, offset=0, length=1, sha256="0" * 64)
    return m.ShardSaved(
        checkpoint=CheckpointId(run=1, generation=order.number, step=save.request),
        request=save.request,
        rank=order.rank,
        world_size=order.world_size,
        shard=Shard(file=f"__{order.rank}_0.distcp", size=1, sha256="0" * 64, pieces=(piece,)),
        layout_digest=0,
        layout=None if order.rank else Layout(tree="{}", tensors=()),
    )
