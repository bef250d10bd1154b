"""The driver's decisions, with no process and no clock."""

import pytest

from elastic_agent.control import actions, events, machine
from elastic_agent.control.state import JobPhase, Phase
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.batches import BatchPlan, DataDigest
from elastic_agent.protocol.manifest import CheckpointId
from elastic_agent.protocol.spec import JobSpec
from elastic_agent.telemetry import status

READY = m.Ready(
    plan=BatchPlan(samples=96, global_batch=12, micro_batch=2, shuffle=False, seed=0),
    data=DataDigest(exact="", sums=()),
    total_steps=24,
)


def node(name, cpus=1, gpus=0):
    return events.Node(name, name, cpus, gpus, cpus, gpus)


class Driver:
    def __init__(self, *nodes, **spec):
        self.state, self.now, self.actions = machine.new_state(JobSpec(name="job", script="job.py", **spec)), 0.0, []
        self.see(*nodes)

    def __call__(self, event):
        decided = machine.decide(self.state, event, self.now)
        self.actions += decided
        for action in decided:  # The workers have no last files to store.
            if isinstance(action, actions.Send) and isinstance(action.message, m.StoreLast):
                decided = decided + self.hear(m.LastStored(files=(0, 0)), *action.agents)
        return decided

    def see(self, *nodes):
        return self(events.NodesSeen(nodes))

    def hear(self, message, *workers):
        return [action for worker in workers for action in self(events.Received(worker, message))]

    def greet(self, *workers, **hello):
        for worker in workers:
            self.hear(m.Hello(**{"agent": worker, "pid": 1, "torch": "2.13.0"} | hello), worker)

    def train(self, *workers):
        self.greet(*workers)
        self.hear(m.Initialized(), *workers)
        self.hear(READY, *workers)
        self.enter()
        return self

    def enter(self):
        generation = self.state.mode.generation
        for worker in self.members:
            self.hear(m.Entered(generation=generation, step=0, source="kept"), worker)

    def wait(self, seconds, silent=()):
        for _ in range(round(seconds * 10)):
            self.now += 0.1
            self.hear(m.Beat(), *set(self.state.agents) - set(silent))
            self(events.Tick())

    def did(self, kind):
        return [action for action in self.actions if isinstance(action, kind)]

    def sent(self, kind):
        return [(send.agents, send.message) for send in self.did(actions.Send) if isinstance(send.message, kind)]

    @property
    def members(self):
        return [agent.id for agent in self.state.mode.members]

    @property
    def status(self):
        return status.status(self.state, self.now)


@pytest.mark.parametrize(
    ("nodes", "spec", "expected"),
    [
        ([node("head", 0), node("a", 2)], {}, [("a", 1, 0)] * 2),
        ([node("head", 4), node("a", 16, 2)], {}, [("a", 8, 1)] * 2),
        ([node("a", 16, 2)], {"gpus_per_worker": 0, "cpus_per_worker": 5}, [("a", 5, 0)] * 3),
        ([node("a", 1, 2)], {}, [("a", 0, 1)] * 2),
        ([node("a", 8), node("b", 8)], {"max_workers": 3}, [("a", 1, 0)] * 3),
        ([events.Node("a", "a", 4, 0, 1, 0)], {}, [("a", 1, 0)]),
    ],
)
def test_placement(nodes, spec, expected):
    driver = Driver(*nodes, **spec)
    driver.see(*nodes)
    assert [(start.node, start.cpus, start.gpus) for start in driver.did(actions.StartAgent)] == expected


def test_with_no_room_it_waits_and_says_for_what():
    status = Driver(node("head", 0), min_workers=2, gpus_per_worker=1).status
    assert (status.state, status.reason) == (
        "waiting",
        "Waiting for a node with a free GPU: the job has 0 of 2 workers.",
    )


def test_the_launch_environment_gives_each_worker_its_own_gpu():
    driver = Driver(node("a", 8, 2), node("b", 4, 1))
    for worker, device in {1: "5", 2: "3", 3: "0"}.items():
        driver.greet(worker, device=device)
    envs = [launch.env for _, launch in driver.sent(m.Launch)]
    assert [env["CUDA_VISIBLE_DEVICES"].split(",")[int(env["LOCAL_RANK"])] for env in envs] == ["5", "3", "0"]
    assert [(env["RANK"], env["GROUP_RANK"]) for env in envs] == [("0", "0"), ("1", "0"), ("2", "1")]


def test_it_starts_at_the_minimum_without_waiting_long_for_a_slow_node():
    driver = Driver(node("a"), node("b"))
    driver.greet(1)
    driver.wait(5.1)
    driver.hear(m.Initialized(), 1)
    driver.hear(READY, 1)
    driver.wait(5.1)
    assert driver.sent(m.Generation) == [((1,), m.Generation(number=1, rank=0, world_size=1, planned=False))]


def test_a_silent_worker_is_dropped_at_the_timeout_and_then_ignored():
    driver = Driver(node("a"), node("b")).train(1, 2)
    driver.wait(2.9, silent=[1])
    assert driver.status.world_size == 2
    driver.wait(0.2, silent=[1])
    assert driver.did(actions.ReleaseAgent) == [actions.ReleaseAgent(1)]
    assert driver.sent(m.Generation)[-1] == ((2,), m.Generation(number=2, rank=0, world_size=1, planned=False))
    for message in (m.Refused(reason="no"), m.StoreEntries(generation=2, values={"k": ""}), m.Exited(code=1)):
        assert driver.hear(message, 1) == []
    assert driver.hear(m.StoreEntries(generation=1, values={"k": ""}), 2) == []


def test_the_job_goes_through_its_phases_in_either_mode():
    def phases():
        return driver.state.phase, {agent.phase for agent in driver.state.agents.values() if agent.hello}

    driver = Driver(node("a"), node("b"))
    driver.greet(1, 2)
    assert phases() == (JobPhase.FORMING, {Phase.SETTING_UP})
    driver.hear(m.Started(distributed=True, may_attach=False), 1)
    assert phases() == (JobPhase.TRAINING, {Phase.MEMBER})
    driver.hear(m.Initialized(), 1)
    assert phases() == (JobPhase.FORMING, {Phase.SETTING_UP})
    driver.hear(READY, 1, 2)
    driver.enter()
    assert phases() == (JobPhase.TRAINING, {Phase.MEMBER})
    driver(events.AgentGone(2, "killed"))
    assert phases() == (JobPhase.FORMING, {Phase.MEMBER})
    driver.enter()
    driver.hear(m.Ended(generation=2, world_size=1, step=24, saved=None), 1)
    assert phases() == (JobPhase.FINISHING, {Phase.MEMBER})
    driver.hear(m.Exited(code=0), 1)
    assert phases() == (JobPhase.ENDED, set())
    with pytest.raises(AssertionError, match="cannot go from ENDED to TRAINING"):
        driver.state.enter(JobPhase.TRAINING)


def test_a_stall_of_the_driver_drops_nobody():
    driver = Driver(node("a"), node("b")).train(1, 2)
    driver.wait(1)
    driver.now += 60
    driver(events.Tick())
    assert driver.status.world_size == 2


def test_a_driver_whose_ticks_are_all_late_still_finds_a_silent_node():
    driver = Driver(node("a"), node("b")).train(1, 2)
    driver.wait(1)
    for _ in range(13):
        assert driver.members == [1, 2]
        driver.hear(m.Beat(), 2)
        for _ in range(20):  # Nobody is heard while one long run of events is handled.
            driver.now += 0.3
            driver.hear(m.Progress(step=1), 2)
        driver(events.Tick())
    assert driver.members == [2]


@pytest.mark.parametrize("nodes", [[node("a", 2), node("b")], [node("a"), node("b"), node("c")]])
def test_a_leaver_stays_if_all_others_are_lost_together(nodes):
    driver = Driver(*nodes).train(1, 2, 3)
    driver(events.ScaleRequested(1, 2))
    assert [workers for workers, _ in driver.sent(m.Depart)] == [(3,)]
    if len(nodes) == 2:
        driver(events.AgentGone(1, "killed"))
    driver.wait(3.2, silent=[1, 2])
    assert driver.members == [3]


@pytest.mark.parametrize("exited", [False, True])
def test_a_rank_that_a_silent_loss_throws_out_of_the_loop_has_not_diverged(exited):
    driver = Driver(node("a"), node("b"), node("c")).train(1, 2, 3)
    driver.hear(m.Progress(step=2), 2)
    driver.hear(m.Broken(generation=1, reason="A collective failed."), 1)
    driver.hear(m.Left(step=1, started=True), 1)
    driver.hear(m.Failing(traceback="PeerLost", broken=1), 1)
    driver.hear(m.Exited(code=1), *[1] * exited)
    driver.wait(4, silent=[3])
    assert (driver.state.outcome, driver.state.failures, driver.members) == (None, 0, [2])


def test_a_leaver_that_a_silent_loss_throws_out_of_the_loop_has_not_failed():
    driver = Driver(node("a"), node("b"), node("c"), max_failures=0).train(1, 2, 3)
    driver(events.ScaleRequested(1, 2))
    driver.hear(m.Left(step=1, started=True), 3)
    driver.hear(m.Failing(traceback="PeerLost", broken=1), 3)
    driver.hear(m.Exited(code=1), 3)
    driver.wait(4, silent=[2])
    assert (driver.state.outcome, driver.state.failures, driver.members[0]) == (None, 0, 1)


def test_a_start_on_a_silent_node_does_not_hold_up_its_replacement():
    driver = Driver(node("a"), node("b"), max_workers=2).train(1, 2)
    driver.wait(3.1, silent=[2])
    driver.see(node("a"), node("b"), node("c"))
    assert [start.node for start in driver.did(actions.StartAgent)] == ["a", "b", "b", "c"]
    driver.greet(4)
    assert list(driver.state.agents) == [1, 4]


def test_a_survivor_that_misses_the_regroup_deadline_is_restarted_unless_it_alone_has_the_state():
    driver = Driver(node("a"), node("b"), node("c")).train(1, 2, 3)
    driver(events.AgentGone(3, "killed"))
    driver.wait(125)
    assert driver.sent(m.Kill) == []
    assert "Waiting for worker 1 (rank 0, node a) to regroup" in driver.status.reason
    driver.hear(m.Arrived(generation=2), 1)
    driver.wait(0.1)
    assert driver.sent(m.Kill) == [((2,), m.Kill())]
    assert (driver.members, driver.status.failures) == ([1], 0)


def test_a_group_that_keeps_failing_with_no_loss_ends_the_job():
    driver = Driver(node("a"), node("b")).train(1, 2)
    for _ in range(30):
        driver.hear(m.Broken(generation=driver.state.mode.generation, reason="Connection refused."), 1)
        driver.wait(3.2)
    assert driver.status.state == "failed"
    assert "Connection refused. Check that the nodes can reach each other" in driver.status.reason
    assert driver.state.agents == {}


@pytest.mark.parametrize("lost", [True, False])
def test_a_script_that_a_collective_fails_under_is_blamed_only_if_no_loss_turns_up(lost):
    driver = Driver(node("a"), node("b")).train(1, 2)
    driver.hear(m.Broken(generation=1, reason="Connection reset."), 1)
    driver.hear(m.Failing(traceback="PeerLost", broken=1), 1)
    driver.hear(m.Exited(code=1), 1)
    driver.wait(3.2, silent=[2] * lost)
    assert (driver.state.failures, driver.state.agents[1].phase) == (not lost, Phase.SETTING_UP)


def test_a_newcomers_exception_counts_but_leaves_training_alone():
    driver = Driver(node("a")).train(1)
    driver.see(node("a"), node("b"))
    driver.greet(2)
    driver.hear(m.Failing(traceback="OSError", broken=None), 2)
    assert (driver.status.failures, driver.status.generation) == (1, 1)
    assert [worker.phase for worker in driver.state.agents.values()] == [Phase.MEMBER, Phase.KILLING]


def test_a_script_that_never_calls_init_succeeds_when_every_rank_exits_0():
    driver = Driver(node("a"), node("b"))
    driver.greet(1, 2)
    driver.hear(m.Exited(code=0), 1)
    assert driver.status.state == "running"
    driver.hear(m.Exited(code=0), 2)
    driver.hear(m.Captured(number=driver.state.mode.rounds, whole=True), *driver.state.agents)
    assert (driver.status.state, driver.state.agents) == ("succeeded", {})


def test_version_mismatches_are_named():
    driver = Driver(node("a"), node("b"), client_torch="2.13.0+cpu")
    driver.greet(1, torch="2.13.1+cu130")
    assert driver.did(actions.Record) == []
    driver.greet(2, torch="2.12.0")
    assert "Node b has torch 2.12.0, but torch 2.13" in driver.did(actions.Record)[0].text
    driver = Driver(node("a"))
    driver.greet(1, torch="2.9.1")
    assert "has torch 2.9.1, and elastic-train needs 2.11 or newer" in driver.status.reason


def test_cancel_has_a_deadline():
    driver = Driver(node("a")).train(1)
    driver(events.CancelRequested())
    assert driver.sent(m.Save) == [((1,), m.Save(request=1, halt=True))]
    driver.wait(121)
    assert (driver.status.state, driver.state.agents) == ("cancelled", {})
    assert "No last checkpoint" in driver.status.reason


def test_a_newcomer_that_peers_cannot_reach_is_put_aside():
    driver = Driver(node("a")).train(1)
    driver.see(node("a"), node("b"))
    driver.greet(2)
    driver.hear(READY, 2)
    driver.hear(m.Broken(generation=2, reason="Connection timed out."), 1)
    driver.wait(3.2)
    assert (driver.members, list(driver.state.agents)) == ([1], [1])


def test_one_storage_error_does_not_end_the_job_an_hour_later():
    driver = Driver(node("a"), storage_timeout=700).train(1)
    driver.hear(m.StorageFailed(reason="cannot write"), 1)
    assert "Storage is failing" in driver.status.reason
    driver.wait(701)
    driver.hear(m.StorageFailed(reason="cannot write"), 1)
    assert driver.status.state == "running"


def test_an_outage_of_minutes_is_sat_out_and_one_of_an_hour_is_not():
    def outage(minutes):
        for _ in range(minutes):
            driver.now += 60
            driver.hear(m.StorageFailed(reason="cannot write"), 1)

    driver = Driver(node("a")).train(1)
    outage(59)
    driver.state.checkpoints.committing[saved := CheckpointId(run=1, generation=1, step=3)] = 0
    driver(events.Committed(saved))
    outage(59)
    assert (driver.status.state, driver.status.checkpoint_age) == ("running", 59 * 60)
    outage(3)
    assert driver.status.state == "failed"
    assert driver.status.reason.startswith("Storage has been failing for 3600 s")


def swap_in_progress():
    """Worker 2 is warned and leaving, and worker 3 is to take its place."""
    driver = Driver(node("a"), node("b"), max_workers=2).train(1, 2)
    driver.hear(m.NoticeReport(seconds_left=120), 2)
    driver.see(node("a"), node("b"), node("c"))
    driver.greet(3)
    driver.hear(READY, 3)
    assert driver.sent(m.Depart) == [((2,), m.Depart(generation=2))]
    return driver


def test_a_leaver_is_recalled_if_it_is_the_last_to_have_the_state():
    driver = swap_in_progress()
    driver(events.AgentGone(1, "killed"))
    assert [worker.id for worker in driver.state.mode.holders] == [2]


def test_a_member_and_a_leaver_may_go_silent_together():
    driver = swap_in_progress()
    driver.wait(3.2, silent=[1, 2])
    assert (driver.state.outcome, driver.members) == (None, [3])


def test_a_save_is_asked_for_again_if_a_leaver_goes_without_storing_its_shard():
    driver = swap_in_progress()
    driver.hear(m.Arrived(generation=2), 1, 3)
    driver.enter()
    driver(events.AgentGone(2, "killed"))
    assert driver.sent(m.Save)[-1] == ((1, 3), m.Save(request=2, halt=False))
    assert driver.status.generation == 2


def test_a_stall_of_the_driver_does_not_use_up_the_time_for_a_last_checkpoint():
    driver = Driver(node("a")).train(1)
    driver.wait(1)
    driver(events.CancelRequested())
    driver.now += 600
    driver.wait(1)
    assert (driver.status.state, driver.status.world_size) == ("stopping", 1)


@pytest.mark.parametrize(("saved_step", "hours", "outcome"), [(50, 2, None), (50, 0, "failed"), (None, 2, "failed")])
def test_a_failure_is_forgotten_once_the_job_has_long_saved_past_it(saved_step, hours, outcome):
    driver = Driver(node("a"), max_failures=1).train(1)
    for failure in range(2):
        driver.hear(m.Failing(traceback="a bug", broken=None), 1)
        driver.hear(m.Exited(code=1), 1)
        if not failure:
            driver.wait(0.1)
            driver.state.trained_for += hours * 3600
            if saved_step:
                driver.state.checkpoints.step, driver.state.checkpoints.committed_at = saved_step, driver.now
            driver.wait(0.1)
    assert (driver.state.outcome or [None])[0] == outcome
    assert driver.status.failures == 2


def test_a_retry_waits_for_the_rank_that_failed_before_init():
    driver = Driver(node("a"), node("b"), max_failures=1)
    driver.greet(1, 2)
    driver.hear(m.Failing(traceback="KeyError", broken=None), 2)
    driver.hear(m.Exited(code=1), 2)
    driver.wait(10)
    driver.hear(m.Exited(code=-9), 1)
    driver.wait(1)
    driver.hear(m.Initialized(), 1, 2)
    driver.hear(READY, 1)
    driver.wait(20)
    assert (driver.state.failures, driver.members) == (1, [])
    driver.hear(READY, 2)
    assert driver.members == [1, 2]


@pytest.mark.parametrize("from_agent", [False, True])
def test_a_scripts_output_is_a_sign_of_work_and_an_agents_debug_line_is_not(from_agent):
    driver = Driver(node("a")).train(1)
    driver.wait(5)
    driver.hear(m.Output(lines=("text",), from_agent=from_agent), 1)
    assert (driver.state.agents[1].worker.progressed_at < driver.now) == from_agent


def test_many_agents_that_are_lost_together_while_they_start_do_not_end_the_job():
    driver = Driver(node("a", 32), node("b", 32))
    for agent in list(driver.state.agents):
        driver(events.AgentGone(agent, "its node died"))
    assert (len(driver.did(actions.StartAgent)), driver.state.outcome) == (64, None)
