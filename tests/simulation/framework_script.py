"""A Trainer or Lightning script, which sets up in restart mode and trains in place, as integrations/in_place/ does."""

from elastic_agent.protocol import messages as m
from elastic_agent.protocol.errors import PeerLost
from elastic_agent.recovery import protocol
from tests.simulation.agent import Bug
from tests.simulation.clock import until
from tests.simulation.elastic_script import ElasticScript, Tracked
from tests.simulation.file_sync import SAVES
from tests.simulation.files import Files
from tests.simulation.restart_scripts import Content, RestartedScript


class SaveFolder(Files):
    """The only files are rank 0's notes of each save. A restart checks them against the checkpoint's tensors."""

    def fetch(self):
        yield from self._ask()
        node = self._script.node
        if node.position[0] != self._given.stream:
            node.position = self._given.stream, 0

    def write(self):
        script = self._script
        script.node.folders[SAVES][f"{script.tracked.step}/step"] = Content(script, script.tracked.step, 1)
        script.agent.sync.stage_checkpoint(0)
        script.send(m.FilesStored(stream=self.position()[0], number=self.position()[1]))

    def position(self):
        return self._script.node.position


class FrameworkScript(ElasticScript, RestartedScript):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.files, self.session.overlaps = SaveFolder(self), False
        self._obstacle, self._shareable = self.world.schedule.obstacle, True
        self._made = self._committed = self._set_up_for = None

    def hear(self, order):
        super().hear(order)
        if isinstance(order, m.CheckpointStored):
            self._committed = order.checkpoint

    def blame(self, error):
        return super().blame(error) if self.initialized else RestartedScript.blame(self, error)

    def restore(self, group):
        yield from until(lambda: False)  # Only a set-up can load the checkpoint, so the driver must restart it.

    def main(self):
        total = self.world.schedule.steps
        yield from self._set_up_alone() if m.JOINING_VARIABLE in self.env else self._set_up_together()
        if self.initialized:
            while self.tracked.step < total:
                yield from self._train_step()
                if self.tracked.step < total:
                    yield from self._boundary()
            yield from self._end()
        self.send(m.Attached(attached=False))
        yield from self._finish()

    def _set_up_together(self):
        step = yield from self._attach()
        self.tracked, self._set_up_for = Tracked(step), (self.rank, self.size)
        self.world.invariants.check_restart(self)
        self.send(m.Attached(attached=True, generation=int(self.env[m.GENERATION_VARIABLE])))
        if step < self.world.schedule.steps:
            yield from self.group.gather("attached")
            self._initialize()
            yield from self.session.enter_as_holder()

    def _set_up_alone(self):
        try:
            yield from self.work(self.about(self.habits.set_up))
            if self._obstacle == "set-up":
                raise Bug
        except Bug:
            self.send(m.Fallback(reason="It cannot set up alone.", joins_only=True, own_set_up=True))
            yield self.about(0.3)
            self.exit(1)
            yield from until(lambda: False)
        self._initialize()
        self.send(m.Ready())
        yield from self.session.admit()

    def _initialize(self):
        self.initialized = True
        self.send(m.Initialized(framework=True))

    def _run_whole(self, point, work):
        """Runs `work` again until all ranks have passed the commit point after it."""
        while True:
            try:
                yield from work()
            except PeerLost:
                yield from self.session.regroup()
                continue
            if (yield from self.session.agree(point)) is not None:
                return

    def _train_step(self):
        yield from self._run_whole(f"step {self.tracked.step}", lambda: self.work(self.habits.step))
        self.world.invariants.check_step(self)
        self.tracked = Tracked(self.tracked.step + 1)
        self._report(started=False)

    def _boundary(self):
        session, rows = self.session, None
        while rows is None:
            wants_save = bool(session.save_order) and session.save_order.request > self._served
            rows = yield from session.agree("boundary", (session.prepared(), wants_save, self._shareable))
        generations, saves, shareable = zip(*rows, strict=True)
        if any(saves):
            yield from self._run_whole("save", self._save)
        self._shareable = all(shareable)
        if generation := protocol.decide_boundary(list(map(protocol.BoundaryReport, generations))).generation:
            yield from self._admit(generation)

    def _admit(self, generation):
        session = self.session
        if self._shareable and self._obstacle == "state":
            self._shareable, group = False, session.group
            self.send(m.Fallback(reason="The state cannot be shared.", joins_only=True))
            yield from self._run_whole("fallback", lambda: self._await_end_of(group))
            return
        if self._shareable:
            yield from self._run_whole("share", lambda: session.group.gather("prepare"))
        yield from session.admit(generation)

    def _await_end_of(self, group):
        if self.session.group is group:
            yield from self._stand_still(group)
            raise PeerLost("The generation has ended.")

    def _save(self, final=False):
        yield from until(lambda: not self._uploading)
        group, order = self.session.group, self.session.save_order
        if self._made and self._made.generation != self.session.generation:
            self._made = None
        own = (order.request, order.halt) if order else (0, False), self._made.serial if self._made else 0
        (request, halt), serial = map(max, zip(*(yield from group.gather("due", own)), strict=True))
        yield self.about(self.habits.write)
        if group.rank == 0:
            self.files.write()
        yield from group.gather("written")
        saved = self._shard(request, final=final, serial=serial + 1)
        self._made, self._served, self._uploading = saved.checkpoint, max(request, self._served), True
        self.spawn(self._upload(saved, self.tracked))
        yield from group.gather("staged")
        if halt:
            yield from self._await_end_of(group)
        if final:
            yield from until(lambda: self._is_committed() or group.aborted)
            if not self._is_committed():
                raise PeerLost("A worker was lost before the checkpoint was complete.")

    def _is_committed(self):
        return self._committed and self._committed.order >= self._made.order

    def _end(self):
        session, places = self.session, None
        yield from self._run_whole("final save", lambda: self._save(final=True))
        self.tracked = self.tracked._replace(finished=True)
        while places is None:
            places = yield from session.agree("moved", (session.group.rank, session.group.size) != self._set_up_for)
        if any(places) and self._obstacle == "rank":
            self.send(m.Fallback(reason="the code after the training reads an earlier rank"))
            yield from until(lambda: False)
        while not (yield from self._commit_final(stored=True)):
            yield from session.regroup()
