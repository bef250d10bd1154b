"""Connections to the driver, and collectives between scripts."""

from dataclasses import dataclass, field

from elastic_agent.protocol.errors import PeerLost
from tests.simulation.clock import until


class Pipe:
    """One direction of a TCP connection: late at times, but in order."""

    def __init__(self, world, to_node=None):
        self._world, self._node, self._last = world, to_node, 0.0

    def put(self, arrive):
        self._last = max(self._last, self._world.clock.now + self._world.latency())
        self._world.clock.at(self._last, arrive, self._node)

    def hold(self, seconds):
        self._last = max(self._last, self._world.clock.now + seconds)


@dataclass
class Round:
    kind: str
    values: list
    missing: int


@dataclass
class Mesh:
    """What the ranks of one group share."""

    scripts: list = field(default_factory=list)
    rounds: list = field(default_factory=list)
    nodes: set = field(default_factory=set)
    cut: bool = False
    reset: bool = False  # What was on its way may be lost too.

    def poke(self):
        for script in self.scripts:
            script.poke()


class Group:
    """One rank's end of a mesh. A silent peer or a partition holds it up, and a dead one fails it."""

    def __init__(self, script, key, rank, size, introduced=lambda: True, on_failure=lambda: None):
        self._script, self.rank, self.size = script, rank, size
        self._introduced, self._on_failure = introduced, on_failure
        self._mesh = script.world.meshes.setdefault(key, Mesh())
        self._mesh.scripts.append(script)
        self._mesh.nodes.add(script.node.name)
        self._rounds, self.aborted = 0, False
        script.groups.append(self)
        if len(self._mesh.scripts) == size:
            self._mesh.poke()

    @property
    def connected(self):
        return len(self._mesh.scripts) == self.size and self._introduced() and not (self.aborted or self._parted)

    @property
    def _parted(self):
        partitions = self._script.world.partitions
        return bool(partitions) and any(pair <= self._mesh.nodes for pair in partitions)

    def abort(self, reset=False):
        self.aborted = True
        self._script.poke()
        self._mesh.reset |= reset
        if not self._mesh.cut:
            self._mesh.cut = True
            self._mesh.poke()

    def gather(self, kind, value=None):
        """Every rank's value. Some ranks may get them while others fail."""
        mesh = self._mesh
        self._script.collectives, self._script.moved_at = self._rounds + 1, self._script.clock.now
        world = self._script.world
        yield from until(lambda: self.aborted or self.connected or (world.resetting and self._parted))
        if not self.aborted and self._parted:
            world.resets += 1
            self.abort()
            self._on_failure()
        self._check()
        if self._rounds == len(mesh.rounds):
            mesh.rounds.append(Round(kind, [None] * self.size, self.size))
        this, self._rounds = mesh.rounds[self._rounds], self._rounds + 1
        assert this.kind == kind, f"A {kind} met a {this.kind}."
        this.values[self.rank], this.missing = value, this.missing - 1
        if not this.missing:
            mesh.poke()
        yield from until(lambda: mesh.cut or not (this.missing or self._parted))
        held_up = this.missing or self._parted
        yield self._script.world.latency()
        if not self.aborted and (held_up or (mesh.reset and self._script.random.random() < 0.5)):
            self.abort()
            self._on_failure()
        self._check()
        return this.values

    def _check(self):
        if self.aborted:
            raise PeerLost("A peer is gone.")
