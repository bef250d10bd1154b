"""Named points at which a job waits for the test to act. See tests/rig/story.py."""

import ctypes
import json
import os
import socket
import time
from types import SimpleNamespace

from elastic_agent.checkpoint import shards
from elastic_agent.comm import relay
from elastic_agent.comm.process_group import Group
from elastic_agent.parallel import stopwatch
from elastic_agent.protocol.errors import PeerLost
from elastic_agent.recovery import restart_client
from elastic_agent.recovery.session import Session

WATCHED = json.loads(os.environ.get("STORY_POINTS", "[]"))
NODE = os.environ.get("STORY_NODE")
where = {"step": None, "rank": None}
sessions = []
terminated = []  # A script's own SIGTERM handler adds to this.


def _remember_session(self, *args, create=Session.__init__, **options):
    create(self, *args, **options)
    sessions.append(self)


Session.__init__ = _remember_session


def point(name):
    """Gives the test's answer."""
    if [name, where["step"]] not in WATCHED and [name, None] not in WATCHED:
        return None
    session = sessions[-1] if sessions else None
    served = session.checkpointer.served if session else 0
    visit = {"point": name, "node": NODE, "pid": os.getpid(), "served": served, **where}
    with socket.create_connection(("127.0.0.1", int(os.environ["STORY_PORT"]))) as test:
        test.sendall(json.dumps(visit).encode() + b"\n")
        answer = test.makefile().readline().strip()
    if answer == "raise":
        raise ValueError(f"a bug on rank {where['rank']} at step {where['step']}")
    if answer == "hang":
        time.sleep(600)
    if answer == "hold the GIL":
        ctypes.PyDLL(None).sleep(600)
    wanted, _, stale = answer.partition(" newer than ")
    while wanted == "await an order to save" and _open_request(session) <= int(stale or 0):
        time.sleep(0.01)
    while answer == "await the next group" and not session.boundary_report().generation:
        time.sleep(0.01)
    saves = restart_client.current()
    while answer == "await a request to stop" and not (
        terminated or getattr(saves.save_order, "request", 0) > saves.checkpointer.served
    ):
        time.sleep(0.01)
    while answer == "await an order to halt" and not getattr(saves.save_order, "halt", False):
        time.sleep(0.01)
    return answer


def _open_request(session):
    return order.request if (order := session.checkpointer.open_order()) else 0


def trace(**facts):
    if path := os.environ.get("STORY_TRACE"):
        with open(path, "a") as file:
            file.write(json.dumps({"node": NODE, "pid": os.getpid(), **facts}) + "\n")


def pretend_speed(model, seconds):
    """The clock that speeds are measured on moves only in forward passes, however busy the machine is."""
    passes = []
    model.register_forward_pre_hook(lambda *_: passes.append(seconds))
    stopwatch.time = SimpleNamespace(perf_counter=lambda: sum(passes, 0.0))


def add_points_inside_the_library():
    def before(owner, name, label):
        original = getattr(owner, name)
        setattr(owner, name, lambda *args: (point(label), original(*args))[1])

    before(Session, "recover", "regroup")
    before(relay, "exchange_chunk", "transfer")
    agree = Session.agree

    def agree_or_miss_the_answer(self, commit_point, values):
        """On "miss", this rank's part reaches its peers, but a loss ends its own wait first."""
        label = {"step": "closing", "boundary": "voting", "call": "closing a call"}[commit_point]
        group = self.group
        if point(label) == "miss":

            def miss(values):
                Group.sum(group, values)
                point("missed")
                group.wait_until_aborted()
                raise PeerLost("missed")

            group.sum = miss
        return agree(self, commit_point, values)

    Session.agree = agree_or_miss_the_answer


def add_point_before_uploads():
    """The point is "upload 6" for the checkpoint of step 6. Only the uploading thread waits there."""
    write = shards.write_shard
    shards.write_shard = lambda *args: (point(f"upload {args[1].step}"), write(*args))[1]
