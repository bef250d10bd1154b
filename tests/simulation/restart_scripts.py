"""Scripts that never call `init()`: unchanged ones, and those with an adapter, after recovery/restart_client.py."""

import signal
from typing import NamedTuple

from elastic_agent.protocol import messages as m
from elastic_agent.protocol.errors import PeerLost
from elastic_agent.protocol.manifest import CheckpointId, Layout, Shard
from tests.simulation.agent import Script
from tests.simulation.clock import until
from tests.simulation.file_sync import OWN, SAVES
from tests.simulation.network import Group


class Content(NamedTuple):
    """Of one file of a save."""

    launch: int
    step: int
    files: int
    finished: bool = True


class RestartedScript(Script):
    def blame(self, error):
        return 0 if isinstance(error, PeerLost) else None

    def sigterm(self):
        self.exit(-signal.SIGTERM)

    def hear(self, order):
        pass

    def _meet(self, may_attach):
        self.rank, self.size, self.launch = (int(self.env[name]) for name in ("RANK", "WORLD_SIZE", "MASTER_PORT"))
        yield from self.work(self.about(self.habits.set_up))
        self.group = Group(self, self.launch, self.rank, self.size)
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

    def _attach(self):
        """Loads the checkpoint that was restored for an adapter, and returns its step."""
        yield from self._meet(may_attach=True)
        checkpoint = CheckpointId.from_folder(self.env[m.CHECKPOINT_VARIABLE])
        step = self.world.invariants.check_start(self.node.folders[SAVES])
        assert step == (checkpoint.step if checkpoint else 0), "The files and the tensors are of different steps."
        yield from self._load(step)
        return step


class UnchangedScript(RestartedScript):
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
        folder[path] = Content(self.launch, self.step, files, finished=False)
        self.node.open_files.add(path)
        self.node.note_write()
        yield self.about(self.habits.write)
        folder[path], self.writing = Content(self.launch, self.step, files), None
        self.node.open_files.discard(path)
        self.node.note_write()


class AdaptedScript(RestartedScript):
    _order = (0, False)
    _served = 0
    _made = _committed = _upload = None

    def hear(self, order):
        if isinstance(order, m.Save):
            self._order = order.request, order.halt
        elif isinstance(order, m.CheckpointStored):
            self._committed = order.checkpoint

    def main(self):
        yield from self._attach()
        self.send(m.Attached(attached=True))
        while self.step < self.world.schedule.steps:
            if (yield from self._step(self._order))[0] > self._served:
                yield from self._save()
        yield from until(lambda: self._made in (None, self._committed))
        self.send(m.Attached(attached=False))
        yield from self._finish()

    def _save(self):
        yield from until(lambda: not self._upload)
        self._served, halt = max((yield from self.group.gather("due", self._order)))
        generation, serial = int(self.env[m.GENERATION_VARIABLE]), self._made.serial + 1 if self._made else 1
        self._made = CheckpointId(run=self.world.state.run, generation=generation, step=self.step, serial=serial)
        yield self.about(self.habits.write)
        if self.env["LOCAL_RANK"] == "0":
            self.node.folders[SAVES] = (
                {f"{self.step}/step": Content(self.launch, self.step, 1)} if not self.rank else {}
            )
            self.agent.sync.stage_checkpoint(int(self.env["GROUP_RANK"]))
        yield from self.group.gather("staged")
        self._upload = self._store_shard(self._made, self._served, self.node.position)
        self.spawn(self._upload)
        yield from until(lambda: not halt)

    def _store_shard(self, checkpoint, request, position):
        yield from self.world.store.reach(self.send)
        self.world.store.shards[checkpoint, self.rank] = Content(self.launch, checkpoint.step, self.size)
        self.send(m.FilesStored(stream=position[0], number=position[1]))
        shard, layout = Shard(file=f"{self.rank}/{self.size}", size=0, pieces=()), Layout(tree="", tensors=())
        fields = {"rank": self.rank, "world_size": self.size, "shard": shard, "layout": layout, "layout_digest": 0}
        self.send(m.ShardSaved(checkpoint=checkpoint, request=request, files=position, **fields))
        self._upload = None
        self.poke()
