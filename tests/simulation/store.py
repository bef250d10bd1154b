"""Storage, and the driver's queue of commits to it."""

from collections import deque
from functools import partial

from elastic_agent.control import actions, events
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.manifest import KEPT
from elastic_agent.protocol.versions import applied, worth_keeping
from tests.simulation.clock import Process, until


class Store(Process):
    def __init__(self, world):
        super().__init__(world)
        self.seconds, self.down_until = self.random.choice((0.02, 0.3, 1.5)), 0.0
        self.shards = {}  # The state that each was cut from, by checkpoint and rank.
        self.checkpoints = []
        self.files = {}  # Each one's change set and content, by key.
        self.sets, self.lists = {}, {}  # By position, and the files of each version and adapter's checkpoint.
        self.step_of_set = {}  # For scripts that call init().
        self.versions = []  # Newest first.
        self.shared_step = 0  # What a script with storage of its own has saved for itself.
        self._commits, self._made = deque(), []
        self._start_committing()

    @property
    def checkpoint(self):
        return max(self.checkpoints, key=lambda checkpoint: checkpoint.order, default=None)

    @property
    def newest(self):
        """The state in the newest checkpoint."""
        return self.checkpoint and self.shards[self.checkpoint, 0]

    def files_of(self, tree):
        positions = [(stream, n) for stream, (first, last) in tree.spans.items() for n in range(first + 1, last + 1)]
        base = tree.version or tree.checkpoint
        return applied(self.lists[base] if base else {}, [self.sets[each] for each in positions])

    def order(self, commit):
        self._commits.append(commit)
        self._committer.poke()

    def interrupt(self):
        """The driver has died. Its request may have been on its way."""
        if self._commits and self.clock.now >= self.down_until and self.random.random() < 0.5:
            self._write(self._commits[0])
        self._commits.clear()
        self._committer.alive = False
        self._start_committing()

    def reach(self, send, give_up=lambda: False):
        """One request from a node, retried. False if it was given up."""
        pause = 0.5
        while True:
            yield self.about(self.seconds)
            if self.clock.now >= self.down_until:
                return True
            send(m.StorageFailed(reason="cannot reach storage"))
            yield (pause := min(2 * pause, 10))
            if give_up():
                return False

    def _start_committing(self):
        self._committer, self._made_before = Process(self.world), len(self._made)
        self._committer.spawn(self._commit(partial(self.world.driver.tell, source="storage")))

    def _commit(self, tell):
        while True:
            yield from until(lambda: self._commits)
            yield from self.reach(lambda failed: tell(events.CommitFailed(failed.reason)))
            self._write(commit := self._commits.popleft())
            if isinstance(commit, actions.ListCheckpoints):
                tell(events.CheckpointsListed((self.checkpoint,) if self.checkpoint else ()))
            elif isinstance(commit, actions.Commit):
                tell(events.Committed(commit.manifest.checkpoint, commit.tree, not commit.tree.empty))
            else:
                tell(events.VersionCommitted(commit))
                yield self.about(self.seconds)
                self._prune(commit.tree)

    def _write(self, commit):
        if isinstance(commit, actions.ListCheckpoints) or commit in self._made[: self._made_before]:
            return  # A restarted driver repeats what it does not know to be done.
        self._made.append(commit)
        if isinstance(commit, actions.Commit) and self.world.schedule.script in ("adapted", "framework"):
            self.world.invariants.check_checkpoint(commit.manifest)
            files = self.lists[commit.manifest.checkpoint] = self.files_of(commit.tree)
            self.world.invariants.check_version(commit.manifest.checkpoint, files)
            self.checkpoints.append(commit.manifest.checkpoint)
        elif isinstance(commit, actions.Commit):
            self.world.invariants.check_checkpoint(commit.manifest)
            steps = [self.step_of_set[each, last] for each, (first, last) in commit.tree.spans.items() if last > first]
            assert max(steps, default=-1) < commit.manifest.checkpoint.step, "A checkpoint has a later step's files."
            self.checkpoints.append(commit.manifest.checkpoint)
        elif self.world.schedule.script != "elastic":
            files = self.lists[commit.version.run, commit.version.number] = self.files_of(commit.tree)
            if not commit.version.adapted:  # Nothing resumes from those, and they may hold a later step's files.
                self.world.invariants.check_version(commit.version, files)
            self.versions = worth_keeping([commit.version, *self.versions])

    def _prune(self, tree):
        def may_be_used(position):
            return position[0] >= tree.first_stream and position[1] > tree.spans.get(position[0], (0, 0))[0]

        kept = {(version.run, version.number) for version in self.versions} | {tree.version, *self.checkpoints[-KEPT:]}
        self.lists = {place: files for place, files in self.lists.items() if place in kept}
        used = {file.key for files in self.lists.values() for file in files.values()}
        self.files = {key: file for key, file in self.files.items() if key in used or may_be_used(file[0])}
        self.sets = {position: each for position, each in self.sets.items() if may_be_used(position)}
