"""An agent's part in storing a restarted script's files, after agent/file_sync.py and filesync/node.py."""

from collections import deque

from elastic_agent.filesync.settling import QUIET
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.versions import Changes, SyncedFile
from tests.simulation.clock import until

_POLL = 0.1
# Where the script saves for itself, and where an adapter does.
OWN, SAVES = "own", "adapter"


def folders_of(contents):
    inside = {OWN: {}, SAVES: {}}
    for name, content in contents.items():
        folder, _, path = name.partition("/")
        inside[folder][path] = content
    return inside


class FileSync:
    def __init__(self, agent):
        self._agent, self._node, self._store = agent, agent.node, agent.world.store
        self.orders = deque()
        self.watching, self._reported = False, None
        agent.spawn(self._run())

    def look_soon(self):
        if self.watching:
            delay = self._agent.random.uniform(0.001, _POLL)
            self._agent.later(delay, self._agent.poke)
            self._agent.later(delay + QUIET, self._agent.poke)

    def stage_checkpoint(self, rank):
        self._upload(0, rank, {SAVES: dict(self._node.folders[SAVES])})

    def _run(self):
        while True:
            self.look_soon()
            while not self.orders:
                yield None
                if self.watching and not self.orders:
                    self._poll()
            order, self._reported = self.orders.popleft(), None
            if isinstance(order, m.Capture):
                yield from self._capture(order)
            elif isinstance(order, m.Restore):
                yield from self._restore(order)
            elif isinstance(order, m.StoreLast):
                self.watching = False
                yield from until(lambda: not self._agent.script)
                self._agent.send(m.LastStored(files=(0, 0)))

    def _changed(self):
        return self._node.folders[OWN] != self._node.baselines[OWN]

    def _at_rest(self):
        quiet = self._agent.clock.now - self._node.written_at >= QUIET
        return not self._node.open_files and (quiet or not self._changed())

    def _poll(self):
        activity = "writing" if not self._at_rest() else "settled" if self._changed() else "clean"
        if activity != self._reported:
            self._reported = activity
            self._agent.send(m.Activity(state=activity))

    def _restore(self, order):
        node, world = self._node, self._agent.world
        if not order.tree.empty:
            yield from self._store.reach(self._agent.send)
        if self._agent.id in world.released:
            return  # It has woken after being dropped, and its version may have been pruned since.
        if order.stream and node.restored != order.number:
            node.folders = folders_of(world.invariants.contents(self._store.files_of(order.tree)))
            node.baselines = {name: dict(folder) for name, folder in node.folders.items()}
            node.restored, node.position = order.number, (order.stream, 0)
        self.watching = order.watch
        self._agent.send(m.Restored(number=order.number))

    def _capture(self, order):
        agent, baselines = self._agent, self._node.baselines
        copies = (yield from self._copy(order)) if order.rank is not None else {}
        yield from until(lambda: not agent.script or agent.script.alive)
        changed = {name: copy for name, copy in (copies or {}).items() if copy != baselines[name]}
        saved = tuple(self._written(OWN, changed[OWN])) if OWN in changed else ()
        whole = copies is not None
        agent.send(
            m.Captured(number=order.number, whole=whole, changed=bool(changed), saved=saved, has_save=bool(saved))
        )
        yield from until(lambda: self.orders)
        if isinstance(self.orders[0], m.Verdict) and self.orders.popleft().accepted and changed:
            yield from self._store.reach(agent.send)
            agent.send(m.Uploaded(number=order.number, files=self._upload(order.number, order.rank, changed)))

    def _copy(self, order):
        node, written_at, at_rest = self._node, self._node.written_at, order.purpose == "at rest"
        if at_rest and not self._at_rest():
            return None
        copies = {OWN: dict(node.folders[OWN])}
        for path in node.open_files:
            del copies[OWN][path]
            copies[OWN] |= {path: node.baselines[OWN][path]} if path in node.baselines[OWN] else {}
        yield self._agent.about(0.05)
        return None if at_rest and node.written_at != written_at else copies

    def _written(self, name, copy):
        return [path for path, content in copy.items() if self._node.baselines[name].get(path) != content]

    def _upload(self, number, rank, copies):
        node, written, removed = self._node, {}, set()
        position = node.position = node.position[0], node.position[1] + 1
        for name, copy in copies.items():
            for path in self._written(name, copy):
                file = written[f"{name}/{path}"] = SyncedFile(key=str(next(self._agent.world.numbers)))
                self._store.files[file.key] = position, copy[path]
            removed |= {f"{name}/{path.partition('/')[0]}" for path in node.baselines[name] if path not in copy}
            node.baselines[name] = copy
        changes = Changes(round=number, rank=rank, written=written, removed=tuple(sorted(removed)))
        self._store.sets[position] = changes
        return position
