"""Nodes whose GPU or NCCL does not work, with no process and no clock."""

import itertools
from dataclasses import replace

import pytest

from autoscaler.demand import Grant
from elastic_agent.control import events, placement
from elastic_agent.protocol import messages as m
from tests.unit.control.test_control import READY, Driver, node
from tests.unit.control.test_hang_policy import stall
from tests.unit.control.test_restart_mode import answer_sync, running

NO_DRIVER = m.GpuChecked(problem="CUDA does not work: Found no NVIDIA driver")
NO_NCCL = m.GpuChecked(problem="NCCL does not work: no interface", certain=False)
FLEET = Grant(gpus=1)


class Cluster(Driver):
    """A driver whose fleet can launch nodes with one GPU each."""

    def __init__(self, nodes, grant=FLEET, **spec):
        self.grant, self.nodes = grant, []
        super().__init__(max_failures=0, **spec)
        self.add(nodes)

    def add(self, count=1):
        self.nodes += [node(f"n{len(self.nodes) + 1 + each}", 1, 1) for each in range(count)]
        self(events.NodesSeen(tuple(self.nodes), self.grant))
        return self.state.last_agent

    def step(self):
        self.hear(m.Progress(step=self.state.step + 1), *self.members)
        return self

    def join(self, count=1):
        newcomers = range(self.add(count) - count + 1, self.state.last_agent + 1)
        self.greet(*newcomers)
        self.hear(m.GpuChecked(), *newcomers)
        self.hear(READY, *newcomers)
        self.enter()

    def break_nccl(self, first):
        self.hear(m.Broken(generation=self.state.mode.generation, reason=f"{m.NCCL_FAILED}No route."), first)
        self.wait(3.2)
        self.enter()

    @property
    def demand(self):
        return placement.demand(self.state, self.now)


@pytest.mark.parametrize(("fewest", "tried"), [(1, 3), (2, 4), (8, 8)])
def test_if_every_node_is_bad_the_job_fails_with_the_cause_and_the_remedy(fewest, tried):
    cluster = Cluster(fewest, min_workers=fewest)
    while not cluster.state.outcome:
        assert len(cluster.nodes) <= tried
        for worker in list(cluster.state.agents):
            cluster.greet(worker)
            cluster.hear(NO_DRIVER, worker)
        cluster.add(0 if cluster.state.outcome else fewest)
    assert (cluster.status.state, cluster.status.failures, len(cluster.nodes)) == ("failed", 0, tried)
    assert all(words in cluster.status.reason for words in ("Found no NVIDIA driver", "Check that the nodes' image"))


@pytest.mark.parametrize("grant", [Grant(), replace(FLEET, embedded=True)])
def test_a_cluster_with_no_other_machines_fails_at_its_last_node(grant):
    cluster = Cluster(2, grant)
    cluster.greet(1, 2)
    cluster.hear(NO_DRIVER, 1)
    assert not cluster.state.outcome
    cluster.hear(NO_DRIVER, 2)
    assert "On node n2, CUDA does not work: Found no NVIDIA driver." in cluster.status.reason


def test_a_few_bad_nodes_among_many_are_replaced():
    cluster = Cluster(8, min_workers=8)
    cluster.greet(*range(1, 9))
    cluster.hear(m.GpuChecked(), 1, 2, 3, 4, 5)
    cluster.hear(NO_DRIVER, 6, 7, 8)
    assert (cluster.state.outcome, cluster.demand.draining) == (None, {"n6", "n7", "n8"})


def test_a_healthy_job_trains_on_and_stops_asking_for_bad_nodes_for_an_hour():
    cluster = Cluster(2, max_workers=4).train(1, 2).step()
    for _ in range(3):
        assert cluster.demand.most == 4
        cluster.join()
        cluster.break_nccl(first=1)
        cluster.step()
    assert (cluster.members, cluster.demand.most, cluster.demand.draining) == ([1, 2], 2, {"n3", "n4", "n5"})
    assert (cluster.state.outcome, cluster.sent(m.Kill)) == (None, [])
    cluster.state.trained_for += 3600
    cluster.wait(0.1)
    assert cluster.demand.most == 4


@pytest.mark.parametrize(("first", "members", "excluded"), [(3, [1, 2], {"n3"}), (1, [1], set())])
def test_of_several_newcomers_only_one_that_failed_first_is_excluded(first, members, excluded):
    cluster = Cluster(1).train(1).step()
    cluster.join(2)
    cluster.break_nccl(first)
    assert (cluster.members, cluster.demand.draining) == (members, excluded)
    assert len(set(cluster.state.retry_at.values())) == (0 if excluded else 2)


def test_a_step_with_no_micro_batch_does_not_clear_a_newcomer():
    cluster = Cluster(1).train(1).step()
    cluster.join()
    cluster.hear(m.Progress(step=cluster.state.step + 1, spared=True), 2)
    cluster.break_nccl(2)
    assert cluster.demand.draining == {"n2"}


def test_after_its_first_step_a_newcomer_is_not_blamed():
    cluster = Cluster(1).train(1).step()
    cluster.join()
    cluster.step().break_nccl(first=2)
    assert (cluster.members, cluster.demand.draining) == ([1, 2], set())


def test_at_the_start_only_a_repeated_error_of_nccls_excludes_a_node_and_the_job_gives_up_in_the_end():
    cluster = Cluster(6).train(*range(1, 7))
    for attempt in itertools.count(1):
        cluster.break_nccl(first=cluster.members[-1])
        if cluster.state.outcome:
            break
        assert attempt >= 3 or len(cluster.members) == 6
    assert (cluster.status.state, len(cluster.state.excluded_until)) == ("failed", 3)
    assert "NCCL failed before its first step: No route. Check that" in cluster.status.reason


@pytest.mark.parametrize(
    ("message", "blamed"),
    [
        (m.Failing(traceback="RuntimeError: cuDNN error: CUDNN_STATUS_NOT_INITIALIZED", broken=None), True),
        (m.Failing(traceback="torch.AcceleratorError: CUDA error: unspecified launch failure\n", broken=None), True),
        (m.Exited(code=-11), True),
        (m.Failing(traceback="RuntimeError: CUDA error: device-side assert triggered\n", broken=None), False),
        (m.Failing(traceback='  File "a.py"\n    CUDA()\nKeyError: 3', broken=None), False),
        (m.Exited(code=1), False),
    ],
)
def test_a_newcomers_gpu_error_or_crash_is_its_nodes_and_any_other_is_the_scripts(message, blamed):
    cluster = Cluster(1).train(1).step()
    cluster.join()
    cluster.hear(message, 2)
    assert (cluster.status.failures, set(cluster.state.excluded_until)) == ((0, {"n2"}) if blamed else (1, set()))
    assert cluster.members == [1] * blamed


@pytest.mark.parametrize(("other", "excluded"), [(NO_NCCL, set()), (m.GpuChecked(), {"n1"})])
def test_an_unchanged_script_loses_a_node_without_nccl_only_if_another_has_it(other, excluded):
    cluster = Cluster(2)
    cluster.greet(1, 2)
    cluster.hear(NO_NCCL, 1)
    cluster.hear(other, 2)
    assert (cluster.demand.draining, cluster.status.failures) == (excluded, 0)


def test_a_bad_newcomer_does_not_stop_an_unchanged_script():
    cluster = Cluster(1)
    cluster.greet(1)
    cluster.hear(m.GpuChecked(), 1)
    cluster.hear(m.Started(distributed=True, may_attach=False), 1)
    cluster.greet(cluster.add())
    cluster.hear(NO_NCCL, 2)
    cluster.hear(m.Warm(), 2)
    assert (cluster.members, cluster.demand.draining, cluster.sent(m.Kill)) == ([1], {"n2"}, [])


NCCL_ERROR = m.Failing(traceback="torch.distributed.DistBackendError: NCCL error: no route", broken=0)
CUDNN_ERROR = m.Failing(traceback="RuntimeError: cuDNN error: CUDNN_STATUS_NOT_INITIALIZED", broken=None)
STEPPED = m.Stalled(collectives=9, seconds=0, idle=0, step_time=1)


def worker_group_with_a_newcomer():
    cluster = Cluster(2)
    cluster.greet(1, 2)
    cluster.hear(m.GpuChecked(), 1, 2)
    cluster.hear(m.Started(distributed=True, may_attach=False), 1)
    cluster.hear(STEPPED, 1, 2)
    cluster.greet(cluster.add())
    cluster.hear(m.Exited(code=-9), 1, 2)
    answer_sync(cluster)
    cluster.hear(m.Started(distributed=True, may_attach=False), 1)
    assert cluster.members == [1, 2, 3]
    return cluster


@pytest.mark.parametrize(
    ("messages", "blamed"),
    [
        ([(CUDNN_ERROR, 3)], True),
        ([(m.Exited(code=-11), 3)], True),
        ([(NCCL_ERROR, 1)], True),
        ([(NO_NCCL, 3), (m.Exited(code=-6), 1)], True),
        ([(CUDNN_ERROR, 1)], False),
        ([(m.Failing(traceback="KeyError: 3", broken=None), 3)], False),
        ([(STEPPED, 3), (NCCL_ERROR, 1)], False),
    ],
)
def test_a_newcomer_that_breaks_an_unchanged_script_is_excluded_and_that_is_no_failure(messages, blamed):
    cluster = worker_group_with_a_newcomer()
    for message, worker in messages:
        cluster.hear(message, worker)
    cluster.wait(5)
    assert (cluster.status.failures, set(cluster.state.excluded_until)) == ((0, {"n3"}) if blamed else (1, set()))
    assert bool(cluster.state.outcome) != blamed


@pytest.mark.parametrize(
    ("ranks", "named", "struck"),  # For each rank: its collectives, and how long its GPU and its host have stood still.
    [
        ([(8, 300, 0)], [1], 0),
        ([(8, 300, 0), (8, 300, 0)], [1, 2], 0),
        ([(7, 300, 0), (8, 300, 0)], [1, 2], 0),  # The first may only have been reading its loss.
        ([(7, 300, 0), (8, 0, 300)], [1], 1),
        ([(8, 300, 0), (8, 200, 0)], [], 0),
        ([(7, 0, 0), (8, 300, 0)], [], 0),  # The first evaluates, and the second waits for it.
        ([(7, 0, 300), (8, 300, 0)], [], 0),  # The first waits on purpose.
        ([(7, 300, 0), (8, 0, 0)], [], 0),  # The first may be receiving from the second.
    ],
)
def test_an_unchanged_script_restarts_when_its_gpus_stand_still_and_no_rank_can_free_them(ranks, named, struck):
    driver = running("ab"[: len(ranks)])
    for worker, (count, gpu, idle) in enumerate(ranks, 1):
        report = {"groups": {"0": count}, "gpu_stuck_for": gpu, "idle": idle}
        driver.hear(m.Stalled(collectives=count, seconds=300, training=True, **report), worker)
    driver.wait(0.1)
    assert [worker for workers, kill in driver.sent(m.Kill) if kill.show_stack for worker in workers] == named
    assert (len(driver.state.strikes), driver.state.failures) == (struck, 0)


@pytest.mark.parametrize(
    ("reached", "restarted"),
    [({1: 8, 2: 4, 3: 6}, [2]), ({1: 8, 2: 8, 3: 8}, []), ({1: 8, 2: 6}, []), ({1: 9, 2: 9, 3: None}, [3])],
)
def test_only_the_gpu_that_is_furthest_behind_counts_as_wedged(reached, restarted):
    cluster = Cluster(3).train(1, 2, 3)
    cluster.state.step_time = 1
    cluster.wait(0.1)
    for worker, count in reached.items():
        cluster.hear(m.Stalled(collectives=9 if count else 8, seconds=60, idle=60, gpu_stuck_after=count), worker)
    assert stall(cluster, 0, {}) == restarted
