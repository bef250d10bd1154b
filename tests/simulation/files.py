"""What a script that calls `init()` tells the driver of its files, after agent/inplace_files.py."""

from elastic_agent.protocol import messages as m
from tests.simulation.clock import until


class Files:
    def __init__(self, script):
        self._script, self._world, self._sets = script, script.world, script.world.store.step_of_set
        self._requests, self._given, self._stream, self._first_stream = 0, None, 0, None

    def hear(self, order):
        if isinstance(order, m.TreeGiven):
            self._given = order

    def fetch(self):
        """On entry. The files must go with the state that the script holds."""
        yield from self._ask()
        tree, self._stream, step = self._given.tree, self._given.stream, self._script.tracked.step
        if not self._script.session.group.aborted:
            assert self._first_stream in (None, tree.first_stream), "The files went back under a state that lived on."
            steps = [self._sets[stream, last] for stream, (first, last) in tree.spans.items() if last > first]
            assert max(steps, default=0) <= step + 1, "A script was given the files of a later step."
            self._first_stream = tree.first_stream

    def write(self):
        number = 1 + self.position()[1]
        self._sets[self._stream, number] = self._script.tracked.step
        self._script.send(m.FilesStored(stream=self._stream, number=number))

    def position(self):
        return self._stream, max((number for stream, number in self._sets if stream == self._stream), default=0)

    def _ask(self):
        self._requests += 1
        self._script.send(m.TreeWanted(request=self._requests))
        yield from until(lambda: self._given and self._given.request == self._requests)
