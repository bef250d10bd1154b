"""Faults after which the job resumes from storage. Each starts with a settled job, and checks where it resumes."""

import signal
import time

from elastic_agent.checkpoint import catalog
from elastic_agent.jobstore.lease import run_key, runs
from elastic_agent.jobstore.runs import read_status
from elastic_agent.protocol.status import JobStatus
from tests.soak.host import send


def _lose_all_nodes(scene):
    """Powers off every node, and returns the committed checkpoints, newest first."""
    nodes, scene.tended = scene.cluster.live_nodes(), False
    for node in nodes:  # Freeze all first, or the last to die could regroup and go on.
        node.freeze()
    for node in nodes:
        node.power_off()
    scene.until(lambda: not read_status(scene.storage).world_size, "the job to notice")
    scene.wait(3)  # Let a commit that was under way finish, before new nodes are started.
    scene.tended = True
    return catalog.committed(scene.storage)


def _next_start(scene, starts):
    step = scene.until(lambda: scene.trace.starts[starts:], "the job to go on")[0]
    scene.note(f"    it goes on from step {step}")
    return step


def _await_end_of_scripts(scene, cluster, what):
    def ended():
        time.sleep(0.5)  # Listing processes is costly.
        return not any(node.find("script") for node in cluster.live_nodes())

    scene.until(ended, what)


def all_nodes_lost(scene, rng):
    starts = len(scene.trace.starts)
    newest = _lose_all_nodes(scene)[0]
    assert _next_start(scene, starts) == newest.step, f"It should go on from {newest.folder}."


def _lose_all_and_damage(scene, rng, damage):
    scene.await_checkpoint()  # So that the one before the newest is not from an earlier fault.
    starts, began = len(scene.trace.starts), time.time()
    newest, sound, *_ = _lose_all_nodes(scene)
    shards = [shard.file for shard in catalog.read_manifest(scene.storage, newest).shards]
    keys = [catalog.key_of(newest, name) for name in (*shards, catalog.MANIFEST)]
    key = rng.choice([each for each in keys if scene.storage.get(each)])  # A rank may have had nothing to write.
    scene.note(f"    in {key}")
    scene.storage.put(key, damage(scene.storage.get(key)))
    assert _next_start(scene, starts) == sound.step, f"It should go on from {sound.folder}."
    scene.until(lambda: scene.log.since(began, f"Skipped the checkpoint at step {newest.step}"), "word of the damage")


def checkpoint_corrupt(scene, rng):
    def flip_a_bit(data):
        at = rng.randrange(len(data))
        return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]

    _lose_all_and_damage(scene, rng, flip_a_bit)


def checkpoint_torn(scene, rng):
    _lose_all_and_damage(scene, rng, lambda data: data[: len(data) // 2])


def head_lost(scene, rng):
    old, starts, scene.tended = scene.cluster, len(scene.trace.starts), False
    old.head.power_off(silently=rng.random() < 0.5)
    scene.wait(0.5)
    lost_at = scene.trace.steps
    new = scene.new_cluster()
    _await_end_of_scripts(scene, old, "the workers to stop by themselves")
    scene.note("    the workers have stopped")
    old.power_off()
    scene.resume_on(new)
    assert _next_start(scene, starts) >= lost_at, f"The workers saved nothing after losing the head at step {lost_at}."


def takeover(scene, rng):
    """A second cluster takes the job over from a frozen driver, which then wakes while its workers still train."""
    new = scene.new_cluster()
    old, run, starts = scene.cluster, max(runs(scene.storage)), len(scene.trace.starts)
    send(signal.SIGSTOP, driver := scene.process("driver"))
    scene.note("    the old driver is frozen")
    scene.resume_on(new)
    _next_start(scene, starts)
    before = set(catalog.committed(scene.storage))
    send(signal.SIGCONT, driver)
    _await_end_of_scripts(scene, old, "the old driver to stop its workers")

    def result():
        status = JobStatus.from_json(scene.storage.get(run_key(run, "status.json")))
        return status.ended and status

    ending = scene.until(result, "the old run to end")
    assert "taken the job over" in (ending.reason or ""), f"The old run ended with {ending}."
    late = [each for each in catalog.committed(scene.storage) if each.run == run and each not in before]
    assert not late, f"The old run committed {late} after the takeover."
    old.power_off()
