"""Scripts that never call `init()`: unchanged ones, and those with an adapter, after recovery/restart_client.py."""

import signal
from typing import NamedTuple

from elastic_agent.protocol import messages as m
from elastic_agent.protocol.errors import PeerLost
from tests.simulation.clock import until
from tests.simulation.network import Group
from tests.simulation.sync_duty import OWN, SAVES
from tests.simulation.worker import Script


class Content(NamedTuple):
    """Of one file of a save."""

    gang: int
    step: int
    files: int
    finished: bool = True


class GangScript(Script):
    def blame(self, error):
        return 0 if isinstance(error, PeerLost) else None

    def sigterm(self):
        self.exit(-signal.SIGTERM)

    def hear(self, order):
        pass

    def _meet(self, may_attach):
        self.rank, self.size, self.gang = (int(self.env[name]) for name in ("RANK", "WORLD_SIZE", "MASTER_PORT"))
        yield from self.work(self.about(self.habits.set_up))
        self.group = Group(self, self.gang, self.rank, self.size)
        yield from self.group.gather("rendezvous")
        self.send(m.Started(distributed=True, may_attach=may_attach))
        self.later(2, self.want_spare)

    def _step(self, value):
        yield from self.work(self.habits.step)
        values = yield from self.group.gather("step", value)
        self.step += 1
        if self.step == self.first_step + 1:
            self.send(m.Started(distributed=True, may_attach=False))
        return max(values)

    def _load(self, step):
        self.step = self.first_step = step
        steps = yield from self.group.gather("load", step)
        assert steps[0] == step, "The ranks resume from different saves."

    def _finish(self):
        yield from self.work(self.about(self.habits.tail))
        self.world.invariants.finished.add(self)


class UnchangedScript(GangScript):
    """It saves in its working folder, or else to storage that all nodes share."""

    terminated = handling = False

    def sigterm(self):
        self.terminated = True
        if self.habits.on_sigterm == "die" or not self.handling:
            super().sigterm()

    def main(self):
        self.handling, self.own = True, OWN if self.world.schedule.script == "synced" else None
        yield from self._meet(may_attach=False)
        store, total = self.world.store, self.world.schedule.steps
        saved = self.world.invariants.check_start(self.node.folders[self.own]) if self.own else None
        yield from self._load((yield from self.group.gather("list", store.shared_step))[0] if saved is None else saved)
        while self.step < total:
            stop = yield from self._step(self.terminated and self.habits.on_sigterm == "save")
            if stop or self.step % self.habits.save_every == 0 or self.step == total:
                yield from self._save()
            if stop:
                return
        yield from self._finish()

    def _save(self):
        layout = self.habits.layout
        if not self.own:
            self.world.store.shared_step = self.step
        elif layout == "sharded":
            yield self.random.uniform(0, 0.2) + self.habits.slow_node * (self.env["GROUP_RANK"] == "1")
            yield from self._write(f"step-{self.step}/rank{self.rank}.pt", self.size)
        elif self.rank == 0:
            names = ("model.pt", "optimizer.pt")[: 1 + (layout == "two files")]
            for name in names:
                yield from self._write(name, len(names))

    def _write(self, path, files):
        folder, self.writing = self.node.folders[self.own], path
        folder[path] = Content(self.gang, self.step, files, finished=False)
        self.node.open_files.add(path)
        self.node.note_write()
        yield self.about(self.habits.write)
        folder[path], self.writing = Content(self.gang, self.step, files), None
        self.node.open_files.discard(path)
        self.node.note_write()


class AdaptedScript(GangScript):
    _asked = _served = _answers = 0

    def hear(self, order):
        if isinstance(order, m.Save):
            self._asked = order.request
        elif isinstance(order, m.Proceed):
            self._answers += 1

    def main(self):
        yield from self._meet(may_attach=True)
        yield from self._load(self.world.invariants.check_start(self.node.folders[SAVES]))
        self.send(m.Attached(attached=True))
        while self.step < self.world.schedule.steps:
            if (yield from self._step(self._asked)) > self._served:
                yield from self._save()
        self.send(m.Attached(attached=False))
        yield from self._finish()

    def _save(self):
        folder, name = self.node.folders[SAVES], f"{self.step}/"
        agreed = max((yield from self.group.gather("due", self._asked)))
        folder[f"{name}{self.rank}"] = Content(self.gang, self.step, self.size, finished=False)
        yield self.about(self.habits.write)
        folder[f"{name}{self.rank}"] = Content(self.gang, self.step, self.size)
        for path in [path for path in folder if not path.startswith(name)] if self.env["LOCAL_RANK"] == "0" else ():
            del folder[path]
        self._served = agreed
        yield from self._ask(m.Saved(step=self.step, request=agreed))

    def _ask(self, question):
        answers = self._answers
        self.send(question)
        yield from until(lambda: self._answers > answers)
