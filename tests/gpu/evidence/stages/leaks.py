"""Adds and kills a third worker again and again, and checks that a survivor keeps nothing of the old groups."""

import time

from tests.gpu.evidence.part import REHEARSAL, record, seconds_left
from tests.gpu.evidence.resizes import settle, tell

_FEWEST, _MOST = 6, 8 if REHEARSAL else 30
# The growth in one round, of a join and a kill, that counts as a leak. A set of gradients has 40 MB.
_LEAK = {"descriptors": 1, "threads": 1, "host_mb": 10, "tensors_mb": 1, "card_mb": 10}


def run(part, folder):
    rounds = []

    def story(stage):
        yield from settle(stage, 2, 3)
        took = 0
        while len(rounds) < _FEWEST or (len(rounds) < _MOST and seconds_left() > 10 + 2 * took):
            began, node = time.monotonic(), f"n{len(rounds)}"
            stage.add(node)
            yield from settle(stage, 3, 2)
            stage.kill(node)
            while any(each.exit_code() is None for each in stage.processes[node]):  # It holds memory on the card.
                yield
            yield
            yield from settle(stage, 2, 3)
            rounds.append(stage.trace.of("a")[-1]["usage"])
            took = time.monotonic() - began
            record(round=len(rounds), seconds=took, usage=list(rounds[-1].items()))

    tell(story, folder, width=64 if REHEARSAL else 1000)
    # The first round fills caches. The lower of two rounds leaves out what is still being freed.
    early, late = rounds[1:3], rounds[-2:]
    growth = {
        name: (min(each[name] for each in late) - min(each[name] for each in early)) / (len(rounds) - 3)
        for name in rounds[0]
    }
    record(resizes=2 * len(rounds), **{f"{name}_a_round": value for name, value in growth.items()})
    leaks = {name: value for name, value in growth.items() if value >= _LEAK[name]}
    assert not leaks, f"Each join and kill adds {leaks}."
