"""Tells a story to a running job without holding it up, so that the job's times mean something."""

import math

from tests.gpu.evidence.launch import SharedCard
from tests.rig.story import Cue


def tell(story, folder, width, nodes="ab", group_size=0, script="resized.py", preload=()):
    """The generator `story(stage)` goes on after each step of the node "a", whose one process must take every step."""
    stage = SharedCard(folder)
    stage.preload = preload
    telling, errors = story(stage), []

    def go_on(stage, visit):
        try:
            return next(telling, "stop")
        except Exception as error:  # The job must still stop.
            errors.append(error)
            return "stop"

    cue = Cue(go_on, at="after", node="a", times=math.inf)
    stage.succeed(script, cue, args=[str(width), str(group_size)], nodes=nodes)
    if errors:
        raise errors[0]
    stage.trace.assert_undisturbed("a", stage.result.step)
    stage.trace.assert_replicas_agree()


def settle(stage, world_size, steps):
    """Yields until "a" has taken that many steps in a row at this size."""
    while [row["world_size"] for row in stage.trace.of("a")[-steps:]] != [world_size] * steps:
        yield
