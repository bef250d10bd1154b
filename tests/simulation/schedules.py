"""A job, its cluster and its faults. Whatever a schedule leaves open follows from its seed."""

from dataclasses import dataclass

from hypothesis import strategies as st

# A fault is likelier to matter in the middle of an exchange, so most wait for one of these messages.
ELASTIC_CUES = "Launch Initialized Ready Generation Arrived Entered Depart Suspend Save ShardSaved Ended Proceed Kill"
RESTART_CUES = "Launch Restore Started Save Saved Activity Capture Verdict Uploaded Terminate Exited Proceed Kill"
FRAMEWORK_CUES = f"{ELASTIC_CUES} Restore Started Attached Fallback Exited"
KINDS = (
    *["kill", "silence", "notice", "join", "scale"] * 3,
    *["sigterm", "kill_script", "exception", "hang", "drift", "partition", "lag", "outage"] * 2,
    *["kill_all", "warn_all", "rebalance", "slow_storage", "cancel"],
    *["kill_driver", "move"] * 4,
    *["stall_driver", "stall_driver", "kill_driver_twice", "stall_all"],
)
DRIVER_KINDS = ("kill_driver", "kill_driver", "kill_driver_twice", "stall_driver", "stall_all")
GENTLE_KINDS = ("notice", "join", "scale", "warn_all", "rebalance", "move")
LONG_NOTICES = (30, 45, 120)


@dataclass(frozen=True)
class Fault:
    kind: str
    after: float  # Seconds since the fault before.
    cue: str | None
    target: int
    seconds: float


@dataclass(frozen=True)
class Schedule:
    script: str  # "elastic", "plain", "synced", "adapted" or "framework".
    seed: int
    nodes: int
    per_node: int
    steps: int
    faults: tuple[Fault, ...]
    sharded: bool = False  # Of an elastic script.
    group_size: int = 0  # What a sharded script asks for.
    # What makes a framework fall back to a restart: a newcomer's "set-up", its "state", or a "rank" read afterwards.
    obstacle: str | None = None

    @property
    def gentle(self):
        return all(fault.kind in GENTLE_KINDS and fault.seconds in LONG_NOTICES for fault in self.faults)

    @property
    def harmless(self):
        return not self.obstacle and all(fault.kind in DRIVER_KINDS for fault in self.faults)


def schedules(
    script,
    nodes=(1, 2, 2, 3, 3, 4, 6),
    per_node=(1, 1, 2),
    steps=(2, 6, 15),
    kinds=KINDS,
    sharded=False,
    group_size=(0,),
):
    cues = {"elastic": ELASTIC_CUES, "framework": FRAMEWORK_CUES}.get(script, RESTART_CUES).split()
    fault = st.builds(
        Fault,
        kind=st.sampled_from(kinds),
        after=st.sampled_from((0, 0, 0.02, 0.3, 1, 3, 8)),
        cue=st.none() | st.sampled_from(cues),
        target=st.integers(0, 255),
        seconds=st.sampled_from(LONG_NOTICES if kinds is GENTLE_KINDS else (0.2, 1, 2.5, 5, 12, 30, 120)),
    )
    return st.builds(
        Schedule,
        script=st.just(script),
        sharded=st.just(sharded),
        group_size=st.sampled_from(group_size) if any(group_size) else st.just(0),
        obstacle=st.sampled_from((None, None, "set-up", "state", "rank")) if script == "framework" else st.none(),
        seed=st.integers(0, 2**32),
        nodes=st.sampled_from(nodes),
        per_node=st.sampled_from(per_node),
        steps=st.sampled_from(steps),
        faults=st.lists(fault, min_size=1, max_size=12).map(tuple),
    )
